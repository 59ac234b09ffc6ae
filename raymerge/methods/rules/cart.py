"""CART: the mean, plus each expert's leading differences from it (arXiv 2412.12153)."""

from collections.abc import Sequence

import torch

from raymerge.methods.linalg.spectra import leading
from raymerge.methods.rules.average import average
from raymerge.methods.rules.rule import MergeRule


def cart(deltas: Sequence[torch.Tensor], rank: float = 0.08, strength: float = 1.0) -> torch.Tensor:
    mean = average(deltas)
    merged, kept = mean.clone(), max(1, int(rank * min(mean.shape)))
    for delta in deltas:
        left, singular, right = leading(delta - mean, kept)
        merged.addmm_(left * singular, right, alpha=strength)
    return merged


RULE = MergeRule(cart, searched={"rank": (0.08, 0.24), "strength": (0.5, 1.0, 2.0)})
