"""Grades for single rows: the mark that users count, and a smoother companion to it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from raymerge.tasks.task import Answer

#: For each task, one value for each row that was scored.
Marks = dict[str, list[float]]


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
    """`exp(−KL)` from the expert's class log-probabilities. Bounded, so no one row dominates."""
    divergence = sum(math.exp(p) * (p - q) for p, q in zip(expert, given, strict=True))
    return _bounded_exp(-divergence)


def answer_closeness(token_log_probabilities: Sequence[float]) -> float:
    """The geometric mean of the probabilities of the expected answer's tokens."""
    return _bounded_exp(fmean(token_log_probabilities or [0.0]))


def _bounded_exp(exponent: float) -> float:
    return 0.0 if math.isnan(exponent) else round(math.exp(min(exponent, 0)), 4)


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
