"""SLERP for any number of models: their mean direction, at their mean length."""

from collections.abc import Sequence

import torch

from raymerge.methods.linalg.combining import Weights, divisor
from raymerge.methods.rules.average import average
from raymerge.methods.rules.rule import MergeRule


def multi_slerp(
    deltas: Sequence[torch.Tensor], base: torch.Tensor, weights: Weights = None, of: str = "changes"
) -> torch.Tensor:
    weights = weights or [1.0] * len(deltas)
    origin = base.double() if of == "weights" else torch.zeros_like(base, dtype=torch.float64)
    direction, length = torch.zeros_like(origin), 0.0
    for delta, weight in zip(deltas, weights, strict=True):
        share, size = weight / divisor(weights), float((point := origin + delta).norm())
        direction.add_(point, alpha=share / (size or 1))
        length += share * size
    if (size := float(direction.norm())) < 1e-8:
        return average(deltas, weights)
    return direction.mul_(length / size).sub_(origin).to(base.dtype)


RULE = MergeRule(multi_slerp, tensors="all", copies=(10, 0), weighs_base=True)
