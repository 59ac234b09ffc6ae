"""Cholesky factors of `G + λI`, kept under a byte budget."""

from collections import OrderedDict
from collections.abc import Callable, Hashable

import torch

from raymerge.errors import RaymergeError

# The condition number of G + λI is at most tr G / λ. Past this, float32 keeps too few digits.
_FLOAT32_CONDITION = 1e6


class FactorCache:
    """Least recently used, first out."""

    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self.held_bytes = self.hits = self.misses = 0
        self._factors: OrderedDict[Hashable, torch.Tensor] = OrderedDict()

    def factor(self, key: Hashable, ridge: float, gram: Callable[[], torch.Tensor]) -> torch.Tensor:
        """`key` names the Gram, which is fetched only if its factor isn't held."""
        if (held := self._factors.get((key, ridge))) is not None:
            self.hits += 1
            self._factors.move_to_end((key, ridge))
            return held
        self.misses += 1
        factor = _cholesky(gram(), ridge)
        if factor.nbytes <= self.budget_bytes:
            self._factors[key, ridge] = factor
            self.held_bytes += factor.nbytes
            while self.held_bytes > self.budget_bytes:
                self.held_bytes -= self._factors.popitem(last=False)[1].nbytes
        return factor


def _cholesky(gram: torch.Tensor, ridge: float) -> torch.Tensor:
    float32_will_do = float(gram.trace()) < ridge * _FLOAT32_CONDITION
    for dtype in (torch.float32, torch.float64) if float32_will_do else (torch.float64,):
        damped = gram.to(dtype, copy=True)
        damped.diagonal().add_(ridge)
        factor: torch.Tensor
        factor, failed_at = torch.linalg.cholesky_ex(damped)
        if not failed_at:
            return factor
    raise RaymergeError(
        f"method.ridge: {ridge:g} is below the rounding error of a Gram matrix. Use 1e-6 or more."
    )
