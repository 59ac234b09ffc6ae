"""Nested subsets of the validation rows, the same for every trial."""

import math
import random
from collections.abc import Mapping

from raymerge.job import Search

# A rung this close to the whole set would cost a round of scoring and save almost nothing.
_LEAST_LAST_STEP = 1.5


def rung_rows(counts: Mapping[str, int], search: Search) -> list[dict[str, list[int]]]:
    """For each rung, the rows that it adds to those before it, by task.

    The largest task sets the sizes. The others give the same share of their rows, so that
    each rung is a sample of every task.
    """
    if not counts:
        return []
    largest = max(counts.values())
    sizes, size = [], search.first_rung
    while size * _LEAST_LAST_STEP <= largest:
        sizes.append(size)
        size *= search.reduction
    sizes.append(largest)
    rungs: list[dict[str, list[int]]] = [{} for _ in sizes]
    for task, count in counts.items():
        order = random.Random(f"{search.seed}/{task}").sample(range(count), count)
        ends = [math.ceil(count * size / largest) for size in sizes]
        for rung, start, end in zip(rungs, [0, *ends], ends, strict=False):
            if end > start:
                rung[task] = sorted(order[start:end])
    return rungs
