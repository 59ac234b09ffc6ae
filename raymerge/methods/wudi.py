"""WUDI-Merging: Adam on the interference between task vectors (arXiv 2503.08099)."""

from collections.abc import Sequence

import torch

from raymerge.methods.arithmetic import task_arithmetic
from raymerge.statistics.moments import sum_moments


def wudi(
    deltas: Sequence[torch.Tensor], steps: int = 300, learning_rate: float = 1e-5
) -> torch.Tensor:
    gram, cross = sum_moments(deltas, None)
    merged = task_arithmetic(deltas)
    optimizer = torch.optim.Adam([merged], lr=learning_rate, fused=True)
    for _ in range(steps):
        # The loss is quadratic, so its gradient is one product however many experts there are.
        merged.grad = torch.addmm(cross, merged, gram, beta=-2, alpha=2)
        optimizer.step()
    merged.grad = None
    return merged
