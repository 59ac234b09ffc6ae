"""SCE: select entries by variance, weigh experts by size, erase dissent (arXiv 2408.07990)."""

from collections.abc import Sequence

import torch

from raymerge.methods.rules.average import average
from raymerge.methods.rules.rule import MergeRule
from raymerge.methods.rules.ties import is_among_largest


def sce(
    deltas: Sequence[torch.Tensor], density: float = 0.1, threshold: float = 0.0
) -> torch.Tensor:
    """Merge by SCE. Experts count alike where their mean squares add up to `threshold` or less."""
    mean = average(deltas)
    variance = torch.zeros_like(mean)
    for delta in deltas:
        variance += (delta - mean).square_()
    selected = torch.ones_like(mean, dtype=torch.bool)
    if density < 1 and (varied := int(variance.count_nonzero())):
        selected = is_among_largest(variance, int(density * varied) / variance.numel(), None)
    sizes = [float((delta * selected).square().mean()) for delta in deltas]
    shares = [size / sum(sizes) if sum(sizes) > threshold else 1 / len(sizes) for size in sizes]
    total, voters = torch.zeros_like(mean), torch.zeros_like(mean)
    for delta, share in zip(deltas, shares, strict=True):
        agrees = torch.where(mean < 0, delta < 0, delta > 0) * selected
        total.add_(delta * agrees, alpha=share)
        voters.add_(agrees.to(voters.dtype), alpha=share)
    return total.div_(voters.where(voters > 0, 1))


RULE = MergeRule(sce, 1.0, searched={"density": (0.1, 0.5, 1.0)}, copies=(10, 0))
