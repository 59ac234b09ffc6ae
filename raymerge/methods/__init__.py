"""Merge methods: the experts' task vectors for one tensor in, the merged task vector out.

Each task vector is read from disk when it is asked for. A method that keeps none of them, nor a
view of one, takes the same memory for any number of experts.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from raymerge.methods.arithmetic import average, task_arithmetic
from raymerge.methods.iso_c import iso_c
from raymerge.methods.regmean import regmean
from raymerge.methods.ties import ties
from raymerge.methods.tsv import tsv
from raymerge.methods.wudi import wudi

SCALES_NEAR_ONE = (0.6, 0.8, 1.0, 1.2, 1.4, 1.6, 1.8, 2.0)
_SUM_SCALES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1.0)


@dataclass(frozen=True)
class MergeMethod:
    """`merge` serves linear weights, and `others` the remaining tensors.

    `usual_scale` is what `raymerge merge` takes; a search chooses among `scales`.
    """

    merge: Callable[..., torch.Tensor]
    usual_scale: float
    scales: tuple[float, ...]
    others: Callable[[Sequence[torch.Tensor]], torch.Tensor] = average
    needs_grams: bool = False


METHODS = {
    "average": MergeMethod(average, 1.0, (0.8, 1.0, 1.25, 1.5, 2.0, 2.5, 3.0, 4.0)),
    "task-arithmetic": MergeMethod(task_arithmetic, 0.3, _SUM_SCALES, others=task_arithmetic),
    "ties": MergeMethod(ties, 0.3, _SUM_SCALES),
    "tsv": MergeMethod(tsv, 1.0, SCALES_NEAR_ONE),
    "wudi": MergeMethod(wudi, 1.0, (0.3, 0.4, 0.5, 0.6, 0.8, 1.0, 1.2, 1.4)),
    "iso-c": MergeMethod(iso_c, 1.3, (0.6, 0.8, 1.0, 1.3, 1.6, 1.9, 2.2, 2.6)),
    "regmean": MergeMethod(regmean, 1.0, SCALES_NEAR_ONE, needs_grams=True),
}
