"""A run's output folder, which may be uploaded to a bucket. One run at a time writes to it."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from raymerge.errors import RaymergeError
from raymerge.storage import paths
from raymerge.storage.output.appending import join_parts
from raymerge.storage.output.written import WrittenFiles
from raymerge.storage.remote.bucket import BucketPath, StoragePath
from raymerge.storage.remote.copies import place_for
from raymerge.storage.remote.lease import Lease

JOURNAL, BUDGET, REPORT, TRACKERS = "journal.jsonl", "bill.json", "report.html", "trackers"
LOG, DRAWS_FILE, REPLIES = "run.log", "posterior.safetensors", "replies.jsonl"
BEST = "best.json"
log = logging.getLogger(__name__)
_STAGED = ".staged"


@dataclass(frozen=True)
class Output:
    place: StoragePath
    #: Where the run writes. For a bucket, what is there is safe only once it is published.
    folder: Path
    lease: Lease | None = None

    @contextmanager
    def replacing(self, name: str) -> Iterator[Path]:
        """Yield a scratch path that then replaces `name`, sparing any of the user's files there."""
        # Apart by name, so that one file can be staged while another takes its place.
        staged = self.folder / f"{_STAGED}-{name}"
        shutil.rmtree(staged, ignore_errors=True)
        try:
            yield staged / name
            self._require_lease()
            for kept in WrittenFiles(self.place).replace(name, staged / name):
                log.info(f"A file of yours was in the way of a new one, and is now {kept}.")
        except RaymergeError as error:
            raise RaymergeError(str(error).replace(str(staged), str(self.folder))) from None
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def publish(self, *names: str) -> None:
        """Upload these files in order, and remove from the bucket any that `folder` lacks."""
        if not isinstance(self.place, BucketPath):
            return
        for name in names:
            self._require_lease()
            if (source := self.folder / name).is_file():
                (self.place / name).upload(source)
            else:
                (self.place / name).unlink()

    def remove(self, *names: str) -> None:
        for name in names:
            (self.folder / name).unlink(missing_ok=True)
        self.publish(*names)

    def _require_lease(self) -> None:
        if self.lease and not self.lease.renew():
            raise _taken(self.place)

    def add(self, folder: str) -> None:
        """Upload a subfolder to the bucket, if there is one, keeping the files already there."""
        if isinstance(self.place, BucketPath):
            paths.upload_folder(self.folder / folder, self.place / folder)


@contextmanager
def claim(place: StoragePath) -> Iterator[Output]:
    if isinstance(place, BucketPath):
        yield from _claim_bucket(place)
        return
    try:
        place.mkdir(parents=True, exist_ok=True)
        lock = FileLock(place / ".lock").acquire(blocking=False)
    except Timeout:
        raise _taken(place) from None
    except OSError as error:
        raise RaymergeError(f"{place}: {error.strerror}. Choose another --out.") from None
    with lock:
        yield Output(place, place)


def _claim_bucket(place: BucketPath) -> Iterator[Output]:
    lease, folder = Lease(place / ".lock"), place_for("outputs", place)
    if not lease.acquire(log.info):
        raise _taken(place)
    try:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        join_parts(place / JOURNAL)
        yield Output(place, folder, lease)
    finally:
        # If the storage is away, the next start does both. The run's own error is the one to see.
        with suppress(RaymergeError):
            if lease.renew():
                shutil.rmtree(folder, ignore_errors=True)
                join_parts(place / JOURNAL)
        lease.release()


def _taken(place: StoragePath) -> RaymergeError:
    return RaymergeError(f"Another run is writing to {place}. Wait, or choose another.")
