"""What the user wants to be high: one number from the marks of all tasks."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, geometric_mean, pvariance
from typing import Any

from raymerge.job import Job
from raymerge.job_tasks import TaskSpec
from raymerge.tasks.metrics import Grades, Marks

Scores = dict[str, float]

# On the same rows, a classifier's closeness predicts its mean on new rows better than its marks do.
# It knows nothing of floors or of which task is worst, so those leave more to the marks.
_CLOSENESS_SHARE, _CLOSENESS_SHARE_OF_A_CLASSIFIERS_MEAN = 0.5, 0.9
# Steeper than any task's share of a mean, so that no gain elsewhere pays for a broken floor.
_FLOOR_SLOPE = 2.0
# A ratio to a reference that scores next to nothing would swamp the other tasks.
_LEAST_REFERENCE = 0.05
_NUDGE = 1e-6
# JSON has no infinity, which the perplexity of a broken model would be.
_LEAST_PROBABILITY = 1e-30


def task_shares(tasks: Sequence[TaskSpec]) -> Scores:
    """What each task contributes to their mean: weighted within groups, then across them.

    A named group counts once. A task with no group stands alone, with its own weight.
    """
    group_weights: dict[str | None, float] = defaultdict(float)
    for task in tasks:
        group_weights[task.group] += task.weight
    raw = {
        task.name: task.weight / (group_weights[task.group] if task.group else 1) for task in tasks
    }
    total = sum(raw.values())
    return {name: weight / total for name, weight in raw.items()}


class Objective:
    """`references` are the validation marks of each task's expert, or of the base if it has none.

    They are in the order of the rungs, as are the marks that the methods here are given.
    """

    def __init__(self, job: Job, references: Marks | None = None) -> None:
        self._tasks, self.name = job.tasks, job.objective.name
        self._references = references or {}
        self._reference_scores = {name: fmean(rows) for name, rows in self._references.items()}
        self._floors = {
            task.name: floor * self._reference_scores[task.name]
            for task in job.tasks
            if task.name in self._references and (floor := job.floor_of(task))
        }
        is_mean = self.name != "worst" and not self._floors
        classifies = all(task.kind.endswith("classification") for task in job.tasks)
        #: How much of what steers the search is closeness, and not marks.
        self.closeness_share = (
            _CLOSENESS_SHARE_OF_A_CLASSIFIERS_MEAN if is_mean and classifies else _CLOSENESS_SHARE
        )

    def shares(self, names: Iterable[str]) -> Scores:
        present = set(names)
        return task_shares([task for task in self._tasks if task.name in present])

    def mean(self, marks: Marks) -> float:
        return sum(share * fmean(marks[name]) for name, share in self.shares(marks).items())

    def value(self, marks: Marks, skipped: Mapping[str, int] | None = None) -> float:
        """The objective, less a penalty for broken floors. `skipped` rows precede the marks."""
        return self._value(self._estimates(marks, skipped or {}))

    def standing(self, grades: Grades, skipped: Mapping[str, int] | None = None) -> float:
        """What ranks models on a few rows. Compare it only between models on the same rows."""
        value = self.value(grades.marks, skipped)
        if not grades.closeness:
            return value
        return value + self.closeness_share * (self.closeness(grades) - value)

    def closeness(self, grades: Grades) -> float:
        if self.name == "worst":
            return min(map(fmean, grades.closeness.values()), default=0.0)
        return self.mean(grades.closeness)

    def broken_floors(self, marks: Marks) -> list[str]:
        scores = self._estimates(marks, {})
        return [name for name, floor in self._floors.items() if scores[name] < floor - 1e-9]

    def slopes(self, marks: Marks) -> Scores:
        """How far the value moves with each task's score."""
        scores = self._estimates(marks, {})
        value = self._value(scores)
        return {
            name: (value - self._value(scores | {name: score - _NUDGE})) / _NUDGE
            for name, score in scores.items()
        }

    def paired_error(self, first: Marks, second: Marks) -> float:
        """The standard error of the difference in value. Rows that both get right add nothing."""
        slopes = self.slopes(first), self.slopes(second)
        variance = 0.0
        for name, marks in first.items():
            differences = [a - b for a, b in zip(marks, second[name], strict=True)]
            slope = max(each[name] for each in slopes)
            variance += slope**2 * pvariance(differences) / len(differences)
        return math.sqrt(variance)

    def summary(self, marks: Marks) -> dict[str, Any]:
        """One split's entry in result.json."""
        if not marks:
            return {}
        names = self.shares(marks)
        perplexities = {
            task.name: 1
            / geometric_mean(max(mark, _LEAST_PROBABILITY) for mark in marks[task.name])
            for task in self._tasks
            if task.name in marks and task.scorer.name == "perplexity"
        }
        return {
            **({"perplexity": perplexities} if perplexities else {}),
            "mean": self.mean(marks),
            "tasks": {name: fmean(marks[name]) for name in names},
            "rows": {name: len(marks[name]) for name in names},
        }

    def _estimates(self, marks: Marks, skipped: Mapping[str, int]) -> Scores:
        """Each task's score on all rows, by its difference from the reference on these."""
        scores = {name: fmean(rows) for name, rows in marks.items()}
        for name in scores.keys() & self._references.keys():
            start = skipped.get(name, 0)
            same_rows = self._references[name][start : start + len(marks[name])]
            scores[name] += self._reference_scores[name] - fmean(same_rows)
        return scores

    def _value(self, scores: Scores) -> float:
        shortfall = sum(max(0, self._floors.get(name, -1) - scores[name]) for name in scores)
        if self.name in ("normalised", "worst"):
            scores = {
                name: score / max(self._reference_scores[name], _LEAST_REFERENCE)
                for name, score in scores.items()
            }
        if self.name == "worst":
            value = min(scores.values())
        else:
            value = sum(share * scores[name] for name, share in self.shares(scores).items())
        return value - _FLOOR_SLOPE * shortfall
