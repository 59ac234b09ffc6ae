"""TIES-Merging (Yadav et al., arXiv 2306.01708), trimmed per tensor so that it streams."""

from collections.abc import Sequence

import torch


def ties(deltas: Sequence[torch.Tensor], density: float = 0.2) -> torch.Tensor:
    rises = falls = torch.zeros(())
    for delta in deltas:
        trimmed = _keep_largest(delta, density)
        rises, falls = rises + trimmed.clamp(min=0), falls + trimmed.clamp(max=0)
    elected = rises + falls
    return rises * (elected > 0) + falls * (elected < 0)


def _keep_largest(delta: torch.Tensor, density: float) -> torch.Tensor:
    kept = max(1, round(density * delta.numel()))
    smallest_kept = delta.abs().flatten().kthvalue(delta.numel() - kept + 1).values
    return delta * (delta.abs() >= smallest_kept)
