"""How long a plan will take, by counting its operations."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from statistics import median_low
from typing import Self

import torch

from raymerge.methods.sizes import Sizes, gram_widths
from raymerge.models.device import DeviceSettings, accelerator
from raymerge.models.layout.layers import Layout
from raymerge.pipeline.stages.stage import StageEstimate
from raymerge.runtime.sizing import Workers

# Roughly the shares that whole stages reach on a CPU: of the matrix-product rate, and of a layer's.
_EFFICIENCY, _LAYER_EFFICIENCY = 0.5, 0.6
#: What follows the last stage: the report, and the end of Ray.
END_SECONDS = 4.0
# For GPUs that this process can't time, as on a cluster's head. An A100 is about this fast.
_USUAL_GPU_RATES = 17e12, 200e12
# A shorter product would mostly time its own launch.
_SECONDS_TO_MEASURE = 0.002
# The fastest turn counts, and a few might all fall in another process's burst of work.
_SECONDS_OF_TURNS = 0.2
# A wider layer runs at about this one's rate, and would take seconds to time on a CPU.
_WIDEST_TIMED, _TIMED_ROW_TOKENS = 2048, 32
# An eigendecomposition in float64 takes about the time of this many `n³` in float32 products.
_CPU_EIGEN_COST, _GPU_EIGEN_COST = 15, 60
# Bytes a second: of a node's disk, from the host to one GPU, and between a node's workers.
_DISK_RATE, _UPLOAD_RATE, _GPU_LINK_RATE, _CPU_LINK_RATE = 2e9, 10e9, 100e9, 1e9


@dataclass(frozen=True)
class Rates:
    """Of matrix products, in operations a second, for one worker."""

    float32: float
    #: In the precision that the model runs in, or the rate that would give its measured pace.
    model: float
    #: The counted operations a second at which the engine has really scored rows, if it has.
    scoring: float | None = None

    @classmethod
    def measure(cls, layout: Layout, settings: DeviceSettings, workers: Workers) -> Self:
        if settings.on_gpu and not accelerator().is_available():
            return cls(*_USUAL_GPU_RATES)
        # This process has a whole GPU, or all the cores.
        share = min(workers.gpus, 1) or 1 / workers.count
        tokens = settings.token_budget * (1 if workers.gpus else workers.count)
        width = min(median_low(gram_widths(layout, "activations")), _WIDEST_TIMED)
        layer = _layer_rate(settings.device, settings.dtype, width, tokens)
        float32 = product_rate(settings.device, torch.float32)
        if settings.on_gpu:
            # torch would keep what the timing took, and an engine is about to need this GPU.
            accelerator().empty_cache()
        return cls(share * float32, share * layer * _LAYER_EFFICIENCY / _EFFICIENCY)

    def with_scoring(self, rate: float, generates: bool) -> Self:
        """Return the rates of a worker that has scored rows at this pace.

        A classifier scores by the forward pass that it trains with. A generator mostly decodes.
        """
        return replace(self, scoring=rate, model=self.model if generates else rate / _EFFICIENCY)


def stage_seconds(sizes: Sizes, rates: Rates, stage: StageEstimate) -> float:
    """Return a stage's time, on the workers that it can use."""
    on_gpu, present = sizes.settings.on_gpu, sizes.workers
    workers = min(present, stage.max_workers or present)
    eigen_cost = _GPU_EIGEN_COST if on_gpu else _CPU_EIGEN_COST
    exact = stage.operations + eigen_cost * stage.eigen_operations
    arithmetic = (exact / rates.float32 + stage.model_operations / rates.model) / _EFFICIENCY
    scoring = stage.scoring_operations + stage.optional_operations
    arithmetic += scoring / (rates.scoring or _EFFICIENCY * rates.model)
    shared = arithmetic + on_gpu * stage.uploads / _UPLOAD_RATE
    exchanges = (workers > 1) * stage.exchanged / (_GPU_LINK_RATE if on_gpu else _CPU_LINK_RATE)
    return shared / workers + stage.disk / _DISK_RATE + exchanges + stage.seconds


@cache
def product_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Return the operations a second of this process's large matrix products."""
    for size in (768, 2048, 8192):
        matrix = torch.randn(size, size, dtype=dtype, device=device)
        if (seconds := _least_seconds(partial(torch.mm, matrix, matrix))) > _SECONDS_TO_MEASURE:
            break
    return 2 * size**3 / seconds


@cache
@torch.no_grad()
def _layer_rate(device: torch.device, dtype: torch.dtype, width: int, tokens: int) -> float:
    """Time a transformer layer of this width.

    Matrix units, such as AMX and tensor cores, speed up its products and nothing between them, so
    the products' rate alone would promise a narrow model several times its speed.
    """
    heads = math.gcd(width, 16)
    layer = torch.nn.TransformerEncoderLayer(
        width, heads, 4 * width, 0, "gelu", batch_first=True, device=device, dtype=dtype
    )
    shape = tokens // _TIMED_ROW_TOKENS, _TIMED_ROW_TOKENS, width
    rows = torch.randn(shape, device=device, dtype=dtype)
    weights = sum(each.numel() for each in layer.parameters())
    return 2 * weights * tokens / _least_seconds(partial(layer, rows))


def _least_seconds(work: Callable[[], torch.Tensor]) -> float:
    times = list[float]()
    while len(times) < 2 or sum(times) < _SECONDS_OF_TURNS:
        started = time.perf_counter()
        # Reading an entry waits for the device.
        float(work().flatten()[0])
        times.append(time.perf_counter() - started)
    return min(times)
