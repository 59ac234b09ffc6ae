"""The two sums of a least-squares merge: `Σ G_t` and `Σ U_t G_t`, each `G_t` at unit trace."""

from collections.abc import Iterable, Sequence

import torch

Moments = tuple[torch.Tensor, torch.Tensor]


def sum_moments(deltas: Sequence[torch.Tensor], grams: Iterable[torch.Tensor] | None) -> Moments:
    """Return the two sums. With no `grams`, each Gram is the data-free `U_tᵀ U_t`."""
    cross = torch.zeros_like(deltas[0], memory_format=torch.contiguous_format)
    total = cross.new_zeros(cross.shape[1], cross.shape[1])

    def add(delta: torch.Tensor, gram: torch.Tensor) -> None:
        # An expert that left this matrix alone has no data-free Gram, and so no say.
        if (trace := float(gram.trace())) > 0:
            total.add_(gram, alpha=1 / trace)
            cross.addmm_(delta, gram, alpha=1 / trace)

    given = None if grams is None else iter(grams)
    for delta in deltas:
        add(delta, delta.T @ delta if given is None else next(given))
    return total, cross
