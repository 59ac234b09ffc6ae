"""The interface of a metric. As it stands, it is the mean of a number for each row."""

import math
from collections.abc import Sequence
from statistics import pvariance
from typing import Any, ClassVar

#: For each task, one value for each row that was scored.
RowScores = dict[str, list[float]]

# Rows that are all right would otherwise claim to have no error. This is Agresti's padding.
_PADDING = (0, 0, 1, 1)
# Fewer graded scores than this say too little about their own spread.
_ROWS_FOR_A_SPREAD = 10


class Metric:
    #: Whether a row's score is the same whichever rows are scored with it.
    is_additive: ClassVar[bool] = True

    def row_scores(self, statistics: Sequence[Any]) -> list[float]:
        """Return a number for each row, whose mean is the metric over these rows.

        Rungs and paired errors take each number as that row's influence on the metric.
        """
        return list(statistics)

    def standard_error(self, row_scores: Sequence[float]) -> float:
        return padded_error(row_scores, _PADDING)

    def extras(self, row_scores: Sequence[float]) -> dict[str, float]:
        """Return any other figures for result.json, by name."""
        return {}


def padded_error(values: Sequence[float], padding: Sequence[float]) -> float:
    """Return the mean's standard error, with `padding` added to few or all-or-nothing values."""
    is_padded = set(values) <= {-1, 0, 1} or len(values) < _ROWS_FOR_A_SPREAD
    padded = [*values, *padding] if is_padded else values
    return math.sqrt(pvariance(padded) / len(padded))
