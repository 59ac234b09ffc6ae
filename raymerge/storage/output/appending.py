"""A file that only grows. A bucket can't append, so there each addition is a part of its own."""

import os
from concurrent.futures import ThreadPoolExecutor

from raymerge.errors import RaymergeError
from raymerge.storage.files import naming_a_full_disk
from raymerge.storage.paths import read_bytes, remove
from raymerge.storage.remote.bucket import BucketPath, StoragePath

_REQUESTS_AT_ONCE = 16


def read_whole(place: StoragePath) -> bytes:
    if not isinstance(place, BucketPath):
        return read_bytes(place) or b""
    # Listed first: if they are joined meanwhile, the file has them.
    names = sorted(filter(str.isdecimal, _parts(place).listing()))
    content = bytearray(read_bytes(place) or b"")
    names = [name for name in names if int(name) >= len(content)]
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as threads:
        parts = threads.map(lambda name: read_bytes(_parts(place) / name), names)
        for name, part in zip(names, parts, strict=True):
            if int(name) == len(content):
                content += part or b""
    return bytes(content)


def append_at(place: StoragePath, offset: int, addition: bytes) -> None:
    """Write durably at `offset`, dropping whatever lay beyond it in a local file."""
    if isinstance(place, BucketPath):
        # Named by its offset, so that of two writers only one can go on from any point.
        if not (_parts(place) / f"{offset:012}").write_over(None, addition):
            raise RaymergeError(f"Another run is writing to {place.parent}. Let it finish.")
        return
    with naming_a_full_disk(place), place.open("ab") as file:
        file.truncate(offset)
        file.write(addition)
        file.flush()
        os.fsync(file.fileno())


def join_parts(place: BucketPath) -> None:
    if _parts(place).listing():
        place.write(read_whole(place))
        remove(_parts(place))


def _parts(place: BucketPath) -> BucketPath:
    return place.parent / f"{place.name}.parts"
