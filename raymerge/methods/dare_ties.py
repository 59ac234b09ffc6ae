"""TIES on task vectors that DARE has thinned."""

from collections.abc import Sequence

import torch

from raymerge.methods.dare import thinned
from raymerge.methods.rule import SUM_SCALES, MergeRule
from raymerge.methods.ties import ties


def dare_ties(
    deltas: Sequence[torch.Tensor],
    seeds: Sequence[int],
    drop: float = 0.5,
    density: float = 1.0,
    combine: str = "sum",
) -> torch.Tensor:
    return ties(thinned(deltas, seeds, drop), density, combine)


RULE = MergeRule(dare_ties, 0.3, SUM_SCALES, {"drop": (0.1, 0.5, 0.9)})
