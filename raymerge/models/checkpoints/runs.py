"""The checkpoints that a trainer saves in the course of a run, and patterns that name them."""

import glob
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from huggingface_hub import list_repo_files

from raymerge.config.values import beside_job
from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.checkpoints.hub_names import HUB_NAME, split_hub_name
from raymerge.storage.output.folder import JOURNAL
from raymerge.storage.remote.bucket import as_storage_path, is_uri
from raymerge.storage.remote.hub_limit import HubLimitError, retrying_on_429

#: How transformers, verl and torchtitan name the folder of a step.
STEP_FOLDER = re.compile(r"(?P<stem>checkpoint[-_]|global_step_?|step[-_])\d+")
_WILDCARD = re.compile(r"[*?]")


def run_with_tokenizer(step: Checkpoint) -> Checkpoint | None:
    """Return a `checkpoint-N` folder's parent, if the trainer saved the tokenizer only there."""
    if step.has_tokenizer() or not STEP_FOLDER.fullmatch(step.folder.name):
        return None
    run = Checkpoint(step.folder.parent, None, step.trusted)
    return run if run.has_tokenizer() else None


def is_pattern(name: str, job_folder: Path) -> bool:
    return bool(_WILDCARD.search(name)) and not beside_job(name, job_folder).exists()


def checkpoints_matching(pattern: str, revision: str | None, job_folder: Path) -> dict[str, str]:
    """List the folders that match a pattern in step order, each named by the parts that vary."""
    parts = pattern.replace("\\", "/").rstrip("/").split("/")
    first = next(at for at, part in enumerate(parts) if _WILDCARD.search(part))
    root, wanted = "".join(f"{part}/" for part in parts[:first]), parts[first:]
    place = as_storage_path(root) if is_uri(root) else beside_job(root, job_folder)
    found: Iterable[str]
    if not isinstance(place, Path):
        found = _folders_among(place.listing(), wanted)
    elif place.is_dir() or first < 2 or not HUB_NAME.fullmatch(root[:-1]):
        # A bracket is likelier to be in a folder's name than to mean a set of letters.
        found = glob.glob("/".join(wanted).replace("[", "[[]"), root_dir=place)
        found = [name for name in found if _may_be_a_checkpoint(place / name)]
    else:
        found = _folders_among(_hub_files(root[:-1], revision, place), wanted)
    if not (ordered := sorted(found, key=_by_step)):
        raise RaymergeError(
            f"no folder matches {pattern}. Paths are relative to the job file, and only * and ? "
            "are wildcards."
        )
    varying = [at for at, part in enumerate(wanted) if _WILDCARD.search(part)]
    return {"-".join(Path(name).parts[at] for at in varying): root + name for name in ordered}


def as_pattern(names: list[str]) -> str | None:
    """Recover the pattern that a shell expanded, if these names are one run's checkpoints."""
    if len(names) < 2 or not (step := STEP_FOLDER.fullmatch(Path(names[0]).name)):
        return None
    run, steps = Path(names[0]).parent, f"{step['stem']}*"
    return (run / steps).as_posix() if set(run.glob(steps)) == set(map(Path, names)) else None


def _may_be_a_checkpoint(path: Path) -> bool:
    # A merge's own output may lie among the checkpoints that it averages.
    return path.is_dir() and not (path / JOURNAL).is_file()


def _by_step(name: str) -> list[int | str]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", name))]


def _folders_among(files: Iterable[str], wanted: list[str]) -> set[str]:
    inside = (parts for name in files if len(parts := name.split("/")) > len(wanted))
    return {"/".join(x[: len(wanted)]) for x in inside if all(map(fnmatchcase, x, wanted))}


def _hub_files(name: str, revision: str | None, missing: Path) -> list[str]:
    repository, subfolder = split_hub_name(name)
    try:
        files = retrying_on_429(partial(list_repo_files, repository, revision=revision))
    except HubLimitError:
        raise
    except Exception as error:  # The hub's errors share no base class with its HTTP layer's.
        raise RaymergeError(
            f"there is no folder {missing}, and the hub didn't list '{repository}' "
            f"({type(error).__name__}). Correct the name, or log in with `hf auth login`."
        ) from None
    prefix = subfolder and f"{subfolder}/"
    return [file.removeprefix(prefix) for file in files if file.startswith(prefix)]
