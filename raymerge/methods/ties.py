"""TIES-Merging (Yadav et al., arXiv 2306.01708)."""

from collections.abc import Sequence

import numpy as np
import torch

from raymerge.methods.magnitudes import Cutoffs
from raymerge.methods.rule import SUM_SCALES, MergeRule, RuleInputs, Survey
from raymerge.storage.store import Store


def ties(
    deltas: Sequence[torch.Tensor],
    density: float = 0.2,
    combine: str = "sum",
    cutoffs: Sequence[float] | None = None,
) -> torch.Tensor:
    """Merge by TIES. `cutoffs` gives each expert's least kept magnitude over the whole model."""
    rises = falls = risers = fallers = torch.zeros(())
    for expert, delta in enumerate(deltas):
        trimmed = delta * is_among_largest(delta, density, cutoffs[expert] if cutoffs else None)
        rises, falls = rises + trimmed.clamp(min=0), falls + trimmed.clamp(max=0)
        if combine == "mean":
            risers, fallers = risers + (trimmed > 0), fallers + (trimmed < 0)
    elected = rises + falls
    if combine == "mean":
        rises, falls = rises / risers.clamp(min=1), falls / fallers.clamp(min=1)
    return rises * (elected > 0) + falls * (elected < 0)


def is_among_largest(delta: torch.Tensor, density: float, cutoff: float | None) -> torch.Tensor:
    sizes = delta.abs()
    if cutoff is None:
        dropped = delta.numel() - max(1, round(density * delta.numel()))
        if dropped and delta.device.type != "cpu":
            cutoff = float(sizes.flatten().kthvalue(dropped + 1).values)
        elif dropped:
            # Several times faster than kthvalue, which tracks the indices too.
            cutoff = float(np.partition(sizes.flatten().numpy(), dropped)[dropped])
    return sizes >= (cutoff or 0.0)


class _Ties(MergeRule):
    def survey(self, inputs: RuleInputs, store: Store) -> Survey | None:
        density = inputs.anchor.density or self.defaults["density"]
        return Cutoffs(inputs, store, float(density)) if inputs.anchor.trim == "model" else None


RULE = _Ties(ties, 0.3, SUM_SCALES, {"density": (0.1, 0.2, 0.5)})
