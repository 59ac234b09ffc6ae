"""The two sums that BMM needs of a matrix: `Σ G_t` and `Σ U_t G_t`, each `G_t` at unit trace."""

from collections.abc import Iterable

import torch

Moments = tuple[torch.Tensor, torch.Tensor]


def sum_moments(deltas: list[torch.Tensor], grams: Iterable[torch.Tensor]) -> Moments:
    cross = torch.zeros_like(deltas[0], memory_format=torch.contiguous_format)
    total = cross.new_zeros(cross.shape[1], cross.shape[1])
    for delta, gram in zip(deltas, grams, strict=True):
        # An expert that left this matrix alone has no data-free Gram, and so no say.
        if (trace := float(gram.trace())) > 0:
            unit = gram / trace
            total += unit
            cross.addmm_(delta, unit)
    return total, cross


def data_free_moments(deltas: list[torch.Tensor]) -> Moments:
    return sum_moments(deltas, (delta.T @ delta for delta in deltas))
