"""Tune's ASHA, with a stricter rule for promotion and rungs that come back from the journal."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

from ray.tune.schedulers import ASHAScheduler

from raymerge.evaluation.row_metrics import RowMetrics
from raymerge.searching.journal import Trial

_RECENT_ROUNDS = 3


class StrictAsha(ASHAScheduler):
    """A trial must be in the top `1 / reduction` of the latest trials too, and not only of all.

    A searcher that learns proposes ever better points. Against all trials so far, about half of
    them would pass every rung.
    """

    def __init__(self, rung_count: int, reduction: int) -> None:
        super().__init__(
            time_attr="effort",
            metric="score",
            mode="max",
            # ASHA counts its rungs by a logarithm, which an exact power could round down.
            max_t=reduction ** (rung_count - 1) + 1,
            reduction_factor=reduction,
        )
        self._reduction = reduction
        self._recent: dict[int, deque[float]] = defaultdict(deque)
        self._newest: Any = None

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        self._newest = trial

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        """Run the newest trial next, since each older one already has an actor starting."""
        newest, self._newest = self._newest, None
        return newest

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if "effort" not in result:
            return self.CONTINUE
        # By our own number, since Tune takes a trial that goes on after a loss for a new one.
        known: Any = SimpleNamespace(trial_id=result.get("trial", trial.trial_id))
        super().on_trial_add(tune_controller, known)
        decision = super().on_trial_result(tune_controller, known, result)
        super().on_trial_remove(tune_controller, known)
        recent = self._recent[result["effort"]]
        ahead = sum(score > result["score"] for score in recent)
        places = max(1, (len(recent) + 1) // self._reduction)
        recent.append(result["score"])
        if len(recent) >= _RECENT_ROUNDS * self._reduction:
            recent.popleft()
        return decision if ahead < places else self.STOP

    def on_trial_complete(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> None:
        """Do nothing, since every result that a decision needs has been seen."""

    def on_trial_remove(self, tune_controller: Any, trial: Any) -> None:
        """Do nothing, since nothing is kept under Tune's name for the trial."""

    def replay(
        self,
        reports: Iterable[tuple[Trial, int]],
        standing: Callable[[Sequence[RowMetrics]], dict[str, float]],
    ) -> set[int]:
        """Fill the rungs, which Tune's own restore would leave empty. Gives the stopped trials.

        A report is a trial, and how many rungs it had then reached.
        """
        return {
            trial.number
            for trial, reached in reports
            if self.stops(trial.number, standing(trial.rungs[:reached]))
        }

    def stops(self, number: int, result: dict[str, Any]) -> bool:
        """Record a result from outside Tune, and return whether ASHA stops its trial."""
        return self.on_trial_result(None, SimpleNamespace(trial_id=number), result) == self.STOP
