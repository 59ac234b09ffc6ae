"""Merge fine-tuned models, with a Bayesian search on Ray.

The functions here are the whole public interface. Each imports what it needs when it is called,
so that a mistake in a job file is reported before torch has loaded.
"""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from raymerge.errors import RaymergeError

__all__ = ["RaymergeError", "evaluate", "load_classifier", "merge", "search"]

_Path = str | os.PathLike[str]
_Keys = Mapping[str, Any]


def search(
    job: _Path | _Keys,
    out: _Path,
    *,
    overrides: _Keys | None = None,
    address: str | None = None,
    smoke: bool = False,
    finish: bool = False,
) -> dict[str, Any]:
    """Search for the best merge and write it to `out`, or resume the search that is there.

    `job` is a YAML file or a mapping, `overrides` maps dotted job keys to values, and `address`
    names a Ray cluster to join. `out` is a folder or a bucket URI. `smoke` takes a few rows and two
    trials through every stage, into `out`/smoke. `finish` exports the best model of a stopped
    search, with no more searching. Returns the content of result.json.
    """
    started, file, place = time.monotonic(), _load(job, overrides), _place(out)
    from raymerge.pipeline import commands

    return commands.search(file, place, address, smoke, started=started, finishes=finish)


def merge(
    job: _Path | _Keys,
    out: _Path,
    *,
    overrides: _Keys | None = None,
    address: str | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Make the one merge that the job's `method` describes. Otherwise as `search`.

    `overwrite` allows it to replace a model that another job made in `out`.
    """
    started, file, place = time.monotonic(), _load(job, overrides), _place(out)
    from raymerge.pipeline import commands

    return commands.merge(file, place, address, overwrite, started)


def evaluate(
    job: _Path | _Keys, model: _Path, *, overrides: _Keys | None = None, address: str | None = None
) -> dict[str, Any]:
    """Score a checkpoint on the job's tasks. The scores are under `["scores"]["model"]`."""
    file = _load(job, overrides)
    from raymerge.pipeline import commands

    return commands.evaluate(file, os.fspath(model), address)


def load_classifier(model: _Path, task: str, *, trust_remote_code: bool = False) -> Any:
    """Load a run's `model/` folder with one task's head, as a transformers classifier."""
    from raymerge.models.heads import task_heads as heads

    return heads.load_classifier(Path(model), task, trust_remote_code)


def _load(job: _Path | _Keys, overrides: _Keys | None) -> Any:
    from raymerge.config.job_file import load_job

    return load_job(job, overrides)


def _place(out: _Path) -> Any:
    from raymerge.storage.remote.bucket import as_storage_path

    return as_storage_path(out)
