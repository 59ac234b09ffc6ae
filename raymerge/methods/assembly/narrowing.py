"""Task vectors in float16, for an export that is itself of half size.

A task vector is small beside the weight that it is added to, so its rounding is far below that of
the sum. float16 takes the bytes of bfloat16, and keeps three more bits.
"""

import torch

from raymerge.models.layout.layers import Layout

# Brings the sizes that task vectors have into the middle of float16's range.
_UNIT = 2**-8


def narrows_layers(layout: Layout, is_solved: bool) -> bool:
    """Whether the layers that trials share are narrowed. A plain merge's never are."""
    return is_solved and layout.dtype.itemsize == 2


def narrowed(delta: torch.Tensor) -> torch.Tensor:
    """Return a task vector in float16, or as it is if it has an entry too large for that."""
    fits = delta.abs().max() < _UNIT * torch.finfo(torch.float16).max
    return (delta / _UNIT).half() if fits else delta


def unit_of(delta: torch.Tensor) -> float:
    """Return what a task vector's entries are to be multiplied by."""
    return _UNIT if delta.dtype == torch.float16 else 1.0


def widened(delta: torch.Tensor) -> torch.Tensor:
    return delta.float().mul_(_UNIT) if delta.dtype == torch.float16 else delta
