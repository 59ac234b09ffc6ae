"""How long a plan will take, by counting its operations."""

import time
from dataclasses import dataclass
from typing import Self

import torch

from raymerge.pipeline.memory_plan import MemoryPlan
from raymerge.pipeline.stages.stage import StageEstimate

# Roughly the share of the matrix-product rate that whole stages reach on a CPU.
_EFFICIENCY = 0.5
_START_SECONDS = 25.0
# A shorter product would mostly time its own launch.
_SECONDS_TO_MEASURE = 0.002
# An eigendecomposition in float64 takes about the time of this many `n³` in float32 products.
_EIGEN_COST = 60
# Bytes a second: of a node's disk, from the host to one GPU, and between a node's workers.
_DISK_RATE, _UPLOAD_RATE, _GPU_LINK_RATE, _CPU_LINK_RATE = 2e9, 10e9, 100e9, 1e9


@dataclass(frozen=True)
class Rates:
    """Of matrix products, in operations a second, for one worker."""

    float32: float
    #: In the precision that the model runs in.
    model: float

    @classmethod
    def measure(cls, memory: MemoryPlan) -> Self:
        return cls(
            *(_product_rate(memory, dtype) for dtype in (torch.float32, memory.settings.dtype))
        )


def estimate_seconds(memory: MemoryPlan, rates: Rates) -> float:
    return _START_SECONDS + sum(stage_seconds(memory, rates, x) for x in memory.estimates)


def stage_seconds(memory: MemoryPlan, rates: Rates, stage: StageEstimate) -> float:
    """Return a stage's time, on the workers that it can use."""
    on_gpu, present = memory.settings.on_gpu, memory.sizes.workers
    workers = min(present, stage.max_workers or present)
    exact = stage.operations + _EIGEN_COST * stage.eigen_operations
    arithmetic = (exact / rates.float32 + stage.model_operations / rates.model) / _EFFICIENCY
    shared = arithmetic + on_gpu * stage.uploads / _UPLOAD_RATE
    exchanges = (workers > 1) * stage.exchanged / (_GPU_LINK_RATE if on_gpu else _CPU_LINK_RATE)
    return shared / workers + stage.disk / _DISK_RATE + exchanges + stage.seconds


def _product_rate(memory: MemoryPlan, dtype: torch.dtype) -> float:
    workers = memory.workers

    def seconds(matrix: torch.Tensor) -> float:
        started = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        return time.perf_counter() - started

    for size in (768, 2048, 8192):
        matrix = torch.randn(size, size, dtype=dtype, device=memory.settings.device)
        if (fastest := min(seconds(matrix) for _ in range(4))) > _SECONDS_TO_MEASURE:
            break
    # This process has a whole GPU, or all the cores.
    share = min(workers.gpus, 1) or 1 / workers.count
    return float(2 * size**3 / fastest * share)
