"""DARE: drop entries at random and rescale the rest (Yu et al., arXiv 2311.03099)."""

from collections.abc import Sequence

import numpy as np
import torch

from raymerge.methods.rule import SUM_SCALES, MergeRule
from raymerge.methods.task_arithmetic import task_arithmetic
from raymerge.storage.lazy import LazySequence


def dare(deltas: Sequence[torch.Tensor], seeds: Sequence[int], drop: float = 0.5) -> torch.Tensor:
    return task_arithmetic(thinned(deltas, seeds, drop))


def thinned(
    deltas: Sequence[torch.Tensor], seeds: Sequence[int], drop: float
) -> Sequence[torch.Tensor]:
    def thin(expert: int) -> torch.Tensor:
        delta = deltas[expert]
        # Drawn on the CPU, so that a seed gives one model on any device.
        draws = np.random.default_rng(seeds[expert]).random(delta.numel(), np.float32)
        kept = torch.from_numpy(draws >= drop).reshape(delta.shape).to(delta.device)
        return (delta * kept).div_(1 - drop)

    return LazySequence(thin, range(len(deltas)))


RULE = MergeRule(dare, 0.3, SUM_SCALES, {"drop": (0.1, 0.5, 0.9)}, tensors="all", is_quick=True)
