"""The least magnitude among a whole model's largest entries, found without holding the model."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

_HALF = 16


def least_of_largest(tensors: Sequence[torch.Tensor], density: float) -> float:
    """Exact, in two passes: positive floats sort as their bits do, so each pass settles half."""
    counts = _counted(bits >> _HALF for bits in map(_bits, tensors))
    high, place = _bin_of(counts, max(1, round(density * int(counts.sum()))))
    counts = _counted(bits[bits >> _HALF == high] % (1 << _HALF) for bits in map(_bits, tensors))
    low, _ = _bin_of(counts, place)
    return float(np.int32(high << _HALF | low).view(np.float32))


def _bits(tensor: torch.Tensor) -> np.ndarray:
    return tensor.float().abs().flatten().view(torch.int32).cpu().numpy()


def _counted(parts: Iterable[np.ndarray]) -> np.ndarray:
    total = np.zeros(1 << _HALF, dtype=np.int64)
    for counts in map(np.bincount, parts):
        total[: len(counts)] += counts
    return total


def _bin_of(counts: np.ndarray, place: int) -> tuple[int, int]:
    """The bin of the value at this place from the top, and its place within that bin."""
    at_least = counts[::-1].cumsum()[::-1]
    found = int((at_least >= place).sum()) - 1
    return found, place - int(at_least[found] - counts[found])
