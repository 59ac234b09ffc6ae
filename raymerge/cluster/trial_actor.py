"""The actor that runs trials. Apart from the searcher, so that workers never import BoTorch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ray import tune

from raymerge.assembly.candidate import Candidate
from raymerge.cluster.scheduler import standing
from raymerge.cluster.scorers import ScorerSetup
from raymerge.errors import RaymergeError
from raymerge.grading import Grader, Replies, RowSet
from raymerge.job import Search
from raymerge.scorer import Request
from raymerge.searching.space import Space
from raymerge.tasks.metrics import Grades
from raymerge.tasks.objective import Objective


@dataclass(frozen=True)
class Problem:
    """What a trial needs besides its point."""

    setup: ScorerSetup
    search: Search
    space: Space
    anchor: Candidate
    rungs: Sequence[RowSet]
    grader: Grader
    objective: Objective

    def standing(self, rungs: Sequence[Grades]) -> dict[str, float]:
        return standing(self.objective, self.search.reduction, rungs)


class TrialActor(tune.Trainable):
    """Each step scores the rows that the next rung adds. The engine outlives the trial."""

    def setup(self, config: dict[str, Any], problem: Problem) -> None:  # type: ignore[override]
        self._problem, self._scorer = problem, problem.setup.start()
        # Now, so that a rung's time limit doesn't have to allow for it.
        _ = self._scorer.engine
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        change = self._problem.space.change(new_config["point"])
        self._candidate = replace(self._problem.anchor, change=change)
        self._number, self._rungs = new_config["trial"], list(new_config["rungs"])
        return True

    def step(self) -> dict[str, Any]:
        grader = self._problem.grader
        asked = grader.ask_rung(self._problem.rungs, len(self._rungs))
        try:
            outcome = self._scorer.score(Request(self._candidate, asked))
            _require_numbers(outcome.replies)
            self._rungs.append(grader.grade(asked, outcome.replies))
            reached = self._problem.standing(self._rungs)
            if not math.isfinite(reached["score"]):
                raise RaymergeError(f"its score is {reached['score']}.")
        except RaymergeError as error:
            # The candidate is at fault, not the actor, which Tune would replace if this raised.
            return {"score": math.nan, "failure": str(error), "done": True}
        record = {**vars(self._rungs[-1]), "costs": outcome.costs, "engine_id": outcome.engine_id}
        is_last = len(self._rungs) == len(self._problem.rungs)
        return {**reached, "trial": self._number, "rung": [record], "done": is_last}


def _require_numbers(replies: Replies) -> None:
    """A classifier whose logits are NaN still names a class, and would be given a score."""
    for task, own in replies.items():
        values = (x for reply in own for x in (reply.answer, *reply.log_probabilities))
        if any(isinstance(value, float) and math.isnan(value) for value in values):
            remedy = (
                "If many fail, narrow `search.scale` or set `precision: float32`, in a new --out."
            )
            raise RaymergeError(f"its outputs on {task} are NaN. {remedy}")
