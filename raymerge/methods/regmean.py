"""RegMean: least squares on each expert's layer outputs (Jin et al., arXiv 2212.09849)."""

from collections.abc import Iterable, Sequence

import torch

from raymerge.methods.arithmetic import average

_JITTER = 1e-10


def regmean(
    deltas: Sequence[torch.Tensor], grams: Iterable[torch.Tensor], alpha: float = 0.95
) -> torch.Tensor:
    # Solving for the step from the mean leaves the mean on inputs that no row excites.
    given = average(deltas)
    mean = given.double()
    total = mean.new_zeros(mean.shape[1], mean.shape[1])
    residual = torch.zeros_like(mean)
    for delta, gram in zip(deltas, grams, strict=True):
        shrunk = alpha * gram.double()
        shrunk.diagonal().copy_(gram.diagonal())
        total += shrunk
        residual += (delta - mean) @ shrunk
    total.diagonal().add_(_JITTER * float(total.diagonal().mean()) or _JITTER)
    step: torch.Tensor = torch.linalg.solve(total, residual, left=False)
    return (mean + step).to(given.dtype)
