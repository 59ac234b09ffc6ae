"""Iso-CTS: Iso-C with some directions kept for each expert (arXiv 2502.04959)."""

from collections.abc import Sequence

import torch

from raymerge.methods.linalg.spectra import leading, polar
from raymerge.methods.rules.iso_c import ISO_SCALES
from raymerge.methods.rules.rule import MergeRule
from raymerge.methods.rules.task_arithmetic import task_arithmetic


def iso_cts(deltas: Sequence[torch.Tensor], common: float = 0.8) -> torch.Tensor:
    total = task_arithmetic(deltas)
    directions = min(total.shape)
    specific = round((directions - int(common * directions)) / len(deltas))
    specific = min(specific, directions // len(deltas))
    shared = leading(total, directions - specific * len(deltas))
    if not specific or not total.any():
        return shared[1].mean().nan_to_num() * (shared[0] @ shared[2])
    largest = shared[1][0] if len(shared[1]) else None
    parts = [leading(each - shared[0] @ (shared[0].T @ each), specific, largest) for each in deltas]
    lefts, values, rights = zip(*parts, shared, strict=True)
    return torch.cat(values).mean() * (polar(torch.cat(lefts, dim=1)) @ polar(torch.cat(rights)))


RULE = MergeRule(iso_cts, 1.5, ISO_SCALES, {"common": (0.6, 0.8, 0.9)})
