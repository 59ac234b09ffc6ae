"""The trade-off front: trials that no other beats on one task without losing on another."""

from collections.abc import Sequence
from statistics import fmean

from raymerge.searching.journal import Trial


def pareto_front(trials: Sequence[Trial]) -> list[Trial]:
    """List the trials, of those scored on all rows, that no other beats on every task."""
    completed = [trial for trial in trials if trial.status == "completed"]
    scores = [
        [fmean(row_scores) for _, row_scores in sorted(trial.row_scores.items())]
        for trial in completed
    ]

    def is_dominated(candidate: list[float]) -> bool:
        return any(
            other != candidate and all(a >= b for a, b in zip(other, candidate, strict=True))
            for other in scores
        )

    return [
        trial for trial, by_task in zip(completed, scores, strict=True) if not is_dominated(by_task)
    ]
