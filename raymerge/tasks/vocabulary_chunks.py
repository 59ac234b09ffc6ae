"""Arithmetic on a generator's logits in chunks of rows, so that no float32 copy of all is made."""

from collections.abc import Iterator
from typing import Any

import torch

#: The logits in a chunk. On a CPU, a chunk's several copies stay in the core's cache.
GPU_ENTRIES, _CPU_ENTRIES = 2**24, 2**17


def chunks(logits: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
    """Yield runs of rows, each with its logits in float32 and with no gradient."""
    step = max((_CPU_ENTRIES if logits.is_cpu else GPU_ENTRIES) // logits.shape[1], 1)
    for first in range(0, len(logits), step):
        yield (rows := slice(first, first + step)), logits.detach()[rows].float()


class KnownGradient(torch.autograd.Function):
    """Gives each row's loss a gradient at its logits that has been computed already."""

    @staticmethod
    def forward(
        context: Any, logits: torch.Tensor, losses: torch.Tensor, gradient: torch.Tensor
    ) -> torch.Tensor:
        context.gradient = gradient
        return losses.clone()

    @staticmethod
    def backward(context: Any, weights: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        gradient = vars(context).pop("gradient")
        for rows, chunk in chunks(gradient):
            gradient[rows] = chunk * weights[rows, None]
        return gradient, None, None
