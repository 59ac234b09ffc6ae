"""Recovery, which is the share of the experts' lead over the base that a merge keeps."""

from typing import Any

from raymerge.evaluation.objective import Objective
from raymerge.report.uncertainty import STANDARD_ERRORS, gain
from raymerge.tasks.metrics.metric import RowScores


def recovery(
    merged: RowScores, experts: RowScores, base: RowScores, objective: Objective
) -> dict[str, Any]:
    """Return `(merged - base) / (expert - base)` for the mean and for each task with an expert.

    A ratio is None where the expert's lead is within the noise, since it could then be anything.
    """
    kept = gain({task: rows for task, rows in merged.items() if task in experts}, base, objective)
    if not kept:
        return {}
    lead = gain({task: experts[task] for task in experts if task in kept["tasks"]}, base, objective)

    def ratio(part: dict[str, Any], whole: dict[str, Any]) -> float | None:
        is_clear = whole["value"] > STANDARD_ERRORS * whole["error"]
        return part["value"] / whole["value"] if is_clear else None

    tasks = {task: ratio(kept["tasks"][task], its) for task, its in lead["tasks"].items()}
    return {"mean": ratio(kept, lead), "tasks": tasks}
