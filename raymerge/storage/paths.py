"""Reading and writing the store's files, from whichever node and wherever they are kept."""

import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from raymerge.storage.files import replacing
from raymerge.storage.remote import copies
from raymerge.storage.remote.bucket import BucketPath, StoragePath
from raymerge.storage.remote.driver import distant_driver
from raymerge.storage.remote.interface import RemotePath, stamp_of

#: A folder of weights loads only if it has this, so it is the last to arrive and the first to go.
MODEL_MARK = "config.json"
_REQUESTS_AT_ONCE = 16

# A file is opened for each of its tensors, and asking after it each time would be slow.
_checked: set[Path] = set()


def check_copies_again() -> None:
    _checked.clear()


def is_here(place: StoragePath) -> bool:
    return isinstance(_seen_from_here(place), Path)


def size_of(place: StoragePath) -> int | None:
    """Return a file's size, or None if there is no such file."""
    seen = _seen_from_here(place)
    stamp = stamp_of(seen) if isinstance(seen, Path) else seen.stamp()
    return stamp.size if stamp else None


def files_under(place: StoragePath) -> dict[str, tuple[int, float]]:
    """Return each file's size and the time that it was written, by its relative name."""
    if isinstance(place, BucketPath):
        return {k: (x["size"], x["last_modified"].timestamp()) for k, x in place.objects().items()}
    found = {}
    for folder, _, names in os.walk(place):
        for path in (Path(folder, name) for name in names):
            # Another run may remove it meanwhile.
            with suppress(FileNotFoundError):
                status = path.lstat()
                found[path.relative_to(place).as_posix()] = status.st_size, status.st_mtime
    return found


def readable(place: StoragePath) -> Path:
    """Return the file or this node's copy of it, or raise FileNotFoundError."""
    if isinstance(seen := _seen_from_here(place), Path):
        return seen
    copy = _copy_of(seen)
    if copy not in _checked or not copy.exists():
        if not (stamp := seen.stamp()):
            raise FileNotFoundError(place)
        _checked.add(copies.mirror(seen, stamp, copy))
    # The copies that go unread are the first to make way.
    os.utime(copy)
    return copy


def drop_copy(place: StoragePath) -> None:
    if not isinstance(seen := _seen_from_here(place), Path):
        _copy_of(seen).unlink(missing_ok=True)


def read_bytes(place: StoragePath) -> bytes | None:
    if isinstance(place, BucketPath):
        return found[0] if (found := place.read()) else None
    with suppress(FileNotFoundError, NotADirectoryError):
        return readable(place).read_bytes()
    return None


@contextmanager
def writing(place: StoragePath) -> Iterator[Path]:
    """Yield a scratch path whose content is stored at `place` if the block raises nothing."""
    if isinstance(seen := _seen_from_here(place), Path):
        with replacing(seen) as scratch:
            yield scratch
        return
    copy = _copy_of(seen)
    with replacing(copy) as scratch:
        yield scratch
        seen.upload(scratch)
    if stamp := seen.stamp():
        copies.note_copy(copy, stamp)
    copies.make_room(0)


def write_bytes(place: StoragePath, content: bytes) -> None:
    if isinstance(place, BucketPath):
        place.write(content)
        return
    with writing(place) as scratch:
        scratch.write_bytes(content)


@contextmanager
def writing_model(place: StoragePath) -> Iterator[Path]:
    if isinstance(seen := _seen_from_here(place), Path):
        yield seen
        return
    copies.make_room(0)
    with TemporaryDirectory(dir=copies.copies_folder("")) as scratch:
        yield Path(scratch, "model")
        upload_folder(Path(scratch, "model"), seen)


def readable_model(place: StoragePath) -> Path:
    """Return a folder on the driver that holds a stored model, for workers to fetch."""
    if isinstance(place, Path):
        return place
    return copies.mirror_folder(place, place.listing(), copies.place_for("inputs", place))


def upload_folder(folder: Path, target: RemotePath) -> None:
    files = [path for path in folder.rglob("*") if path.is_file()]
    for path in sorted(files, key=lambda path: path == folder / MODEL_MARK):
        (target / path.relative_to(folder).as_posix()).upload(path)


def remove(place: StoragePath) -> None:
    """Remove a file or a whole folder. Only the driver may call this."""
    if isinstance(place, Path):
        if place.is_file():
            place.unlink(missing_ok=True)
        shutil.rmtree(place, ignore_errors=True)
        return
    place.unlink()
    if MODEL_MARK in (names := place.listing()):
        (place / MODEL_MARK).unlink()
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
        list(threads.map(lambda name: (place / name).unlink(), names))
    for kind in ("statistics", "inputs"):
        shutil.rmtree(copies.place_for(kind, place), ignore_errors=True)


def _seen_from_here(place: StoragePath) -> Path | RemotePath:
    driver = distant_driver()
    if isinstance(place, Path) and driver and not driver.shares_store:
        return driver.path(place)
    return place


def _copy_of(source: RemotePath) -> Path:
    return copies.place_for("statistics", source.parent) / source.name
