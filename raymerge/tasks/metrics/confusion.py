"""Metrics of the counts of each class's expected, predicted and correctly predicted items."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from raymerge.tasks.metrics.metric import WholeSetMetric, around

#: Of hits, expected and predicted items, each with the classes on its last axis.
Formula = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]
_LEFT_OUT_AT_ONCE = 256


class Confusion(NamedTuple):
    """One row's items, each by its class."""

    hits: tuple[Hashable, ...]
    expected: tuple[Hashable, ...]
    predicted: tuple[Hashable, ...]
    #: The number of classes, where those that no row has count in a macro average.
    classes: int = 0

    @classmethod
    def of(cls, expected: Collection[Any], predicted: Collection[Any], classes: int = 0) -> Self:
        hits = tuple(item for item in expected if item in predicted)
        return cls(hits, tuple(expected), tuple(predicted), classes)


@dataclass(frozen=True)
class ConfusionMetric(WholeSetMetric):
    name: str

    def row_scores(self, statistics: Sequence[Confusion]) -> list[float]:
        """Return the jackknife's pseudo-values, which rows with the same items share."""
        repeats = Counter(statistics)
        named = dict.fromkeys(item for row in repeats for part in row[:3] for item in part)
        columns = {item: column for column, item in enumerate(named)}
        width = max(len(columns), statistics[0].classes, 1)

        def counts(row: Confusion) -> np.ndarray:
            parts = (np.array([columns[item] for item in part], int) for part in row[:3])
            return np.stack([np.bincount(part, minlength=width) for part in parts])

        def score(totals: np.ndarray) -> np.ndarray:
            counts_all = self.name == "macro-f1" and statistics[0].classes
            return (_f1_of_all if counts_all else _FORMULAS[self.name])(*np.moveaxis(totals, -2, 0))

        total = sum((count * counts(row) for row, count in repeats.items()), np.zeros((3, width)))
        rows, without = list(repeats), dict[Confusion, float]()
        for start in range(0, len(rows), _LEFT_OUT_AT_ONCE):
            some = rows[start : start + _LEFT_OUT_AT_ONCE]
            without |= dict(
                zip(some, score(total - np.stack(list(map(counts, some)))), strict=True)
            )
        influences = (1 - len(statistics)) * np.array([without[row] for row in statistics])
        return around(float(score(total)), influences)

    def correctness(self, statistics: Sequence[Confusion]) -> list[float]:
        sizes = ((len(row.hits), len(row.expected) + len(row.predicted)) for row in statistics)
        return [2 * hits / items if items else 1.0 for hits, items in sizes]


def _ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return np.asarray(np.where(bottom == 0, 0, top) / np.where(bottom == 0, 1, bottom))


def _micro_f1(hits: np.ndarray, expected: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    return _ratio(2 * hits.sum(-1), (expected + predicted).sum(-1))


def _macro_f1(hits: np.ndarray, expected: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    items = expected + predicted
    return _ratio(_ratio(2 * hits, items).sum(-1), (items > 0).sum(-1))


def _f1_of_all(hits: np.ndarray, expected: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    return np.asarray(_ratio(2 * hits, expected + predicted).mean(-1))


def _balanced_accuracy(hits: np.ndarray, expected: np.ndarray, _: np.ndarray) -> np.ndarray:
    return _ratio(_ratio(hits, expected).sum(-1), (expected > 0).sum(-1))


def _matthews(hits: np.ndarray, expected: np.ndarray, predicted: np.ndarray) -> np.ndarray:
    rows = expected.sum(-1)
    spreads = (rows**2 - (expected**2).sum(-1)) * (rows**2 - (predicted**2).sum(-1))
    return _ratio(hits.sum(-1) * rows - (expected * predicted).sum(-1), np.sqrt(spreads))


_FORMULAS: dict[str, Formula] = {
    # Its rows have the items of one class alone.
    "f1": _micro_f1,
    "micro-f1": _micro_f1,
    "macro-f1": _macro_f1,
    "balanced-accuracy": _balanced_accuracy,
    "mcc": _matthews,
}
