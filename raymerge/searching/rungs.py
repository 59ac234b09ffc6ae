"""Nested subsets of the validation rows, the same for every trial."""

import math
import random
from collections.abc import Mapping, Sequence

from raymerge.config.job import Search
from raymerge.config.tasks import Split
from raymerge.evaluation.grading import RowSet
from raymerge.tasks.plan import Plan

# A rung this close to the whole set would cost a round of scoring and save almost nothing.
_MIN_LAST_STEP = 1.5


def rung_rows(counts: Mapping[str, int], search: Search) -> list[dict[str, list[int]]]:
    """List the rows that each rung adds to those before it, by task.

    The largest task sets the sizes. The others give the same share of their rows, so that each rung
    is a sample of every task.
    """
    if not counts:
        return []
    largest = max(counts.values())
    sizes, size = [], search.first_rung
    while size * _MIN_LAST_STEP <= largest:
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


def row_sets(plan: Plan, split: Split) -> Sequence[RowSet]:
    """Return the pieces in which a split is always scored.

    A row's result can depend, by rounding, on its batch. With fixed pieces, `raymerge eval` forms
    the batches that the search did, and gets the same marks.
    """
    counts = {task.name: len(task.examples[split]) for task in plan.tasks_with(split)}
    if split == "test":
        return [{name: range(count)} for name, count in counts.items()]
    if plan.job.preset == "paper" and counts:
        return [{name: range(count) for name, count in counts.items()}]
    return rung_rows(counts, plan.job.search)
