"""Task arithmetic: the sum of the task vectors (Ilharco et al., arXiv 2212.04089)."""

from collections.abc import Sequence

import torch

from raymerge.methods.linalg.combining import Weights, combined
from raymerge.methods.rules.rule import SUM_SCALES, MergeRule


def task_arithmetic(
    deltas: Sequence[torch.Tensor], weights: Weights = None, combine: str = "sum"
) -> torch.Tensor:
    return combined(deltas, weights, combine)


RULE = MergeRule(task_arithmetic, 0.3, SUM_SCALES, tensors="all", copies=(4, 0), is_quick=True)
