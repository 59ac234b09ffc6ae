"""Sampling on transformers with a generator for each row, which its own sampler doesn't have."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import (
    LogitsProcessorList,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from raymerge.config.tasks import Sampling
from raymerge.evaluation.engines.engine import row_seed
from raymerge.tasks.example import Tokens


def seeded_sampling(sampling: Sampling, rows: Sequence[Tokens]) -> LogitsProcessorList:
    """Return processors under which greedy decoding draws a sample."""
    generators = [torch.Generator().manual_seed(row_seed(sampling, row)) for row in rows]

    def draw(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        uniform = torch.stack([torch.rand(1, generator=each) for each in generators]).to(scores)
        below = scores.softmax(dim=1).cumsum(dim=1)
        chosen = (below <= uniform * below[:, -1:]).sum(dim=1, keepdim=True)
        return torch.zeros_like(scores).scatter_(1, chosen.clamp(max=scores.shape[1] - 1), 1)

    steps: list[Any] = [TemperatureLogitsWarper(float(sampling.temperature))]
    steps += [TopKLogitsWarper(sampling.top_k)] if sampling.top_k else []
    steps += [TopPLogitsWarper(sampling.top_p)] if sampling.top_p < 1 else []
    return LogitsProcessorList([*steps, draw])
