"""Marks for single rows, and the mean over tasks."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from raymerge.job import TaskSpec
from raymerge.tasks.task import Answer

#: For each task, one mark for each row that was scored.
Marks = dict[str, list[float]]


def exact_match(given: Answer, expected: Answer, stop: Sequence[str]) -> float:
    if isinstance(given, str):
        ends = [given.index(text) for text in stop if text in given]
        given = given[: min(ends, default=len(given))].strip()
    return int(given == expected)


def join_marks(parts: Iterable[Marks]) -> Marks:
    joined: Marks = {}
    for part in parts:
        for task, marks in part.items():
            joined.setdefault(task, []).extend(marks)
    return joined


class Objective:
    """The mean over tasks: weighted within each group, then across groups.

    A named group counts once. A task with no group stands alone, with its own weight.
    """

    def __init__(self, tasks: Iterable[TaskSpec]) -> None:
        self._tasks = list(tasks)

    def shares(self, names: Iterable[str]) -> dict[str, float]:
        """What each of these tasks contributes to their mean. The shares add up to 1."""
        present = set(names)
        tasks = [task for task in self._tasks if task.name in present]
        group_weights: dict[str | None, float] = defaultdict(float)
        for task in tasks:
            group_weights[task.group] += task.weight
        raw = {
            task.name: task.weight / (group_weights[task.group] if task.group else 1)
            for task in tasks
        }
        total = sum(raw.values())
        return {name: weight / total for name, weight in raw.items()}

    def mean(self, marks: Marks) -> float:
        return sum(share * fmean(marks[name]) for name, share in self.shares(marks).items())

    def summary(self, marks: Marks) -> dict[str, Any]:
        """One split's entry in result.json."""
        if not marks:
            return {}
        names = self.shares(marks)
        return {
            "mean": self.mean(marks),
            "tasks": {name: fmean(marks[name]) for name in names},
            "rows": {name: len(marks[name]) for name in names},
        }
