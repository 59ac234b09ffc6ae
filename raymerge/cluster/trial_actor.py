"""The actor that runs trials. Apart from the searcher, so that workers never import BoTorch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ray import tune

from raymerge.assembly.candidate import Candidate
from raymerge.cluster.scorers import ScorerSetup
from raymerge.errors import RaymergeError
from raymerge.scorer import Request, RowSet
from raymerge.searching.space import Space
from raymerge.tasks.metrics import Marks, Objective, join_marks


@dataclass(frozen=True)
class Problem:
    """What a trial needs besides its point."""

    setup: ScorerSetup
    space: Space
    anchor_scale: float
    rungs: Sequence[RowSet]
    objective: Objective

    def standing(self, rungs: Sequence[Marks]) -> dict[str, float]:
        """What ASHA sees of a trial that has got this far."""
        return {
            "score": self.objective.mean(join_marks(rungs)),
            "effort": self.setup.plan.job.search.reduction ** (len(rungs) - 1),
        }


class TrialActor(tune.Trainable):
    """Each step scores the rows that the next rung adds. The engine outlives the trial."""

    def setup(self, config: dict[str, Any], problem: Problem) -> None:  # type: ignore[override]
        self._problem, self._scorer = problem, problem.setup.start()
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        solve = self._problem.space.solve(new_config["point"])
        self._candidate = Candidate(self._problem.anchor_scale, solve)
        self._rungs: list[Marks] = []
        return True

    def step(self) -> dict[str, Any]:
        rows = self._problem.rungs[len(self._rungs)]
        try:
            outcome = self._scorer.score(Request(self._candidate, "validation", rows))
        except RaymergeError as error:
            # The candidate is at fault, not the actor, which Tune would replace if this raised.
            return {"score": math.nan, "failure": str(error), "done": True}
        self._rungs.append(outcome.marks)
        is_last = len(self._rungs) == len(self._problem.rungs)
        return {**self._problem.standing(self._rungs), "outcome": outcome, "done": is_last}
