"""Inputs that a job names by a URI, and the names by which a recipe finds them again."""

import re
from pathlib import Path

from raymerge.errors import RaymergeError
from raymerge.storage.remote.bucket import BucketPath
from raymerge.storage.remote.copies import copies_folder, mirror, mirror_folder
from raymerge.storage.remote.model_files import worth_sending

# Where Ray unpacks a job's working directory, until the job has ended.
_RAY_WORKING_FOLDERS = ("runtime_resources", "working_dir_files")


def download(source: BucketPath, is_model: bool = False, with_weights: bool = True) -> Path:
    """Return this node's copy of a file or a folder, brought up to date."""
    target = copies_folder("buckets") / source.scheme / source.bucket / source.key
    if stamp := source.stamp():
        return mirror(source, stamp, target)
    files = {k: stamp for k, stamp in source.listing().items() if not {"", ".."} & {*k.split("/")}}
    if not files:
        raise RaymergeError(f"there is nothing at {source}. Correct the name.")
    names = list(files)
    if is_model:
        names = worth_sending(
            [name for name in names if "/" not in name or re.match(r"heads/|\d+_", name)]
        )
    if not with_weights:
        names = [name for name in names if name.endswith((".json", ".jinja", ".py"))]
    return mirror_folder(source, files, target, names)


def lasting_name(path: str | Path) -> str:
    """Return a path's name for a recipe: a download's URI, a Ray job's relative path, or itself."""
    if Path(path).is_relative_to(buckets := copies_folder("buckets")):
        return Path(path).relative_to(buckets).as_posix().replace("/", "://", 1)
    if folder := ray_working_folder(Path(path)):
        return f"./{Path(path).relative_to(folder).as_posix()}"
    return str(path)


def ray_working_folder(path: Path) -> Path | None:
    folders = (path, *path.parents)
    return next((folder for folder in folders if folder.parts[-3:-1] == _RAY_WORKING_FOLDERS), None)
