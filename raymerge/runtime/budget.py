"""The time that a command has left, by its `budget` and by the GPU-hours of all its starts."""

import json
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Self

from raymerge.errors import RaymergeError
from raymerge.storage.paths import read_bytes, write_bytes
from raymerge.storage.records import parse_record
from raymerge.storage.remote.bucket import StoragePath

BUDGET_FORMAT = 1
# GPU-hours end a run at their limit, so it aims short of that.
_GPU_HOURS_AIMED_AT = 0.95
_SECONDS_BETWEEN_SAVES = 15


class OutOfTime(Exception):
    """Ends a piece of work that the run can do without, because the rest needs its time."""


class Budget:
    """Every GPU in the cluster counts, busy or not, since that is what is rented."""

    def __init__(
        self,
        file: StoragePath,
        limit: float | None,
        count_gpus: Callable[[], int],
        started: float,
        clock: Callable[[], float] | None = None,
        seconds: float | None = None,
        is_finishing: bool = False,
    ) -> None:
        self._seconds, self._started, clock = seconds, started, clock or time.monotonic
        #: Whether to make the best model of what is stored, and start no round, polish or trial.
        self.is_finishing = is_finishing
        #: A sentence for each thing that was left out for want of time.
        self.cuts: list[str] = []
        self._reserve: Callable[[], float] = _nothing
        self._grace = 0.0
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

    @property
    def is_limited(self) -> bool:
        return bool(self._seconds or self._limit)

    @property
    def elapsed(self) -> float:
        return self._clock() - self._started

    @property
    def seconds_left(self) -> float:
        return min((self._seconds or math.inf) - self.elapsed, self._gpu_seconds_left)

    @contextmanager
    def reserving(self, seconds: Callable[[], float], grace: float) -> Iterator[None]:
        """Raise `OutOfTime` in this block, so as to leave this many seconds.

        `require_time` raises it `grace` seconds sooner than `update`, which interrupts the workers.
        """
        self._reserve, self._grace = seconds, grace
        try:
            yield
        finally:
            self._reserve = _nothing

    def require_time(self) -> None:
        """Raise if the block's time is nearly gone. Call it while no worker is busy."""
        if self.seconds_left < self._reserve() + self._grace:
            raise OutOfTime

    @property
    def _gpu_seconds_left(self) -> float:
        if not (self._limit and self._gpus):
            return math.inf
        self._count()
        return (_GPU_HOURS_AIMED_AT * self._limit - self.hours) * 3600 / self._gpus

    def update(self) -> None:
        """Count the GPU-hours so far, and raise if they or the time of a block have run out."""
        self._count()
        self._gpus = self._count_gpus()
        if self._counted_at - self._saved_at >= _SECONDS_BETWEEN_SAVES:
            self.save()
        if self._limit and self.hours >= self._limit:
            raise RaymergeError(
                f"The run has used its {self._limit:g} GPU-hours. Its work is kept: raise "
                "`resources.gpu_hours`, and run the command again."
            )
        if self.seconds_left < self._reserve():
            raise OutOfTime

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


def _nothing() -> float:
    return -math.inf


def _read(file: StoragePath) -> float:
    if not (content := read_bytes(file)):
        return 0.0
    remedy = "Delete it to count from zero."
    return parse_record(file, content, BUDGET_FORMAT, lambda x: float(x["gpu_hours"]), remedy)
