"""Cholesky factors of `G + λI`, kept under a byte budget."""

from collections import OrderedDict
from collections.abc import Callable, Hashable

import torch

from raymerge.errors import RaymergeError
from raymerge.storage.counts import count

# The condition number of G + λI is at most tr G / λ. Past this, float32 keeps too few digits.
_FLOAT32_CONDITION = 1e6


class FactorCache:
    """An LRU cache of Cholesky factors. The latest one is always kept, even over the budget."""

    def __init__(self, budget_bytes: int) -> None:
        self.budget_bytes = budget_bytes
        self.held_bytes = self.hits = self.misses = 0
        self._factors: OrderedDict[Hashable, torch.Tensor] = OrderedDict()
        self._latest: dict[Hashable, torch.Tensor] = {}
        self._swept: set[Hashable] | None = None

    def clear(self) -> None:
        self._factors.clear()
        self.held_bytes, self._latest, self._swept = 0, {}, None

    def begin_sweep(self) -> None:
        """Start a pass over the layers, in which no factor that it has used is evicted.

        Candidates go through the layers in one order. With room for only some of their factors,
        each would otherwise be dropped just before its next use.
        """
        self._swept = set()

    def holds(self, key: Hashable, ridge: float) -> bool:
        return (key, ridge) in self._factors

    def factor(self, key: Hashable, ridge: float, gram: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Return the factor of the Gram that `key` names, calling `gram` only on a miss."""
        name = key, ridge
        if (factor := self._factors.get(name, self._latest.get(name))) is not None:
            self.hits += 1
        else:
            self.misses += 1
            self._latest = {}
            factor = _cholesky(gram(), ridge)
            self._admit(name, factor)
        self._latest = {name: factor}
        if name in self._factors:
            self._factors.move_to_end(name)
            if self._swept is not None:
                self._swept.add(name)
        return factor

    def _admit(self, name: Hashable, factor: torch.Tensor) -> None:
        kept = sum(self._factors[swept].nbytes for swept in self._swept or ())
        if kept + factor.nbytes <= self.budget_bytes:
            self._factors[name] = factor
            self.held_bytes += factor.nbytes
            while self.held_bytes > self.budget_bytes:
                self.held_bytes -= self._factors.popitem(last=False)[1].nbytes


def needs_float64(trace: float, ridge: float) -> bool:
    return not trace < ridge * _FLOAT32_CONDITION


def _cholesky(gram: torch.Tensor, ridge: float) -> torch.Tensor:
    count("factorisations")
    is_delicate = needs_float64(float(gram.trace()), ridge)
    for dtype in (torch.float64,) if is_delicate else (torch.float32, torch.float64):
        # Column-major, which LAPACK factors in place. A Gram is its own transpose.
        factor = gram.to(dtype, copy=True, memory_format=torch.contiguous_format).T
        factor.diagonal().add_(ridge)
        failed_at = torch.zeros((), dtype=torch.int32, device=gram.device)
        torch.linalg.cholesky_ex(factor, out=(factor, failed_at))
        if not failed_at:
            return factor
    raise ridge_too_small(ridge)


def ridge_too_small(ridge: float) -> RaymergeError:
    return RaymergeError(
        f"a ridge of {ridge:g} is below the rounding error of a Gram matrix. Keep `method.ridge` "
        "and `search.ridge` at 1e-6 or more."
    )
