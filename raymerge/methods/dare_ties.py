"""TIES on task vectors that DARE has thinned."""

from collections.abc import Sequence

import torch

from raymerge.methods.combining import Weights
from raymerge.methods.dare import thinned
from raymerge.methods.rule import SUM_SCALES, MergeRule
from raymerge.methods.ties import ties
from raymerge.methods.weighing import ByExpert


def dare_ties(
    deltas: Sequence[torch.Tensor],
    seeds: Sequence[int],
    drop: ByExpert = 0.5,
    density: ByExpert = 1.0,
    combine: str = "sum",
    weights: Weights = None,
    rescale: str = "entries",
) -> torch.Tensor:
    return ties(thinned(deltas, seeds, drop, rescale), density, combine, weights=weights)


RULE = MergeRule(
    dare_ties, 0.3, SUM_SCALES, {"drop": (0.1, 0.5, 0.9)}, by_expert=("drop", "density")
)
