"""Pearson's or Spearman's correlation, of rows whose statistic is (expected, predicted)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, ClassVar

import numpy as np

from raymerge.tasks.metrics.metric import Metric


@dataclass(frozen=True)
class Correlation(Metric):
    is_additive: ClassVar[bool] = False
    by_rank: bool

    def row_scores(self, statistics: Sequence[Any]) -> list[float]:
        expected, predicted = map(self._standardised, zip(*statistics, strict=True))
        products: list[float] = (expected * predicted).tolist()
        return products

    def standard_error(self, row_scores: Sequence[float]) -> float:
        # The products' own spread would overstate it, since they were standardised together.
        return abs(1 - fmean(row_scores) ** 2) / math.sqrt(len(row_scores))

    def _standardised(self, given: Sequence[float]) -> np.ndarray:
        values = np.array(given, dtype=float)
        if not np.isfinite(values).all() or not np.ptp(values):
            return np.zeros(len(values))
        if self.by_rank:
            # It takes a second to import, which most jobs needn't pay.
            from scipy.stats import rankdata

            values = rankdata(values)
        standardised: np.ndarray = (values - values.mean()) / values.std()
        return standardised
