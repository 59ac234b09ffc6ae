"""The interface of a remote file, in a bucket or on the driver's node."""

from pathlib import Path
from typing import NamedTuple, Protocol, Self


class Stamp(NamedTuple):
    size: int
    #: Changes whenever the content does.
    version: str


class RemotePath(Protocol):
    def __truediv__(self, name: str) -> Self: ...

    @property
    def parent(self) -> Self: ...

    @property
    def name(self) -> str: ...

    def stamp(self) -> Stamp | None:
        """Return the file's size and version, or None if there is no such file."""
        ...

    def download(self, target: Path) -> None: ...

    def upload(self, source: Path) -> None:
        """Upload a file, which appears whole or not at all."""
        ...


def stamp_of(path: Path) -> Stamp | None:
    if not path.is_file():
        return None
    status = path.stat()
    # The change time, unlike the modification time, can't be kept by a copy over the file.
    return Stamp(status.st_size, f"{status.st_mtime_ns}-{status.st_ctime_ns}")
