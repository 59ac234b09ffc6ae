"""Row scores for a metric of which nothing is known but how to compute it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from raymerge.tasks.metrics.metric import around

_GROUPS = 32


def grouped_jackknife(metric: Callable[[list[Any]], float], items: Sequence[Any]) -> list[float]:
    """Leave out each of a few groups of rows, whose members then share its influence."""
    score, count = float(np.nan_to_num(metric(list(items)))), min(_GROUPS, len(items))
    if count < 2:
        return [score] * len(items)
    groups = np.arange(len(items)) % count
    without = np.nan_to_num(
        [metric([x for x, of in zip(items, groups, strict=True) if of != g]) for g in range(count)]
    )
    # A group's is the mean of its rows', and so spreads less than theirs by this root.
    return around(score, (1 - count) * np.sqrt(len(items) / count) * without[groups])
