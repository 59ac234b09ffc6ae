"""Scores one ASHA rung of a trial on a worker."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from raymerge.config.job import Search
from raymerge.errors import RaymergeError
from raymerge.evaluation.grading import EvalRequest, Grader, Predictions, RowSet, ScoreRequest
from raymerge.evaluation.objective import Objective
from raymerge.evaluation.row_metrics import RowMetrics, join_row_metrics
from raymerge.methods.assembly.candidate import Candidate
from raymerge.methods.lattice import Point
from raymerge.methods.space import Space
from raymerge.runtime.worker import Outcome, Worker
from raymerge.searching.journal import Record, Trial, row_metrics_in
from raymerge.tasks.scorers.scorer import JudgeError

#: A trial's number and point, and the records of the rungs that it has passed.
RungOrder = tuple[int, Point, list[Record]]


def rung_order(trial: Trial) -> RungOrder:
    return trial.number, trial.point, [rung.to_record() for rung in trial.rungs]


def require_no_halt(result: Mapping[str, Any]) -> None:
    """Raise for an error that would fail every trial, such as a full disk. A resume retries it."""
    if "halt" in result:
        raise RaymergeError(result["halt"])


def standing(objective: Objective, reduction: int, rungs: Sequence[RowMetrics]) -> dict[str, float]:
    """Return the score and the effort that ASHA is told for a trial after these rungs."""
    return {
        "score": objective.standing(join_row_metrics(rungs)),
        "effort": reduction ** (len(rungs) - 1),
    }


@dataclass(frozen=True)
class Problem:
    """Everything needed to score a trial, apart from its point in the search space."""

    search: Search
    space: Space
    anchor: Candidate
    rungs: Sequence[RowSet]
    grader: Grader
    objective: Objective
    #: The experts of the tasks that hold the objective back.
    lagging: Sequence[str] = ()

    def standing(self, rungs: Sequence[RowMetrics]) -> dict[str, float]:
        return standing(self.objective, self.search.reduction, rungs)

    def score_rung(self, worker: Worker, order: RungOrder) -> dict[str, Any]:
        """Score the rows that the trial's next rung adds, and return Tune's result."""
        number, point, records = order
        asked = self.grader.ask_rung(self.rungs, len(records))
        try:
            outcome = self._outcome(worker, point, len(records), asked)
            _require_numbers(outcome.predictions)
            added = self.grader.grade(asked, outcome.predictions)
            reached = self.standing([*map(row_metrics_in, records), added])
            if not math.isfinite(reached["score"]):
                raise RaymergeError(f"its score is {reached['score']}.")
        except JudgeError as error:
            return {"score": math.nan, "halt": str(error), "done": True}
        except RaymergeError as error:
            # The candidate is at fault, not the worker, which would be replaced if this raised.
            return {"score": math.nan, "failure": str(error), "done": True}
        record = {**added.to_record(), "costs": outcome.costs, "engine_id": outcome.engine_id}
        is_last = len(records) + 1 == len(self.rungs)
        # In a list, which Tune doesn't flatten into metrics.
        return {**reached, "trial": number, "rung": [record], "done": is_last}

    def _outcome(self, worker: Worker, point: Point, rung: int, asked: EvalRequest) -> Outcome:
        return worker.score(ScoreRequest(self._candidate(point), asked))

    def _candidate(self, point: Point) -> Candidate:
        return replace(self.anchor, change=self.space.change(point))


def _require_numbers(predictions: Predictions) -> None:
    """Refuse NaN, since a classifier whose logits are NaN would still be given a score."""
    for task, given in predictions.items():
        values = (
            x for each in given for x in (each.answer, each.similarity, *each.log_probabilities)
        )
        if any(isinstance(value, float) and math.isnan(value) for value in values):
            raise RaymergeError(
                f"its outputs on {task} are NaN. If many fail, narrow `search.scale` or set "
                "`precision: float32`, in a new --out."
            )
