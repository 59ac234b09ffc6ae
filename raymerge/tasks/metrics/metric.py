"""The interface of a metric. As it stands, it is the mean of a number for each row."""

import math
from collections.abc import Sequence
from statistics import pvariance
from typing import Any

import numpy as np

#: For each task, one value for each row that was scored.
RowScores = dict[str, list[float]]

# Rows that are all right would otherwise claim to have no error. This is Agresti's padding.
_PADDING = (0, 0, 1, 1)
# Fewer graded scores than this say too little about their own spread.
_ROWS_FOR_A_SPREAD = 10


class Metric:
    @property
    def is_additive(self) -> bool:
        """Whether a row's score is the same whichever rows are scored with it."""
        return True

    @property
    def needs_probabilities(self) -> bool:
        return False

    def row_scores(self, statistics: Sequence[Any]) -> list[float]:
        """Return a number for each row, whose mean is the metric over these rows.

        Rungs and errors take each number's distance from the mean as that row's influence on it.
        """
        return list(statistics)

    def correctness(self, statistics: Sequence[Any]) -> list[float]:
        """Say from 0 to 1 how right each prediction is by itself, for the report."""
        return self.row_scores(statistics)

    def extras(self, row_scores: Sequence[float]) -> dict[str, float]:
        """Return any other figures for result.json, by name."""
        return {}


class WholeSetMetric(Metric):
    """One that has to be computed again on all rows before any choice."""

    @property
    def is_additive(self) -> bool:
        return False


def around(score: float, influences: np.ndarray) -> list[float]:
    """Return row scores that have this mean, and the spread of these influences."""
    scores: list[float] = (score + influences - influences.mean()).tolist()
    return scores


def padded_error(values: Sequence[float], padding: Sequence[float] = _PADDING) -> float:
    """Return the mean's standard error, with `padding` added to few or all-or-nothing values."""
    is_padded = set(values) <= {-1, 0, 1} or len(values) < _ROWS_FOR_A_SPREAD
    padded = [*values, *padding] if is_padded else values
    return math.sqrt(pvariance(padded) / len(padded))
