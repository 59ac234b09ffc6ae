"""Inputs that a job names by a URI, and the names by which a recipe finds them again."""

from pathlib import Path

from raymerge.errors import RaymergeError
from raymerge.storage.bucket import S3Path
from raymerge.storage.copies import copies_folder, mirror, mirror_folder
from raymerge.storage.model_files import worth_sending

# Where Ray unpacks a job's working directory, until the job has ended.
_RAY_WORKING_FOLDERS = ("runtime_resources", "working_dir_files")


def download(source: S3Path, is_model: bool = False, with_weights: bool = True) -> Path:
    """This node's copy of a file or a folder, brought up to date."""
    target = copies_folder("buckets") / source.bucket / source.key
    if stamp := source.stamp():
        return mirror(source, stamp, target)
    files = {k: own for k, own in source.listing().items() if not {"", ".."} & {*k.split("/")}}
    if not files:
        raise RaymergeError(f"there is nothing at {source}. Correct the name.")
    names = list(files)
    if is_model:
        names = worth_sending([own for own in names if "/" not in own or own.startswith("heads/")])
    if not with_weights:
        names = [own for own in names if own.endswith((".json", ".py"))]
    return mirror_folder(source, files, target, names)


def lasting_name(path: str | Path) -> str:
    """A download's URI, a submitted file's path in its working directory, or else `path`."""
    if Path(path).is_relative_to(buckets := copies_folder("buckets")):
        return f"s3://{Path(path).relative_to(buckets).as_posix()}"
    if folder := ray_working_folder(Path(path)):
        return f"./{Path(path).relative_to(folder).as_posix()}"
    return str(path)


def ray_working_folder(path: Path) -> Path | None:
    folders = (path, *path.parents)
    return next((own for own in folders if own.parts[-3:-1] == _RAY_WORKING_FOLDERS), None)
