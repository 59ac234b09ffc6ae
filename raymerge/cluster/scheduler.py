"""Tune's ASHA, with a stricter rule for promotion and rungs that come back from the journal."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from ray.tune.schedulers import ASHAScheduler

from raymerge.searching.journal import Trial
from raymerge.tasks.metrics import Grades, join_grades
from raymerge.tasks.objective import Objective

_RECENT_ROUNDS = 3


def standing(objective: Objective, reduction: int, rungs: Sequence[Grades]) -> dict[str, float]:
    """What ASHA sees of a trial that has got this far."""
    return {
        "score": objective.standing(join_grades(rungs)),
        "effort": reduction ** (len(rungs) - 1),
    }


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

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        decision = super().on_trial_result(tune_controller, trial, result)
        if "effort" not in result:
            return decision
        recent = self._recent[result["effort"]]
        ahead = sum(score > result["score"] for score in recent)
        places = max(1, (len(recent) + 1) // self._reduction)
        recent.append(result["score"])
        if len(recent) >= _RECENT_ROUNDS * self._reduction:
            recent.popleft()
        return decision if ahead < places else self.STOP

    def replay(
        self, trials: Sequence[Trial], standing: Callable[[Sequence[Grades]], dict[str, float]]
    ) -> None:
        """Fill the rungs as these trials did. Tune's own restore would leave them empty."""
        controller: Any = None
        for trial in trials:
            earlier: Any = SimpleNamespace(trial_id=f"journal-{trial.number}")
            self.on_trial_add(controller, earlier)
            for reached in range(1, len(trial.rungs) + 1):
                self.on_trial_result(controller, earlier, standing(trial.rungs[:reached]))
