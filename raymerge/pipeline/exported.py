"""best.json: the recipe and the validation scores of the model that a run has exported."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import PretrainedConfig

from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.report.result import Result, read_result
from raymerge.storage import paths
from raymerge.storage.output.folder import BEST
from raymerge.storage.output.written import WrittenFiles, content_mark
from raymerge.storage.records import parse_record
from raymerge.storage.remote.bucket import StoragePath
from raymerge.storage.store.artifacts import digest

BEST_FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class _Weights(Checkpoint):
    """An export's weights under the base's config, so that they outlive damage to their own."""

    base: Checkpoint

    @cached_property
    def config(self) -> PretrainedConfig:
        return self.base.config

    @property
    def content_files(self) -> list[Path]:
        return self.weight_files


@dataclass(frozen=True)
class Exported:
    model: Checkpoint
    #: The hash that names it in best.json and result.json.
    weights: str
    #: As YAML.
    recipe: str
    #: Whether all the files that were written with the weights are there, and its config reads.
    is_intact: bool


def find_exported(out: StoragePath, base: Checkpoint) -> Exported | None:
    """Return the model in `out`, unless the user has changed its weights or it is another job's."""
    WrittenFiles(out).recover("model")
    if not (files := paths.files_under(out / "model")):
        return None
    folder = paths.readable_model(out / "model").resolve()
    if not (model := _Weights(folder, trusted=base.trusted, base=base)).is_whole():
        return None
    weights, reads = _weights_hash(model), Checkpoint(folder, trusted=base.trusted).is_whole()
    if (known := _read(out)) is not None:
        if not (record := known.get(weights)):
            return None
        is_intact = reads and files.keys() >= set(record.get("files", ()))
        return Exported(model, weights, record["recipe"], is_intact)
    # Releases up to 0.2.0 kept no such record.
    if not all(WrittenFiles(out).is_ours(f"model/{x.name}", x) for x in model.weight_files):
        return None
    recipe = (paths.read_bytes(out / "recipe.yaml") or b"").decode(errors="replace")
    return Exported(model, weights, recipe, reads)


def record_export(
    out: StoragePath, folder: Path, recipe: str, validation: Result, earlier: Exported | None
) -> str:
    """Put on record the model in `folder`, before it takes the place of `earlier`.

    The record names both, so it is true whichever of them a crash leaves. Returns the new hash.
    """
    known, weights = _read(out) or {}, _weights_hash(Checkpoint(folder))
    kept = {x.weights: known.get(x.weights, {"recipe": x.recipe}) for x in filter(None, [earlier])}
    files = sorted(paths.files_under(folder))
    _write(out, kept | {weights: {"recipe": recipe, "validation": validation, "files": files}})
    return weights


def disown_exported(out: StoragePath) -> None:
    """Record that any model in `out` is another job's."""
    _write(out, {})


def earlier_result(out: StoragePath) -> Result | None:
    """Return the result that an earlier start has left, if it can be read."""
    with suppress(RaymergeError):
        return read_result(out)
    return None


def _weights_hash(model: Checkpoint) -> str:
    return digest(*map(content_mark, model.weight_files))


def _read(out: StoragePath) -> dict[str, Any] | None:
    if (content := paths.read_bytes(out / BEST)) is None:
        return None
    return parse_record(out / BEST, content, BEST_FORMAT, lambda x: dict(x["models"]), "Delete it.")


def _write(out: StoragePath, models: dict[str, Any]) -> None:
    paths.write_bytes(out / BEST, json.dumps({"format": BEST_FORMAT, "models": models}).encode())
