"""Which trial runs next, and when the search is over. It writes all of that to the journal."""

from collections import Counter, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

from raymerge.errors import without_secrets
from raymerge.searching.journal import Journal, Record, Trial

if TYPE_CHECKING:
    # It imports BoTorch, which takes seconds, and which a merge does without.
    from raymerge.searching.lookahead import Lookahead

# Failures come sooner than results, so a few in a row say little once any trial has worked.
_FAILURES_AT_THE_START, _FAILURES_IN_A_ROW = 4, 10


@dataclass(frozen=True)
class TrialBudget:
    trials: int | None
    seconds: float | None
    is_out_of_budget: Callable[[], bool] = lambda: False

    def is_spent(self, trials: int, seconds: float) -> bool:
        """Whether no more trials may start. However short the time, there is one."""
        out_of_time = self.seconds is not None and seconds >= self.seconds
        is_cut_short = trials > 0 and (out_of_time or self.is_out_of_budget())
        return is_cut_short or (self.trials is not None and trials >= self.trials)


class Dispatcher:
    def __init__(
        self,
        journal: Journal,
        points: "Lookahead",
        budget: TrialBudget,
        rung_count: int,
        clock: Callable[[], float],
        on_ended: Callable[[Trial], None],
    ) -> None:
        self._journal, self._points, self._budget = journal, points, budget
        self._rung_count, self._clock, self._on_ended = rung_count, clock, on_ended
        #: Trials that began, and have no worker now.
        self._waiting: deque[Trial] = deque()
        self._deaths: Counter[tuple[int, int]] = Counter()
        self._errors_in_a_row: list[str] = []
        self._has_scores = bool(journal.reports)
        self._has_points, self._max_at_once = True, 1
        self.running: set[int] = set()
        #: Once set, nothing more is written. The next start goes on from the journal.
        self.is_halted = False

    def resume(self, stopped: Collection[int]) -> None:
        """Take up the trials that an earlier start left. ASHA had `stopped` these."""
        for trial in [
            trial for trial in self._journal.trials.values() if trial.status == "running"
        ]:
            if trial.number in stopped or len(trial.rungs) == self._rung_count:
                self.end(trial.number, None)
            else:
                self._waiting.append(trial)

    @property
    def failure(self) -> str | None:
        """The latest error, once so many trials in a row have failed that the rest would too."""
        enough = min(_FAILURES_AT_THE_START, self._budget.trials or _FAILURES_AT_THE_START)
        if self._has_scores:
            enough = max(_FAILURES_IN_A_ROW, self._max_at_once)
        return self._errors_in_a_row[-1] if len(self._errors_in_a_row) >= enough else None

    @property
    def has_more(self) -> bool:
        """Whether another trial would start now, if it had a worker."""
        started = len(self._journal.trials) - len(self._waiting)
        is_over = self.is_halted or self.failure or self._budget.is_spent(started, self._clock())
        return not is_over and bool(self._waiting or self._has_points)

    def next(self, workers: int) -> Trial | None:
        """Return a trial to run now, from the first rung that it lacks."""
        trials, started = self._journal.trials, self._clock()
        if len(self.running) >= workers or not self.has_more:
            return None
        if not self._waiting and self._has_points:
            if point := self._points.next(list(trials.values()), workers):
                number, now = len(trials), self._clock()
                fields = {"trial": number, "point": point, "at": now, "seconds": now - started}
                self._journal.append("suggested", **fields)
                self._waiting.append(trials[number])
            self._has_points = point is not None
        if not self._waiting:
            return None
        self.running.add(self._waiting[0].number)
        self._max_at_once = max(self._max_at_once, len(self.running))
        return self._waiting.popleft()

    def next_rung(self, number: int) -> int:
        return len(self._journal.trials[number].rungs)

    def record_rung(self, number: int, record: Record) -> None:
        if not self.is_halted:
            self._journal.append("rung", trial=number, at=self._clock(), **record)
            self._has_scores = True

    def end(self, number: int, error: str | None) -> None:
        self.running.discard(number)
        if self.is_halted:
            return
        fields = {
            "status": "completed" if self.next_rung(number) == self._rung_count else "stopped"
        }
        if error is None:
            self._errors_in_a_row.clear()
        else:
            fields = {"status": "failed", "error": without_secrets(error)}
            self._errors_in_a_row.append(fields["error"])
        self._journal.append("ended", trial=number, at=self._clock(), **fields)
        self._on_ended(self._journal.trials[number])

    def count_death(self, number: int) -> int:
        """Count a death, and return how many workers have died on the trial's present rung."""
        self._deaths[number, self.next_rung(number)] += 1
        return self._deaths[number, self.next_rung(number)]

    def put_back(self, number: int) -> None:
        self.running.discard(number)
        self._waiting.append(self._journal.trials[number])
