"""One writer at a time in a bucket. It proves that it lives by rewriting a file.

No clocks are compared: a rival watches the file, and takes it only if it stays as it is.
"""

import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress

from raymerge.errors import RaymergeError
from raymerge.storage.remote.bucket import BucketPath, Version

RENEWAL_SECONDS, EXPIRY_SECONDS = 2.0, 30.0


class Lease:
    def __init__(self, file: BucketPath) -> None:
        self._file = file
        self._version: Version | None = None
        self._renewing, self._released = threading.Lock(), threading.Event()

    def acquire(self, say: Callable[[str], None]) -> bool:
        held = self._file.read()
        if held:
            say(f"Another run held {self._file.parent}. Waiting to see whether it has ended.")
            expiry = time.monotonic() + EXPIRY_SECONDS
            while held and time.monotonic() < expiry:
                time.sleep(RENEWAL_SECONDS / 4)
                if (now := self._file.read()) and now != held:
                    return False
                held = now
        self._version = self._file.write_over(held[1] if held else None, _new_content())
        if self._version:
            threading.Thread(target=self._keep, daemon=True).start()
        return bool(self._version)

    def renew(self) -> bool:
        """Renew the lease, and return False if another run has taken it."""
        with self._renewing:
            if self._version:
                self._version = self._file.write_over(self._version, _new_content())
            return bool(self._version)

    def release(self) -> None:
        self._released.set()
        # If the storage is away, it lapses. The holder's own error is the one to see.
        with suppress(RaymergeError):
            if self.renew():
                with self._renewing:
                    self._version = None
                    self._file.unlink()

    def _keep(self) -> None:
        while not self._released.wait(RENEWAL_SECONDS):
            # If the storage stays away, the run's own next write says so.
            with suppress(RaymergeError):
                self.renew()


def _new_content() -> bytes:
    return uuid.uuid4().hex.encode()
