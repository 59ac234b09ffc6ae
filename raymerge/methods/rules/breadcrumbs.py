"""Model Breadcrumbs: the sum, less the least and the very largest entries (arXiv 2312.06795)."""

from collections.abc import Sequence

import torch

from raymerge.methods.assembly.weighing import ByExpert, of_expert
from raymerge.methods.linalg.combining import Weights, combined, rescaled
from raymerge.methods.rules.rule import SUM_SCALES, MergeRule
from raymerge.storage.lazy import LazySequence


def breadcrumbs(
    deltas: Sequence[torch.Tensor],
    density: ByExpert = 0.15,
    outliers: ByExpert = 0.01,
    weights: Weights = None,
    elect: bool = False,
    combine: str = "sum",
    rescale: str = "none",
) -> torch.Tensor:
    """Drop each task vector's largest `outliers` share, and keep the next `density` share."""

    def band(expert: int) -> torch.Tensor:
        delta, share = deltas[expert], of_expert(density, expert)
        count = delta.numel()
        kept = max(bool(share), int(share * count))
        above = min(int(of_expert(outliers, expert) * count), count - kept)
        # By place, since a half-size model's changes have many ties.
        chosen = delta.abs().flatten().topk(above + kept).indices[above:]
        left = torch.zeros_like(delta).flatten().index_copy_(0, chosen, delta.flatten()[chosen])
        return rescaled(delta, left.view_as(delta), rescale, share or 1)

    return combined(LazySequence(band, range(len(deltas))), weights, combine, elect)


RULE = MergeRule(
    breadcrumbs, 0.3, SUM_SCALES, {"density": (0.1, 0.15, 0.4)}, by_expert=("density", "outliers")
)
