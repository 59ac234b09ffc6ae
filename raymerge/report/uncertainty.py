"""Standard errors of scores, and of the differences between models on the same rows."""

import math
from collections.abc import Collection, Mapping, Sequence
from statistics import fmean, pvariance
from typing import Any

from raymerge.tasks.metrics import Marks
from raymerge.tasks.objective import Objective

# Rows that are all right would otherwise claim to have no error. These are Agresti's paddings.
_MORE_MARKS, _MORE_DIFFERENCES = (0, 0, 1, 1), (-1, 1)
# Fewer graded marks than this say too little about their own spread.
_ROWS_FOR_A_SPREAD = 10


def errors(marks: Marks, objective: Objective, correlations: Collection[str]) -> dict[str, Any]:
    """`correlations` names the tasks whose marks' mean is one."""
    by_task = {
        # The marks' own spread would overstate it, since they were standardised together.
        task: abs(1 - fmean(own) ** 2) / math.sqrt(len(own))
        if task in correlations
        else _error(own, _MORE_MARKS)
        for task, own in marks.items()
    }
    return {"mean": _of_the_mean(by_task, objective), "tasks": by_task} if marks else {}


def gain(marks: Marks, over: Marks, objective: Objective) -> dict[str, Any]:
    """On the tasks that both have. Rows that both get right cancel, which narrows the error."""
    differences = {
        task: [a - b for a, b in zip(own, over[task], strict=True)]
        for task, own in marks.items()
        if task in over
    }
    if not differences:
        return {}
    by_task = {task: _error(own, _MORE_DIFFERENCES) for task, own in differences.items()}
    return {
        "value": objective.mean(differences),
        "error": _of_the_mean(by_task, objective),
        "tasks": {t: {"value": fmean(own), "error": by_task[t]} for t, own in differences.items()},
    }


def _error(values: Sequence[float], padding: Sequence[float]) -> float:
    is_padded = set(values) <= {-1, 0, 1} or len(values) < _ROWS_FOR_A_SPREAD
    padded = [*values, *padding] if is_padded else values
    return math.sqrt(pvariance(padded) / len(padded))


def _of_the_mean(by_task: Mapping[str, float], objective: Objective) -> float:
    return math.hypot(*(share * by_task[task] for task, share in objective.shares(by_task).items()))
