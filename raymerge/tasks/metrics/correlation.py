"""Pearson's or Spearman's correlation, of rows whose statistic is (expected, predicted)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raymerge.tasks.metrics.metric import WholeSetMetric, around


@dataclass(frozen=True)
class Correlation(WholeSetMetric):
    by_rank: bool

    def row_scores(self, statistics: Sequence[Any]) -> list[float]:
        x, y = map(self._standardised, zip(*statistics, strict=True))
        score = float((x * y).mean())
        influences = x * y - score * (x**2 + y**2) / 2
        if self.by_rank:
            influences += _through_ranks(x, y - score * x) + _through_ranks(y, x - score * y)
        return around(score, influences)

    def correctness(self, statistics: Sequence[Any]) -> list[float]:
        x, y = map(self._standardised, zip(*statistics, strict=True))
        return [max(1 - abs(gap) / 2, 0) for gap in (x - y).tolist()]

    def _standardised(self, given: Sequence[float]) -> np.ndarray:
        values = np.array(given, dtype=float)
        if not np.isfinite(values).all() or not np.ptp(values):
            return np.zeros(len(values))
        if self.by_rank:
            values = weight_below(values, np.ones(len(values)))
        standardised: np.ndarray = (values - values.mean()) / values.std()
        return standardised


def weight_below(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Sum for each value the weights of the smaller ones, and half of those of its equals."""
    _, places = np.unique(values, return_inverse=True)
    level = np.bincount(places, weights)
    below: np.ndarray = (level.cumsum() - level / 2)[places]
    return below


def _through_ranks(values: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """Return a row's influence by way of the larger values, whose ranks it raises."""
    spread = weight_below(values, np.ones(len(values))).std()
    influences: np.ndarray = weight_below(-values, slopes) / (spread or 1)
    return influences
