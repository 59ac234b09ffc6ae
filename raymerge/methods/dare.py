"""DARE: drop entries at random and rescale the rest (Yu et al., arXiv 2311.03099)."""

from collections.abc import Sequence

import numpy as np
import torch

from raymerge.methods.arithmetic import task_arithmetic
from raymerge.methods.ties import ties
from raymerge.on_demand import OnDemand


def dare(deltas: Sequence[torch.Tensor], seeds: Sequence[int], drop: float = 0.5) -> torch.Tensor:
    return task_arithmetic(_thinned(deltas, seeds, drop))


def dare_ties(
    deltas: Sequence[torch.Tensor],
    seeds: Sequence[int],
    drop: float = 0.5,
    density: float = 1.0,
    combine: str = "sum",
) -> torch.Tensor:
    return ties(_thinned(deltas, seeds, drop), density, combine)


def _thinned(
    deltas: Sequence[torch.Tensor], seeds: Sequence[int], drop: float
) -> Sequence[torch.Tensor]:
    def thin(expert: int) -> torch.Tensor:
        delta = deltas[expert]
        # Drawn on the CPU, so that a seed gives one model on any device.
        draws = np.random.default_rng(seeds[expert]).random(delta.numel(), np.float32)
        kept = torch.from_numpy(draws >= drop).reshape(delta.shape).to(delta.device)
        return (delta * kept).div_(1 - drop)

    return OnDemand(thin, range(len(deltas)))
