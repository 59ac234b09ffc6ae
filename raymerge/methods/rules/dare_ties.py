"""TIES on task vectors that DARE has thinned."""

from collections.abc import Sequence

import torch

from raymerge.methods.assembly.weighing import ByExpert
from raymerge.methods.linalg.combining import Weights
from raymerge.methods.rules.dare import thinned
from raymerge.methods.rules.rule import SUM_SCALES, MergeRule
from raymerge.methods.rules.ties import ties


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
