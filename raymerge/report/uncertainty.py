"""Standard errors of scores, and of the differences between models on the same rows."""

import math
from collections.abc import Container, Mapping
from statistics import fmean
from typing import Any

from raymerge.evaluation.objective import Objective
from raymerge.evaluation.row_metrics import of_tasks
from raymerge.tasks.metrics.metric import RowScores, padded_error

#: To each side of a 95% interval.
STANDARD_ERRORS = 1.96
# Models that agree on every row would otherwise claim to have no error. This is Agresti's padding.
_PADDING = (-1, 1)


def errors(
    row_scores: RowScores, objective: Objective, exact: Container[str] = ()
) -> dict[str, Any]:
    """Return each task's error and the mean's. The `exact` tasks' scores hold on any rows."""
    by_task = {
        task: 0.0 if task in exact else padded_error(scores)
        for task, scores in of_tasks(row_scores).items()
    }
    return {"mean": _of_the_mean(by_task, objective), "tasks": by_task} if row_scores else {}


def gain(row_scores: RowScores, over: RowScores, objective: Objective) -> dict[str, Any]:
    """Return the paired differences between two models, on the tasks that both have."""
    differences = {
        task: [a - b for a, b in zip(scores, over[task], strict=True)]
        for task, scores in of_tasks(row_scores).items()
        if task in over
    }
    if not differences:
        return {}
    by_task = {task: padded_error(by_row, _PADDING) for task, by_row in differences.items()}
    return {
        "value": objective.mean(differences),
        "error": _of_the_mean(by_task, objective),
        "tasks": {
            t: {"value": fmean(by_row), "error": by_task[t]} for t, by_row in differences.items()
        },
    }


def _of_the_mean(by_task: Mapping[str, float], objective: Objective) -> float:
    return math.hypot(*(share * by_task[task] for task, share in objective.shares(by_task).items()))
