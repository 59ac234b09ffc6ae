"""DARE: drop entries at random and rescale the rest (Yu et al., arXiv 2311.03099)."""

from collections.abc import Sequence

import numpy as np
import torch

from raymerge.methods.assembly.weighing import ByExpert, of_expert
from raymerge.methods.linalg.combining import Weights, combined, rescaled
from raymerge.methods.rules.rule import SUM_SCALES, MergeRule
from raymerge.storage.lazy import LazySequence


def dare(
    deltas: Sequence[torch.Tensor],
    seeds: Sequence[int],
    drop: ByExpert = 0.5,
    weights: Weights = None,
    combine: str = "sum",
    rescale: str = "entries",
) -> torch.Tensor:
    return combined(thinned(deltas, seeds, drop, rescale), weights, combine)


def thinned(
    deltas: Sequence[torch.Tensor], seeds: Sequence[int], drop: ByExpert, rescale: str
) -> Sequence[torch.Tensor]:
    def thin(expert: int) -> torch.Tensor:
        return dropped(deltas[expert], seeds[expert], of_expert(drop, expert), rescale)

    return LazySequence(thin, range(len(deltas)))


def dropped(
    delta: torch.Tensor, seed: int, chance: float | torch.Tensor, rescale: str
) -> torch.Tensor:
    # Drawn on the CPU, so that a seed gives one model on any device.
    draws = np.random.default_rng(seed).random(delta.numel(), np.float32)
    kept = torch.from_numpy(draws).reshape(delta.shape).to(delta.device) >= chance
    return rescaled(delta, delta * kept, rescale, 1 - chance)


RULE = MergeRule(
    dare, 0.3, SUM_SCALES, {"drop": (0.1, 0.5, 0.9)}, "all", is_quick=True, by_expert=("drop",)
)
