"""The two choices around the search: the anchor before it, and the winner after."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from raymerge.evaluation.objective import Objective
from raymerge.evaluation.row_metrics import RowMetrics, join_row_metrics
from raymerge.methods.assembly.candidate import Candidate
from raymerge.methods.space import Space
from raymerge.searching.journal import Trial
from raymerge.tasks.metrics.metric import RowScores

#: Scores each candidate on the rows that the given rung adds. It has no way to reach test rows.
ScoreRungs = Callable[[Sequence[tuple[Candidate, int]]], list[RowMetrics]]


@dataclass(frozen=True)
class Choice:
    candidate: Candidate
    #: On all validation rows.
    row_metrics: RowMetrics
    trial: Trial | None = None

    @property
    def row_scores(self) -> RowScores:
        return self.row_metrics.row_scores


def choose_anchor(
    candidates: Sequence[Candidate],
    rung_count: int,
    score: ScoreRungs,
    objective: Objective,
    is_only_a_start: bool = False,
) -> Choice:
    """Choose a candidate by successive halving. Ties go to the earlier one.

    The first runs to the end, so that the choice is never worse. A start for the two-sided rounds
    matters too little for that, and is chosen on the first rungs.
    """
    row_metrics = {candidate: RowMetrics({}) for candidate in candidates}
    for rung in range(rung_count):
        results = score([(candidate, rung) for candidate in row_metrics])
        for candidate, added in zip(row_metrics, results, strict=True):
            row_metrics[candidate] = join_row_metrics([row_metrics[candidate], added])
        if rung < rung_count - 1:
            ranked = sorted(
                row_metrics, key=lambda candidate: -objective.standing(row_metrics[candidate])
            )
            if is_only_a_start:
                kept = set(ranked[: 1 if rung == rung_count - 2 else max(2, len(ranked) // 4)])
            else:
                kept = {candidates[0], *ranked[: max(2, len(ranked) // 2)]}
            row_metrics = {
                candidate: row_metrics[candidate] for candidate in row_metrics if candidate in kept
            }
    best = max(
        row_metrics, key=lambda candidate: objective.value(row_metrics[candidate].row_scores)
    )
    return Choice(best, row_metrics[best])


def score_finalists(
    anchor: Candidate,
    trials: Sequence[Trial],
    space: Space,
    count: int,
    rung_count: int,
    score: ScoreRungs,
    objective: Objective,
) -> list[Choice]:
    """Score the `count` trials that got furthest, and all that completed, on all rows."""
    scored = [trial for trial in trials if trial.rungs and trial.status != "failed"]
    scored.sort(key=lambda t: (-len(t.rungs), -objective.standing(t.row_metrics), t.number))
    finalists = [
        (trial, replace(anchor, change=space.change(trial.point)))
        for place, trial in enumerate(scored)
        if place < count or len(trial.rungs) == rung_count
    ]
    missing = [
        (candidate, rung) for t, candidate in finalists for rung in range(len(t.rungs), rung_count)
    ]
    added = iter(score(missing))
    return [
        Choice(
            candidate,
            join_row_metrics(
                [*trial.rungs, *(next(added) for _ in range(len(trial.rungs), rung_count))]
            ),
            trial,
        )
        for trial, candidate in finalists
    ]


def merit(row_scores: RowScores, objective: Objective) -> tuple[bool, float]:
    """Return a sort key under which a model that keeps every floor beats any that doesn't."""
    return not objective.broken_floors(row_scores), objective.value(row_scores)


def choose_winner(anchor: Choice, finalists: Sequence[Choice], objective: Objective) -> Choice:
    """Choose the best finalist, telling those near it apart by proxy score, since luck counts.

    Near is within two standard errors of the paired difference. A trial has to beat the anchor, not
    equal it.
    """
    bar = merit(anchor.row_scores, objective)
    contenders = [choice for choice in finalists if merit(choice.row_scores, objective) > bar]
    if not contenders:
        return anchor
    best = max(contenders, key=lambda choice: merit(choice.row_scores, objective))
    if not all(choice.row_metrics.proxy_score for choice in contenders):
        return best
    keeps_floors, top = merit(best.row_scores, objective)
    level = [
        choice
        for choice in contenders
        if merit(choice.row_scores, objective)
        >= (keeps_floors, top - 2 * objective.paired_error(best.row_scores, choice.row_scores))
    ]
    return max(level, key=lambda choice: objective.proxy_score(choice.row_metrics))
