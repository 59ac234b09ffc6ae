"""TIES-Merging (Yadav et al., arXiv 2306.01708)."""

from collections.abc import Sequence

import numpy as np
import torch

from raymerge.methods.assembly.weighing import ByExpert, of_expert
from raymerge.methods.linalg.combining import Weights, combined, rescaled
from raymerge.methods.rules.magnitudes import Cutoffs
from raymerge.methods.rules.rule import SUM_SCALES, MergeRule, RuleInputs, Survey
from raymerge.storage.lazy import LazySequence
from raymerge.storage.store.artifacts import Store


def ties(
    deltas: Sequence[torch.Tensor],
    density: ByExpert = 0.2,
    combine: str = "sum",
    cutoffs: Sequence[float] | None = None,
    weights: Weights = None,
    rescale: str = "none",
) -> torch.Tensor:
    """Merge by TIES. `cutoffs` gives each expert's least kept magnitude over the whole model."""

    def trimmed(expert: int) -> torch.Tensor:
        delta, share = deltas[expert], of_expert(density, expert)
        kept = is_among_largest(delta, share, cutoffs[expert] if cutoffs else None)
        return rescaled(delta, delta * kept, rescale, share or 1)

    return combined(LazySequence(trimmed, range(len(deltas))), weights, combine, elect=True)


def is_among_largest(delta: torch.Tensor, density: float, cutoff: float | None) -> torch.Tensor:
    if not density:
        return torch.zeros_like(delta, dtype=torch.bool)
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
        return Cutoffs(inputs, store, density, True) if inputs.anchor.trim == "model" else None


RULE = _Ties(ties, 0.3, SUM_SCALES, {"density": (0.1, 0.2, 0.5)}, by_expert=("density",))
