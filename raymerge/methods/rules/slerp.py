"""SLERP: a point on the arc between two models (Shoemake 1985), a tensor at a time."""

import math
from collections.abc import Sequence

import torch

from raymerge.methods.linalg.combining import Weights, combined
from raymerge.methods.rules.rule import MergeRule


def slerp(
    deltas: Sequence[torch.Tensor],
    base: torch.Tensor,
    weights: Weights = None,
    of: str = "weights",
    threshold: float = 0.9995,
) -> torch.Tensor:
    """Interpolate two experts, or one and the base. Above a cosine of `threshold` it is linear."""
    ends, weights = list(deltas), list(weights or [1.0] * len(deltas))
    if len(ends) == 1:
        ends, weights = [*ends, torch.zeros_like(base)], [*weights, 1.0]
    along = weights[1] / sum(weights) if abs(sum(weights)) > 1e-6 else 0.5
    origin = base if of == "weights" else torch.zeros_like(base)
    first, second = ((origin + end).flatten().double() for end in ends)
    cosine = float(first @ second / ((first.norm() * second.norm()) or 1))
    shares = [1 - along, along]
    if abs(cosine) < min(threshold, 1 - 1e-12):
        angle = math.acos(cosine)
        shares = [math.sin(share * angle) / math.sin(angle) for share in shares]
    return combined(ends, shares).add_(origin, alpha=sum(shares) - 1)


RULE = MergeRule(slerp, tensors="all", copies=(10, 0), weighs_base=True, max_models=2)
