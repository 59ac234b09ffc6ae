"""The mean of the task vectors."""

from collections.abc import Sequence

import torch

from raymerge.methods.linalg.combining import Weights, combined
from raymerge.methods.rules.rule import MEAN_SCALES, MergeRule


def average(deltas: Sequence[torch.Tensor], weights: Weights = None) -> torch.Tensor:
    return combined(deltas, weights, "mean")


RULE = MergeRule(
    average, 1.0, MEAN_SCALES, tensors="all", copies=(4, 0), is_quick=True, weighs_base=True
)
