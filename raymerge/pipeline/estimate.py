"""How long a plan will take, by counting its operations."""

import time
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import torch

from raymerge.methods.sizes import Sizes
from raymerge.models.device import DeviceSettings, accelerator
from raymerge.pipeline.stages.stage import StageEstimate
from raymerge.runtime.sizing import Workers

# Roughly the share of the matrix-product rate that whole stages reach on a CPU.
_EFFICIENCY = 0.5
#: What precedes the first stage and follows the last: imports, and the start and the end of Ray.
START_SECONDS, END_SECONDS = 25.0, 4.0
# For GPUs that this process can't time, as on a cluster's head. An A100 is about this fast.
_USUAL_GPU_RATES = 17e12, 200e12
# A shorter product would mostly time its own launch.
_SECONDS_TO_MEASURE = 0.002
# The fastest product counts, and a few might all fall in another process's burst of work.
_SECONDS_OF_PRODUCTS = 0.2
# An eigendecomposition in float64 takes about the time of this many `n³` in float32 products.
_CPU_EIGEN_COST, _GPU_EIGEN_COST = 15, 60
# Bytes a second: of a node's disk, from the host to one GPU, and between a node's workers.
_DISK_RATE, _UPLOAD_RATE, _GPU_LINK_RATE, _CPU_LINK_RATE = 2e9, 10e9, 100e9, 1e9


@dataclass(frozen=True)
class Rates:
    """Of matrix products, in operations a second, for one worker."""

    float32: float
    #: In the precision that the model runs in.
    model: float

    @classmethod
    def measure(cls, settings: DeviceSettings, workers: Workers) -> Self:
        if settings.on_gpu and not accelerator().is_available():
            return cls(*_USUAL_GPU_RATES)
        # This process has a whole GPU, or all the cores.
        share = min(workers.gpus, 1) or 1 / workers.count
        dtypes = torch.float32, settings.dtype
        return cls(*(share * _product_rate(settings.device, dtype) for dtype in dtypes))

    def with_scoring(self, rate: float | None) -> Self:
        """Return the rates that give the pace at which rows were really scored."""
        return replace(self, model=rate / _EFFICIENCY) if rate else self


def stage_seconds(sizes: Sizes, rates: Rates, stage: StageEstimate) -> float:
    """Return a stage's time, on the workers that it can use."""
    on_gpu, present = sizes.settings.on_gpu, sizes.workers
    workers = min(present, stage.max_workers or present)
    eigen_cost = _GPU_EIGEN_COST if on_gpu else _CPU_EIGEN_COST
    exact = stage.operations + eigen_cost * stage.eigen_operations
    arithmetic = (exact / rates.float32 + stage.model_operations / rates.model) / _EFFICIENCY
    shared = arithmetic + on_gpu * stage.uploads / _UPLOAD_RATE
    exchanges = (workers > 1) * stage.exchanged / (_GPU_LINK_RATE if on_gpu else _CPU_LINK_RATE)
    return shared / workers + stage.disk / _DISK_RATE + exchanges + stage.seconds


@cache
def _product_rate(device: torch.device, dtype: torch.dtype) -> float:
    def seconds(matrix: torch.Tensor) -> float:
        started = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        return time.perf_counter() - started

    for size in (768, 2048, 8192):
        matrix, times = torch.randn(size, size, dtype=dtype, device=device), list[float]()
        while len(times) < 2 or sum(times) < _SECONDS_OF_PRODUCTS:
            times.append(seconds(matrix))
        if min(times) > _SECONDS_TO_MEASURE:
            break
    return 2 * size**3 / min(times)
