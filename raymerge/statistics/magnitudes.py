"""The least magnitude among a whole model's largest entries, found without holding the model."""

from collections.abc import Sequence

import torch

_HALF = 16


def least_of_largest(tensors: Sequence[torch.Tensor], density: float) -> float:
    """Exact, in two passes: positive floats sort as their bits do, so each pass settles half."""

    def bits(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.float().abs().flatten().view(torch.int32)

    def counted(values: torch.Tensor) -> torch.Tensor:
        return torch.bincount(values, minlength=1 << _HALF).cpu()

    counts = torch.stack([counted(bits(tensor) >> _HALF) for tensor in tensors]).sum(dim=0)
    high, place = _bin_of(counts, max(1, round(density * int(counts.sum()))))
    counts.zero_()
    for own in map(bits, tensors):
        counts += counted(own[own >> _HALF == high] & ((1 << _HALF) - 1))
    low, _ = _bin_of(counts, place)
    return float(torch.tensor(high << _HALF | low, dtype=torch.int32).view(torch.float32))


def _bin_of(counts: torch.Tensor, place: int) -> tuple[int, int]:
    """The bin of the value at this place from the top, and its place within that bin."""
    at_least = counts.flip(0).cumsum(0).flip(0)
    found = int((at_least >= place).sum()) - 1
    return found, place - int(at_least[found] - counts[found])
