"""A second moment `Σ v vᵀ`, dense or compact: summed from vectors, stored, and multiplied by."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import torch

#: The share of a unit trace that a solve adds to each moment.
DAMPING = 0.03
# Products on the upper blocks alone save three eighths of the work.
_BLOCKS, _MIN_BLOCKED_WIDTH = 4, 1024
# Below this share of the largest, an eigenvalue of the sketch's core is rounding noise.
_CORE_NOISE = 1e-6


@dataclass(frozen=True)
class Moment:
    """`dense + diag(diagonal)` or, in the compact form, `factor factorᵀ + diag(diagonal)`."""

    diagonal: torch.Tensor
    dense: torch.Tensor | None = None
    factor: torch.Tensor | None = None

    @classmethod
    def from_parts(cls, part: Callable[[str], torch.Tensor], name: str, is_dense: bool) -> Self:
        form = "dense" if is_dense else "factor"
        return cls(part(f"{name}/diagonal"), **{form: part(f"{name}/{form}")})

    def parts(self, name: str) -> dict[str, torch.Tensor]:
        parts = {"diagonal": self.diagonal, "dense": self.dense, "factor": self.factor}
        return {f"{name}/{key}": part for key, part in parts.items() if part is not None}

    def damped(self, share: float) -> "Moment":
        """Return the moment with `share` of a unit trace spread over all directions."""
        return Moment(self.diagonal + share / len(self.diagonal), self.dense, self.factor)

    def add_to(self, total: torch.Tensor, weight: float) -> None:
        total.diagonal().add_(self.diagonal, alpha=weight)
        if self.dense is not None:
            total.add_(self.dense, alpha=weight)
        if self.factor is not None:
            total.addmm_(self.factor, self.factor.T, alpha=weight)

    def times(self, matrix: torch.Tensor) -> torch.Tensor:
        """Return `self · matrix`."""
        product = self.diagonal[:, None] * matrix
        if self.dense is not None:
            product.addmm_(self.dense, matrix)
        if self.factor is not None:
            product.addmm_(self.factor, self.factor.T @ matrix)
        return product

    def after(self, matrix: torch.Tensor) -> torch.Tensor:
        """Return `matrix · self`."""
        product = matrix * self.diagonal
        if self.dense is not None:
            product.addmm_(matrix, self.dense)
        if self.factor is not None:
            product.addmm_(matrix @ self.factor, self.factor.T)
        return product


def weighted_mean(moments: Sequence[Moment], weights: Sequence[float]) -> torch.Tensor:
    diagonal = moments[0].diagonal
    total = diagonal.new_zeros(len(diagonal), len(diagonal))
    for moment, weight in zip(moments, weights, strict=True):
        moment.add_to(total, weight / sum(weights))
    return total


class DenseSum:
    def __init__(self, width: int, device: torch.device) -> None:
        self._upper = torch.zeros(width, width, device=device)
        self.totals = [self._upper]

    def add(self, vectors: torch.Tensor) -> None:
        width = len(self._upper)
        step = -(-width // _BLOCKS) if width >= _MIN_BLOCKED_WIDTH else width
        for start in range(0, width, step):
            block = self._upper[start : start + step, start:]
            block.addmm_(vectors[:, start : start + step].T, vectors[:, start:])

    def is_finite(self) -> bool:
        return bool(self._upper.trace().isfinite())

    def moment(self) -> Moment:
        """Return the sum at unit trace, or zero if every vector was zero."""
        whole = self._upper.triu() + self._upper.triu(1).T
        return Moment(whole.new_zeros(len(whole)), dense=whole / _or_one(whole.trace()))


def sketch_probes(
    width: int, rank: int, device: torch.device, earlier: torch.Tensor | None = None
) -> torch.Tensor:
    """Return orthonormal probes, which span `earlier`, the factor of a similar moment.

    That does what a step of the power method would, with no second pass over the rows.
    """
    drawn = _random_probes(width, min(rank, width)).to(device, copy=True)
    if earlier is not None:
        drawn[:, : earlier.shape[1]] = earlier
    probes: torch.Tensor = torch.linalg.qr(drawn).Q
    return probes.contiguous()


@lru_cache(maxsize=4)
def _random_probes(width: int, rank: int) -> torch.Tensor:
    return torch.randn(width, rank, generator=torch.Generator().manual_seed(0))


class SketchedSum:
    """Nyström's approximation from `M Ω`, with the exact diagonal. `M` itself is never formed."""

    def __init__(self, probes: torch.Tensor) -> None:
        self._probes, self._sketch = probes, torch.zeros_like(probes)
        self._diagonal = probes.new_zeros(len(probes))
        #: What adds up over workers that have the same probes.
        self.totals = [self._sketch, self._diagonal]

    def add(self, vectors: torch.Tensor) -> None:
        self._sketch.addmm_(vectors.T, vectors @ self._probes)
        self._diagonal += vectors.square().sum(dim=0)

    def is_finite(self) -> bool:
        return bool(self._diagonal.sum().isfinite())

    def moment(self) -> Moment:
        """Return the sum at unit trace, or zero if every vector was zero."""
        trace = _or_one(self._diagonal.sum())
        sketch = self._sketch.double() / trace
        values, vectors = torch.linalg.eigh(self._probes.double().T @ sketch)
        kept = values > _CORE_NOISE * values[-1].clamp(min=0)
        factor = (sketch @ (vectors[:, kept] * values[kept].rsqrt())).float()
        rest = self._diagonal / trace - factor.square().sum(dim=1)
        return Moment(rest.clamp(min=0), factor=factor)


MomentSum = DenseSum | SketchedSum


def _or_one(trace: torch.Tensor) -> torch.Tensor:
    return torch.where(trace == 0, 1.0, trace)
