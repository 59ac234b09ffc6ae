"""Grades for single rows: the mark that users count, and a smoother companion to it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from raymerge.tasks.task import Answer

#: For each task, one value for each row that was scored.
Marks = dict[str, list[float]]
#: Journals record it, since closeness by one definition can't be ranked against another's.
CLOSENESS_VERSION = 2


@dataclass(frozen=True)
class Grades:
    marks: Marks
    #: From 0 to 1. It moves before an answer flips, so a few rows rank models better by it.
    #: Where it is missing for the later rungs, it covers the first rows of `marks`.
    closeness: Marks = field(default_factory=dict)


def cut_at_stop(given: Answer, stop: Sequence[str]) -> Answer:
    if not isinstance(given, str):
        return given
    ends = [given.index(text) for text in stop if text in given]
    return given[: min(ends, default=len(given))].strip()


def exact_match(given: Answer, expected: Answer | None, stop: Sequence[str]) -> float:
    return int(cut_at_stop(given, stop) == expected)


def class_closeness(given: Sequence[float], expert: Sequence[float]) -> float:
    """One less half the squared distance from the expert's class probabilities, given as logs.

    `exp(−KL)` would forgive confident mistakes, and so reward a larger scale past its best.
    """
    distance = math.dist(list(map(math.exp, given)), list(map(math.exp, expert)))
    return _as_closeness(1 - distance**2 / 2)


def answer_closeness(token_log_probabilities: Sequence[float]) -> float:
    """The geometric mean of the probabilities of the expected answer's tokens."""
    return _as_closeness(math.exp(min(fmean(token_log_probabilities or [0.0]), 0)))


def _as_closeness(value: float) -> float:
    return 0.0 if math.isnan(value) else round(max(value, 0.0), 4)


def join_marks(parts: Iterable[Marks]) -> Marks:
    joined: Marks = {}
    for part in parts:
        for task, marks in part.items():
            joined.setdefault(task, []).extend(marks)
    return joined


def join_grades(parts: Sequence[Grades]) -> Grades:
    return Grades(
        join_marks(part.marks for part in parts), join_marks(part.closeness for part in parts)
    )
