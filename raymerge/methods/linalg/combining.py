"""Joining task vectors into one, by their weights, with or without an election of signs."""

import math
from collections.abc import Iterable, Sequence

import torch

Weights = Sequence[float] | None


def combined(
    deltas: Sequence[torch.Tensor], weights: Weights, combine: str = "sum", elect: bool = False
) -> torch.Tensor:
    """Return the weighted sum or mean. With `elect`, only entries of the sum's sign count."""
    weights = weights or [1.0] * len(deltas)
    if elect:
        return _elected(deltas, weights, combine)
    total = deltas[0] * weights[0]
    for delta, weight in zip(deltas[1:], weights[1:], strict=True):
        total.add_(delta, alpha=weight)
    return total.div_(divisor(weights)) if combine == "mean" else total


def signed_mean(deltas: Sequence[torch.Tensor], weights: Sequence[float]) -> torch.Tensor:
    """Return the weighted sum of the task vectors, divided by the sum of absolute weights."""
    return combined(deltas, weights).div_(sum(map(abs, weights)) or 1)


def mean_by_change(
    deltas: Iterable[torch.Tensor], weights: Sequence[float], by_row: bool
) -> torch.Tensor:
    """Return a signed mean in which each task vector, or each row, counts by its squared norm."""
    total = counted = torch.zeros(())
    for delta, weight in zip(deltas, weights, strict=True):
        rows = delta.reshape(len(delta) if by_row else 1, -1)
        squares = torch.linalg.vector_norm(rows, dim=1).square()
        share = weight * (squares.reshape(-1, *[1] * (delta.dim() - 1)) if by_row else squares[0])
        total, counted = (share * delta).add_(total), counted + share.abs()
    return total.div_(counted.where(counted > 0, 1))


def divisor(weights: Sequence[float]) -> float:
    """Return the weights' sum, or 1 where they cancel."""
    return 1.0 if math.isclose(total := math.fsum(weights), 0, abs_tol=1e-8) else total


def rescaled(
    delta: torch.Tensor, thinned: torch.Tensor, rescale: str, share: float | torch.Tensor
) -> torch.Tensor:
    """Rescale a sparsified task vector in place: by `1 / share`, or to its original L1 norm."""
    if rescale == "entries":
        return thinned.div_(share)
    left = thinned.abs().sum() if rescale == "norm" else 0
    return thinned.mul_(delta.abs().sum() / left) if left else thinned


def _elected(
    deltas: Sequence[torch.Tensor], weights: Sequence[float], combine: str
) -> torch.Tensor:
    rises = falls = risers = fallers = torch.zeros(())
    for delta, weight in zip(deltas, weights, strict=True):
        delta = delta if weight == 1 else delta * weight
        rises, falls = rises + delta.clamp(min=0), falls + delta.clamp(max=0)
        if combine == "mean":
            risers, fallers = risers + weight * (delta > 0), fallers + weight * (delta < 0)
    elected = rises + falls
    if combine == "mean":
        rises, falls = rises / risers.where(risers != 0, 1), falls / fallers.where(fallers != 0, 1)
    return rises * (elected > 0) + falls * (elected < 0)
