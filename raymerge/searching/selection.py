"""The two choices around the search: the anchor's scale before it, and the winner after."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from raymerge.assembly.candidate import Candidate
from raymerge.searching.journal import Trial
from raymerge.searching.space import Space
from raymerge.tasks.metrics import Marks, Objective, join_marks

#: Marks each candidate on the rows that the given rung adds. It has no way to reach test rows.
ScoreRungs = Callable[[Sequence[tuple[Candidate, int]]], list[Marks]]


@dataclass(frozen=True)
class Choice:
    candidate: Candidate
    #: On all validation rows.
    marks: Marks
    trial: Trial | None = None


def choose_anchor_scale(
    scales: Sequence[float], usual: float, rung_count: int, score: ScoreRungs, objective: Objective
) -> Choice:
    """Successive halving. The usual scale runs to the end, so that the choice is never worse."""
    # Nearest to the usual scale first, which is how ties are broken.
    order = sorted({usual, *scales}, key=lambda scale: (abs(scale - usual), scale))
    marks: dict[float, Marks] = {scale: {} for scale in order}
    for rung in range(rung_count):
        results = score([(Candidate(scale), rung) for scale in marks])
        for scale, added in zip(marks, results, strict=True):
            marks[scale] = join_marks([marks[scale], added])
        ranked = sorted(marks, key=lambda scale: -objective.mean(marks[scale]))
        if rung < rung_count - 1:
            kept = {usual, *ranked[: max(2, len(ranked) // 2)]}
            marks = {scale: marks[scale] for scale in marks if scale in kept}
    return Choice(Candidate(ranked[0]), marks[ranked[0]])


def choose_winner(
    anchor: Choice,
    trials: Sequence[Trial],
    space: Space,
    finalists: int,
    rung_count: int,
    score: ScoreRungs,
    objective: Objective,
) -> Choice:
    """The best on all validation rows. A trial has to beat the anchor, not equal it."""
    scored = [trial for trial in trials if trial.rungs and trial.status != "failed"]
    scored.sort(key=lambda trial: (-len(trial.rungs), -objective.mean(trial.marks), trial.number))
    candidates = {
        trial.number: Candidate(anchor.candidate.anchor_scale, space.solve(trial.point))
        for trial in scored[:finalists]
    }
    missing = [
        (candidates[trial.number], rung)
        for trial in scored[:finalists]
        for rung in range(len(trial.rungs), rung_count)
    ]
    added = iter(score(missing))
    choices = [anchor]
    for trial in scored[:finalists]:
        rest = [next(added) for _ in range(len(trial.rungs), rung_count)]
        choices.append(Choice(candidates[trial.number], join_marks([*trial.rungs, *rest]), trial))
    return max(choices, key=lambda choice: objective.mean(choice.marks))
