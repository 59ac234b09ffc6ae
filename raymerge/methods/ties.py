"""TIES-Merging (Yadav et al., arXiv 2306.01708), trimmed per tensor so that it streams."""

import torch


def ties(deltas: list[torch.Tensor], density: float = 0.2) -> torch.Tensor:
    trimmed = torch.stack([_keep_largest(delta, density) for delta in deltas])
    agrees = trimmed.sign() == trimmed.sum(dim=0).sign()
    return (trimmed * agrees).sum(dim=0)


def _keep_largest(delta: torch.Tensor, density: float) -> torch.Tensor:
    kept = max(1, round(density * delta.numel()))
    smallest_kept = delta.abs().flatten().kthvalue(delta.numel() - kept + 1).values
    return delta * (delta.abs() >= smallest_kept)
