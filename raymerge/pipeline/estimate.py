"""How long a plan will take, by counting its operations."""

import time
from dataclasses import dataclass
from typing import Self

import torch

from raymerge.pipeline.memory_plan import MemoryPlan

# Roughly the share of the matrix-product rate that whole stages reach on a CPU.
_EFFICIENCY = 0.5
_START_SECONDS = 25.0
# Bytes a second, from a disk or the object store to one worker.
_TRAFFIC_RATE = 2e9


@dataclass(frozen=True)
class Rates:
    """Of matrix products, in operations a second, for all workers together."""

    float32: float
    #: In the precision that the model runs in.
    model: float

    @classmethod
    def measure(cls, memory: MemoryPlan) -> Self:
        return cls(
            *(_product_rate(memory, dtype) for dtype in (torch.float32, memory.settings.dtype))
        )


def estimate_seconds(memory: MemoryPlan, rates: Rates) -> float:
    total = _START_SECONDS
    for stage in memory.estimates:
        arithmetic = stage.operations / rates.float32 + stage.model_operations / rates.model
        traffic = (2 * stage.stored + stage.traffic) / (_TRAFFIC_RATE * memory.workers.count)
        total += arithmetic / _EFFICIENCY + traffic + stage.seconds
    return total


def _product_rate(memory: MemoryPlan, dtype: torch.dtype) -> float:
    workers = memory.workers
    size = 4096 if workers.gpus else 768
    matrix = torch.randn(size, size, dtype=dtype, device=memory.settings.device)
    times = []
    for _ in range(6):
        started = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        times.append(time.perf_counter() - started)
    return float(2 * size**3 / min(times) * max(1, workers.count * workers.gpus))
