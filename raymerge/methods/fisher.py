"""Fisher merging: each entry's mean, weighted by its information (arXiv 2111.09832)."""

from collections.abc import Iterable, Sequence

import torch

# Of a tensor's mean information. An entry that no row depends on takes the plain mean.
_FLOOR = 1e-8


def fisher(deltas: Sequence[torch.Tensor], fishers: Iterable[torch.Tensor]) -> torch.Tensor:
    plain = weighted = weights = torch.zeros(())
    for delta, information in zip(deltas, fishers, strict=True):
        plain, weights = plain + delta, weights + information
        weighted = weighted + information * delta
    if not (floor := _FLOOR * float(weights.mean())):
        return plain / len(deltas)
    return (weighted / floor + plain / len(deltas)) / (weights / floor + 1)
