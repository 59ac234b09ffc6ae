"""Grades for single rows: the mark that users count, and a smoother companion to it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import torch

from raymerge.tasks.example import Answer, Example, Reply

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


def before_stop(given: Answer, stop: Sequence[str]) -> Answer:
    if not isinstance(given, str):
        return given
    ends = [given.index(text) for text in stop if text in given]
    return given[: min(ends, default=len(given))]


def exact_match(given: Answer, expected: Answer | None, stop: Sequence[str]) -> float:
    given = before_stop(given, stop)
    return int((given.strip() if isinstance(given, str) else given) == expected)


def token_probability(log_likelihood: float, count: int) -> float:
    """The geometric mean, which is the inverse of the perplexity."""
    return 0.0 if math.isnan(log_likelihood) else math.exp(min(log_likelihood / max(count, 1), 0))


def class_closeness(given: Sequence[float], expert: Sequence[float]) -> float:
    """One less half the squared distance from the expert's class probabilities, given as logs.

    `exp(−KL)` would forgive confident mistakes, and so reward a larger scale past its best.
    """
    distance = math.dist(list(map(math.exp, given)), list(map(math.exp, expert)))
    return _as_closeness(1 - distance**2 / 2)


def value_closeness(given: float, expert: float, spread: float) -> float:
    """For a regressor. `spread` is the standard deviation of the expert's answers."""
    return _as_closeness(math.exp(-(min(abs(given - expert) / (spread or 1), 30) ** 2) / 2))


def answer_closeness(token_log_probabilities: Sequence[float]) -> float:
    """The geometric mean of the probabilities of the expected answer's tokens."""
    return _as_closeness(math.exp(min(fmean(token_log_probabilities or [0.0]), 0)))


def reading_closeness(example: Example, given: Reply, expert: Reply) -> float:
    """Several readings are choices, and count as classes. One is a text to be found likely."""
    if len(example.readings) == 1:
        return _as_closeness(token_probability(given.readings[0][0], example.readings[0].scored))
    own, theirs = ([total for total, _ in reply.readings] for reply in (given, expert))
    return class_closeness(*torch.tensor([own, theirs]).log_softmax(dim=1).tolist())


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
