"""Tune's ASHA, with a stricter rule for promotion and rungs that come back from the journal."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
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
        self._newest: Any = None

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        self._newest = trial

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        """The trial that gets a free actor.

        Tune would give it to the oldest, and end the actor that was starting for that one. No
        worker would then ever join a search whose trials end faster than an engine starts.
        """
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
        """Every result that a decision needs has been seen."""

    def on_trial_remove(self, tune_controller: Any, trial: Any) -> None:
        """Nothing is kept under Tune's name for it."""

    def replay(
        self,
        reports: Iterable[tuple[Trial, int]],
        standing: Callable[[Sequence[Grades]], dict[str, float]],
    ) -> set[int]:
        """Fill the rungs, which Tune's own restore would leave empty. Gives the stopped trials.

        A report is a trial, and how many rungs it had then reached.
        """
        stopped = set()
        for trial, reached in reports:
            earlier = SimpleNamespace(trial_id=trial.number)
            if self.on_trial_result(None, earlier, standing(trial.rungs[:reached])) == self.STOP:
                stopped.add(trial.number)
        return stopped
