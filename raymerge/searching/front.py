"""The trade-off front: trials that no other beats on one task without losing on another."""

from collections.abc import Sequence
from statistics import fmean

from raymerge.searching.journal import Trial


def pareto_front(trials: Sequence[Trial]) -> list[Trial]:
    """Among those scored on all validation rows, since scores on fewer don't compare."""
    completed = [trial for trial in trials if trial.status == "completed"]
    scores = [[fmean(marks) for _, marks in sorted(trial.marks.items())] for trial in completed]

    def is_dominated(own: list[float]) -> bool:
        return any(
            other != own and all(a >= b for a, b in zip(other, own, strict=True))
            for other in scores
        )

    return [trial for trial, own in zip(completed, scores, strict=True) if not is_dominated(own)]
