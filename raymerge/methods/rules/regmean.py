"""RegMean: least squares on each expert's layer outputs (Jin et al., arXiv 2212.09849)."""

import math
from collections.abc import Iterable, Sequence

import torch

from raymerge.methods.linalg.combining import Weights, signed_mean
from raymerge.methods.rules.rule import MergeRule

_JITTER = 1e-10
# With this much of the diagonal added, a sum of Grams is conditioned well enough for float32.
_MAX_ALPHA_IN_FLOAT32 = 0.99


class RegMeanSums:
    """Accumulates RegMean's equations about the mean, so unseen input directions keep the mean."""

    def __init__(self, mean: torch.Tensor, alpha: float) -> None:
        self._given, self._alpha = mean, alpha
        self._mean = mean if alpha <= _MAX_ALPHA_IN_FLOAT32 else mean.double()
        self._total = self._mean.new_zeros(mean.shape[1], mean.shape[1])
        self._residual = torch.zeros_like(self._mean)

    def add(self, delta: torch.Tensor, gram: torch.Tensor, weight: float = 1.0) -> None:
        if weight != 1:
            delta, gram = delta * math.copysign(1, weight), gram * abs(weight)
        gram, difference, alpha = gram.to(self._mean.dtype), delta - self._mean, self._alpha
        self._total.add_(gram, alpha=alpha).diagonal().add_(gram.diagonal(), alpha=1 - alpha)
        self._residual.addmm_(difference, gram, alpha=alpha)
        self._residual.addcmul_(difference, gram.diagonal(), value=1 - alpha)

    def solve(self) -> torch.Tensor:
        total = self._total.double()
        total.diagonal().add_(_JITTER * float(total.diagonal().mean()) or _JITTER)
        step: torch.Tensor = torch.linalg.solve(total, self._residual.double(), left=False)
        return (self._mean + step).to(self._given.dtype)


def regmean(
    deltas: Sequence[torch.Tensor],
    grams: Iterable[torch.Tensor],
    alpha: float = 0.95,
    weights: Weights = None,
) -> torch.Tensor:
    weights = weights or [1.0] * len(deltas)
    sums = RegMeanSums(signed_mean(deltas, weights), alpha)
    for delta, gram, weight in zip(deltas, grams, weights, strict=True):
        sums.add(delta, gram, weight)
    return sums.solve()


ALPHAS = {"alpha": (0.5, 0.8, 0.95)}
RULE = MergeRule(regmean, searched=ALPHAS, copies=(12, 6))
