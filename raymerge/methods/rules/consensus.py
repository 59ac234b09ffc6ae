"""Consensus: the task vectors' sum, on entries that matter to several (arXiv 2405.07813)."""

from collections.abc import Sequence

import torch

from raymerge.methods.rules.rule import SUM_SCALES, MergeRule
from raymerge.methods.rules.task_arithmetic import task_arithmetic


def consensus(
    deltas: Sequence[torch.Tensor], threshold: float = 0.4, votes: int = 2
) -> torch.Tensor:
    total = task_arithmetic(deltas)
    claims = torch.zeros_like(total, dtype=torch.int16)
    for delta in deltas:
        claims += delta.abs() >= (total - delta).abs_().mul_(threshold)
    return total.mul_(claims >= min(votes, len(deltas)))


RULE = MergeRule(consensus, 0.3, SUM_SCALES, {"threshold": (0.2, 0.4, 0.6)})
