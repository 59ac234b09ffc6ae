"""The two choices around the search: the anchor before it, and the winner after."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from raymerge.assembly.candidate import Candidate
from raymerge.searching.journal import Trial
from raymerge.searching.space import Space
from raymerge.tasks.metrics import Grades, Marks, join_grades
from raymerge.tasks.objective import Objective

#: Grades each candidate on the rows that the given rung adds. It has no way to reach test rows.
ScoreRungs = Callable[[Sequence[tuple[Candidate, int]]], list[Grades]]


@dataclass(frozen=True)
class Choice:
    candidate: Candidate
    #: On all validation rows.
    grades: Grades
    trial: Trial | None = None

    @property
    def marks(self) -> Marks:
        return self.grades.marks


def choose_anchor(
    candidates: Sequence[Candidate],
    rung_count: int,
    score: ScoreRungs,
    objective: Objective,
    is_only_a_start: bool = False,
) -> Choice:
    """Successive halving. Ties go to the earlier candidate.

    The first runs to the end, so that the choice is never worse. A start for the two-sided
    rounds matters too little for that, and is chosen on the first rungs.
    """
    grades = {candidate: Grades({}) for candidate in candidates}
    for rung in range(rung_count):
        results = score([(candidate, rung) for candidate in grades])
        for candidate, added in zip(grades, results, strict=True):
            grades[candidate] = join_grades([grades[candidate], added])
        if rung < rung_count - 1:
            ranked = sorted(grades, key=lambda candidate: -objective.standing(grades[candidate]))
            if is_only_a_start:
                kept = set(ranked[: 1 if rung == rung_count - 2 else max(2, len(ranked) // 4)])
            else:
                kept = {candidates[0], *ranked[: max(2, len(ranked) // 2)]}
            grades = {candidate: grades[candidate] for candidate in grades if candidate in kept}
    best = max(grades, key=lambda candidate: objective.value(grades[candidate].marks))
    return Choice(best, grades[best])


def score_finalists(
    anchor: Candidate,
    trials: Sequence[Trial],
    space: Space,
    count: int,
    rung_count: int,
    score: ScoreRungs,
    objective: Objective,
) -> list[Choice]:
    """The `count` trials that got furthest, and all that completed, on all validation rows."""
    scored = [trial for trial in trials if trial.rungs and trial.status != "failed"]
    scored.sort(key=lambda t: (-len(t.rungs), -objective.standing(t.grades), t.number))
    finalists = [
        (trial, replace(anchor, change=space.change(trial.point)))
        for place, trial in enumerate(scored)
        if place < count or len(trial.rungs) == rung_count
    ]
    missing = [(own, rung) for t, own in finalists for rung in range(len(t.rungs), rung_count)]
    added = iter(score(missing))
    return [
        Choice(
            candidate,
            join_grades(
                [*trial.rungs, *(next(added) for _ in range(len(trial.rungs), rung_count))]
            ),
            trial,
        )
        for trial, candidate in finalists
    ]


def merit(marks: Marks, objective: Objective) -> tuple[bool, float]:
    """A model that keeps every floor beats any that doesn't."""
    return not objective.broken_floors(marks), objective.value(marks)


def choose_winner(anchor: Choice, finalists: Sequence[Choice], objective: Objective) -> Choice:
    """The best of many scores is partly luck, so those near it are told apart by closeness.

    Near is within two standard errors of the paired difference. A trial has to beat the anchor,
    not equal it.
    """
    bar = merit(anchor.marks, objective)
    contenders = [choice for choice in finalists if merit(choice.marks, objective) > bar]
    if not contenders:
        return anchor
    best = max(contenders, key=lambda choice: merit(choice.marks, objective))
    if not all(choice.grades.closeness for choice in contenders):
        return best
    keeps_floors, top = merit(best.marks, objective)
    level = [
        choice
        for choice in contenders
        if merit(choice.marks, objective)
        >= (keeps_floors, top - 2 * objective.paired_error(best.marks, choice.marks))
    ]
    return max(level, key=lambda choice: objective.closeness(choice.grades))
