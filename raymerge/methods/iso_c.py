"""Iso-C and Iso-CTS: the sum of the task vectors with a flat spectrum (arXiv 2502.04959)."""

from collections.abc import Sequence

import torch

from raymerge.methods.arithmetic import task_arithmetic
from raymerge.methods.spectra import leading, polar


def iso_c(deltas: Sequence[torch.Tensor]) -> torch.Tensor:
    total = task_arithmetic(deltas)
    left, singular, right = leading(total, min(total.shape))
    return singular.mean().nan_to_num() * (left @ right)


def iso_cts(deltas: Sequence[torch.Tensor], common: float = 0.8) -> torch.Tensor:
    total = task_arithmetic(deltas)
    directions = min(total.shape)
    own = round((directions - int(common * directions)) / len(deltas))
    own = min(own, directions // len(deltas))
    shared = leading(total, directions - own * len(deltas))
    if not own or not total.any():
        return shared[1].mean().nan_to_num() * (shared[0] @ shared[2])
    largest = shared[1][0] if len(shared[1]) else None
    parts = [leading(each - shared[0] @ (shared[0].T @ each), own, largest) for each in deltas]
    lefts, values, rights = zip(*parts, shared, strict=True)
    return torch.cat(values).mean() * (polar(torch.cat(lefts, dim=1)) @ polar(torch.cat(rights)))
