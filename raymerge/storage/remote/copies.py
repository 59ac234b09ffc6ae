"""Caches remote files on this node, so that its processes fetch each file only once."""

import hashlib
import os
import shutil
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from raymerge.storage.files import replacing, write_text
from raymerge.storage.remote.bucket import is_uri
from raymerge.storage.remote.interface import RemotePath, Stamp

# Ray stops spilling on a disk that is 95% full.
_SHARE_KEPT_FREE = 0.1
# A copy that was handed out this recently may not have been opened yet.
_SECONDS_IN_USE = 60


def local_store_folder() -> Path:
    named = os.environ.get("RAYMERGE_STORE")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(named) if named and not is_uri(named) else cache / "raymerge"
    return folder.expanduser().absolute()


def copies_folder(kind: str) -> Path:
    return (local_store_folder() / "copies" / kind).resolve()


def place_for(kind: str, source: object) -> Path:
    return copies_folder(kind) / hashlib.sha256(os.fsencode(str(source))).hexdigest()[:32]


def mirror(source: RemotePath, stamp: Stamp, target: Path) -> Path:
    """Download `source` to `target`, unless `target` is already the version in `stamp`."""
    record = place_for("stamps", target)
    record.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(record.with_suffix(".lock")):
        is_whole = target.is_file() and target.stat().st_size == stamp.size
        if not (is_whole and record.is_file() and record.read_text() == stamp.version):
            record.unlink(missing_ok=True)
            make_room(stamp.size)
            with replacing(target) as scratch:
                source.download(scratch)
            note_copy(target, stamp)
    return target


def mirror_folder(
    source: RemotePath, files: Mapping[str, Stamp], target: Path, only: Iterable[str] | None = None
) -> Path:
    """Fetch `files`, or `only` those of them, and drop what the source no longer has."""
    for name in files if only is None else only:
        mirror(source / name, files[name], target / name)
    for held in list(target.rglob("[!.]*")):
        if held.is_file() and held.relative_to(target).as_posix() not in files:
            held.unlink(missing_ok=True)
    return target


def note_copy(target: Path, stamp: Stamp) -> None:
    write_text(place_for("stamps", target), stamp.version)


def make_room(size: int) -> None:
    """Free disk space by deleting the least recently read copies of statistics."""
    folder = copies_folder("statistics")
    folder.mkdir(parents=True, exist_ok=True)
    disk = shutil.disk_usage(folder)
    if (lacking := size + _SHARE_KEPT_FREE * disk.total - disk.free) <= 0:
        return
    held = []
    for path in folder.glob("*/[!.]*"):
        with suppress(FileNotFoundError):
            status = path.stat()
            held.append((status.st_mtime, status.st_size, path))
    for used, freed, path in sorted(held):
        if lacking <= 0 or time.time() - used < _SECONDS_IN_USE:
            break
        path.unlink(missing_ok=True)
        lacking -= freed
