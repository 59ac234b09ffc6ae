"""Iso-C: the sum of the task vectors with a flat spectrum (arXiv 2502.04959)."""

from collections.abc import Sequence

import torch

from raymerge.methods.arithmetic import task_arithmetic


def iso_c(deltas: Sequence[torch.Tensor]) -> torch.Tensor:
    left, singular, right = torch.linalg.svd(task_arithmetic(deltas), full_matrices=False)
    merged: torch.Tensor = singular.mean() * (left @ right)
    return merged
