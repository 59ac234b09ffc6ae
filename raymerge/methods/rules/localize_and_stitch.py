"""Localize-and-Stitch, in its form that needs no data (He et al., arXiv 2408.13656)."""

from collections.abc import Sequence

import torch

from raymerge.methods.rules.magnitudes import Cutoffs
from raymerge.methods.rules.rule import MergeRule, RuleInputs, Survey
from raymerge.methods.rules.ties import is_among_largest
from raymerge.storage.store.artifacts import Store


def localize_and_stitch(
    deltas: Sequence[torch.Tensor], density: float = 0.1, cutoffs: Sequence[float] | None = None
) -> torch.Tensor:
    """Average each entry over the experts for which it is among the largest in magnitude."""
    total = claims = torch.zeros(())
    for expert, delta in enumerate(deltas):
        is_claimed = is_among_largest(delta, density, cutoffs[expert] if cutoffs else None)
        is_claimed &= delta != 0
        total, claims = total + delta * is_claimed, claims + is_claimed
    return total / claims.clamp(min=1)


class _LocalizeAndStitch(MergeRule):
    def survey(self, inputs: RuleInputs, store: Store) -> Survey | None:
        return Cutoffs(inputs, store, inputs.anchor.density or self.defaults["density"])


RULE = _LocalizeAndStitch(localize_and_stitch, searched={"density": (0.05, 0.1, 0.3)})
