"""The choices around the search: the anchor before it, and the winner after."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from raymerge.evaluation.objective import Objective
from raymerge.evaluation.row_metrics import RowMetrics, join_row_metrics
from raymerge.methods.assembly.candidate import Candidate, Model
from raymerge.methods.space import Space
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.searching.journal import Trial
from raymerge.tasks.metrics.metric import RowScores

#: Scores each candidate on the rows that the given rung adds. It has no way to reach test rows.
ScoreRungs = Callable[[Sequence[tuple[Candidate, int]]], list[RowMetrics]]
# How far a difference in proxy score is taken to lie from the true difference in score.
_PROXY_ERROR = 0.003


@dataclass(frozen=True)
class Choice:
    candidate: Candidate
    #: On all validation rows.
    row_metrics: RowMetrics
    trial: Trial | None = None
    #: What the polish made of the candidate, if that has won in its place.
    polished: Checkpoint | None = None

    @property
    def model(self) -> Model:
        return self.polished or self.candidate

    @property
    def is_polished(self) -> bool:
        return bool(self.polished or self.candidate.is_polished)

    @property
    def row_scores(self) -> RowScores:
        return self.row_metrics.row_scores


def choose_anchor(
    candidates: Sequence[Candidate], rung_count: int, score: ScoreRungs, objective: Objective
) -> Choice:
    """Choose a candidate by successive halving. Ties go to the earlier one.

    The first runs to the end, so that the choice is never worse.
    """
    row_metrics = {candidate: RowMetrics({}) for candidate in candidates}
    # Two are never halved, so their rungs needn't wait for each other while workers idle.
    turns = [[rung] for rung in range(rung_count)] if candidates[2:] else [list(range(rung_count))]
    for turn in turns:
        asked = [(candidate, rung) for candidate in row_metrics for rung in turn]
        for (candidate, _), added in zip(asked, score(asked), strict=True):
            row_metrics[candidate] = join_row_metrics([row_metrics[candidate], added])
        if turn is not turns[-1]:
            ranked = sorted(
                row_metrics, key=lambda candidate: -objective.standing(row_metrics[candidate])
            )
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


def choose_winner(choices: Sequence[Choice], objective: Objective) -> Choice:
    """Choose the best, or one within two standard errors of it that the proxy score favours.

    The noisier a difference in score is, the more the proxy score counts. With none, a tie goes to
    the earlier choice.
    """
    best = max(choices, key=lambda choice: merit(choice.row_scores, objective))
    keeps_floors, top = merit(best.row_scores, objective)

    def lead(choice: Choice) -> tuple[float, float]:
        keeps, value = merit(choice.row_scores, objective)
        error = objective.paired_error(best.row_scores, choice.row_scores)
        has_proxies = choice.row_metrics.proxy_score and best.row_metrics.proxy_score
        if not has_proxies or (keeps, value) < (keeps_floors, top - 2 * error):
            return (0 if choice is best else -math.inf), 0
        proxy = objective.proxy_score(choice.row_metrics) - objective.proxy_score(best.row_metrics)
        trust = error**2 / (error**2 + _PROXY_ERROR**2)
        return trust * proxy + (1 - trust) * (value - top), proxy

    return max(choices, key=lead)
