"""WUDI-Merging: Adam on the interference between task vectors (arXiv 2503.08099)."""

import torch

from raymerge.methods.arithmetic import task_arithmetic
from raymerge.statistics.moments import data_free_moments


def wudi(deltas: list[torch.Tensor], steps: int = 300, learning_rate: float = 1e-5) -> torch.Tensor:
    gram, cross = data_free_moments(deltas)
    merged = task_arithmetic(deltas).clone()
    optimizer = torch.optim.Adam([merged], lr=learning_rate, fused=True)
    for _ in range(steps):
        # The loss is quadratic, so its gradient is one product however many experts there are.
        merged.grad = torch.addmm(cross, merged, gram, beta=-2, alpha=2)
        optimizer.step()
    merged.grad = None
    return merged
