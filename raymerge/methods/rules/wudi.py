"""WUDI-Merging: Adam on the interference between task vectors (arXiv 2503.08099)."""

from collections.abc import Sequence

import torch

from raymerge.methods.linalg.gram_sums import sum_moments
from raymerge.methods.rules.rule import MergeRule
from raymerge.methods.rules.task_arithmetic import task_arithmetic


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


RULE = MergeRule(wudi, 1.0, (0.3, 0.4, 0.5, 0.6, 0.8, 1.0, 1.2, 1.4), {"steps": (300, 1000)})
