"""A lock in a folder or a bucket, which lapses when its holder dies."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from filelock import FileLock, Timeout

from raymerge.storage.files import naming_a_full_disk
from raymerge.storage.remote.bucket import BucketPath, StoragePath
from raymerge.storage.remote.lease import Lease

_SECONDS_BETWEEN_TRIES = 0.2


@contextmanager
def try_lock(place: StoragePath) -> Iterator[bool]:
    """Yield whether the lock was free, and if so hold it for the block."""
    with ExitStack() as stack:
        if isinstance(place, BucketPath):
            lease = Lease(place)
            stack.callback(lease.release)
            yield lease.acquire(lambda _: None)
            return
        is_free = False
        with naming_a_full_disk(place), suppress(Timeout):
            place.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(place).acquire(blocking=False))
            is_free = True
        yield is_free


@contextmanager
def locked(place: StoragePath, on_waiting: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Wait for the lock, calling `on_waiting` after each try, and hold it for the block."""
    while True:
        with try_lock(place) as is_free:
            if is_free:
                yield
                return
        on_waiting()
        time.sleep(_SECONDS_BETWEEN_TRIES)
