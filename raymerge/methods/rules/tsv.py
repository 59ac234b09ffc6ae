"""TSV-M: task singular vectors, made orthogonal across experts (arXiv 2412.00081)."""

from collections.abc import Sequence

import torch

from raymerge.methods.linalg.spectra import leading, polar
from raymerge.methods.rules.rule import MergeRule


def tsv(deltas: Sequence[torch.Tensor], rank: float | None = None) -> torch.Tensor:
    """Merge by TSV. `rank` is each expert's share of the directions, and equal by default."""
    share = share_of_directions(deltas[0], rank, len(deltas))
    lefts, values, rights = zip(*(leading(delta, share) for delta in deltas), strict=True)
    return polar(torch.cat(lefts, dim=1)) * torch.cat(values) @ polar(torch.cat(rights))


def share_of_directions(delta: torch.Tensor, rank: float | None, experts: int) -> int:
    directions = min(delta.shape)
    return max(1, int(directions * rank) if rank else directions // experts)


RULE = MergeRule(tsv, decompositions=lambda experts: experts + 2)
