"""Model Stock: the mean, drawn toward the base as the experts disagree (arXiv 2403.19522)."""

from collections.abc import Sequence

import torch

from raymerge.methods.rules.average import average
from raymerge.methods.rules.rule import MEAN_SCALES, MergeRule


def model_stock(deltas: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return `N·c / (1 + (N − 1)·c)` times the mean, where `c` is the experts' mean cosine."""
    count, mean = len(deltas), average(deltas)
    if count == 1:
        return mean
    units, own = torch.zeros_like(mean), 0
    for delta in deltas:
        if size := float(delta.norm()):
            units.add_(delta, alpha=1 / size)
            own += 1
    # The square of the sum has each pair's cosine twice, and 1 for each expert with itself.
    cosine = (float(units.double().square().sum()) - own) / (count * (count - 1))
    spread = 1 + (count - 1) * cosine
    return mean * (count * cosine / spread if abs(spread) > 1e-6 else 0)


RULE = MergeRule(model_stock, 1.0, MEAN_SCALES, tensors="all", copies=(5, 0))
