"""The GPU-hours that a run has used over all its starts, and the limit on them."""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from raymerge.errors import RaymergeError
from raymerge.storage.bucket import StoragePath
from raymerge.storage.paths import read_bytes, write_bytes
from raymerge.storage.records import parse_record

BUDGET_FORMAT = 1
#: Past these shares of the limit, no trial starts and a polish is given up. The rest is for the
#: final choice, the export and the test rows.
TRIALS_SHARE, POLISH_SHARE = 0.7, 0.9
_SECONDS_BETWEEN_SAVES = 15


class Budget:
    """Every GPU in the cluster counts, busy or not, since that is what is rented."""

    def __init__(
        self,
        file: StoragePath,
        limit: float | None,
        count_gpus: Callable[[], int],
        started: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._file, self._limit, self._count_gpus, self._clock = file, limit, count_gpus, clock
        self.hours = self._saved_hours = _read(file)
        self._gpus, self._counted_at, self._saved_at = count_gpus(), started, started

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # A run that ends well has saved it. Of one that doesn't, its own error is the one to see.
        if self.hours != self._saved_hours:
            with suppress(RaymergeError):
                self.save()

    def is_past(self, share: float) -> bool:
        return self._limit is not None and self.hours >= share * self._limit

    def update(self) -> None:
        """Raises once the limit is reached."""
        self._count()
        self._gpus = self._count_gpus()
        if self._counted_at - self._saved_at >= _SECONDS_BETWEEN_SAVES:
            self.save()
        if self.is_past(1):
            raise RaymergeError(
                f"The run has used its {self._limit:g} GPU-hours. Its work is kept: raise "
                "`resources.gpu_hours`, and run the command again."
            )

    def save(self) -> None:
        self._count()
        if self.hours != self._saved_hours:
            record = {"format": BUDGET_FORMAT, "gpu_hours": self.hours}
            write_bytes(self._file, json.dumps(record).encode())
        self._saved_hours, self._saved_at = self.hours, self._counted_at

    def _count(self) -> None:
        now = self._clock()
        self.hours += self._gpus * (now - self._counted_at) / 3600
        self._counted_at = now


def _read(file: StoragePath) -> float:
    if not (content := read_bytes(file)):
        return 0.0
    remedy = "Delete it to count from zero."
    return parse_record(file, content, BUDGET_FORMAT, lambda x: float(x["gpu_hours"]), remedy)
