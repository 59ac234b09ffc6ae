"""The polish's learning rate at each step, and its number of steps, which a deadline revises."""

import time
from collections import deque
from dataclasses import dataclass, replace
from typing import Self

#: Each pair is a number of steps that are done, and the total that holds from then on.
Revisions = tuple[tuple[int, int], ...]

_WARM_UP = 0.1
_STEPS_TIMED = 8
# A forecast is noisy, and each revision is a line in the recipe. So it must be off by this share
# of the steps that are left, and by this share of the whole time.
_OF_STEPS_LEFT, _OF_SECONDS = 0.15, 0.02


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up and a linear decay, over the total that holds at each step."""

    steps: int
    revisions: Revisions = ()
    #: Ends the training here, at the learning rates that all the steps would have.
    stop_at: int | None = None

    @property
    def total(self) -> int:
        return self.revisions[-1][1] if self.revisions else self.steps

    @property
    def last_step(self) -> int:
        return min(self.stop_at or self.total, self.total)

    def until(self, done: int) -> Self:
        """Return the schedule as it stood after this many steps."""
        return replace(self, revisions=tuple(x for x in self.revisions if x[0] <= done))

    def rate(self, done: int) -> float:
        """Return the next step's learning rate, as a share of the peak."""
        total = self.until(done).total
        warm_up = max(1.0, _WARM_UP * total)
        return min((done + 1) / warm_up, (total - done) / max(1.0, total - warm_up), 1.0)


class StepTimer:
    """Times the steps as they are taken, and revises their number to end after `seconds`."""

    def __init__(self, seconds: float, most_steps: int) -> None:
        self._end, self._most = time.monotonic() + seconds, most_steps
        self._tolerance = _OF_SECONDS * seconds
        self._timed: deque[tuple[float, float]] = deque(maxlen=_STEPS_TIMED)
        self._started: float | None = None

    def reserve(self, seconds: float) -> None:
        self._end -= seconds

    def restart(self) -> None:
        """Start timing a step. The first goes untimed, since it also sets up the optimiser."""
        self._started = time.monotonic()

    def revised(self, schedule: Schedule, done: int, size: float) -> Schedule:
        """Return the schedule after a step whose work was `size` times the mean step's."""
        now = time.monotonic()
        if self._started is not None:
            self._timed.append((now - self._started, size))
        fitting, planned = done if now >= self._end else schedule.last_step, schedule.last_step
        if self._timed and now < self._end:
            each = max(sum(x for x, _ in self._timed) / sum(x for _, x in self._timed), 1e-9)
            fitting = min(done + round((self._end - now) / each), self._most)
            gap = abs(fitting - planned)
            is_slight = gap * each <= self._tolerance and fitting < self._most
            if is_slight or gap <= _OF_STEPS_LEFT * (planned - done):
                return schedule
        if fitting == planned:
            return schedule
        return replace(schedule, revisions=(*schedule.until(done - 1).revisions, (done, fitting)))
