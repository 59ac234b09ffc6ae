"""The device, the precision and the engine that a run's models use."""

import gc
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

#: The torch device type of a worker that has a GPU.
ACCELERATOR = "cuda"
# Several of a scheduler's turns, so that other programs' share of a core shows.
_SECONDS_TO_SAMPLE = 0.05


@dataclass(frozen=True)
class DeviceSettings:
    engine: str
    precision: str
    on_gpu: bool
    #: The devices that one engine's weights are split over.
    shards: int = 1
    #: False on GPUs before Ampere, such as the T4.
    has_bfloat16: bool = True
    #: A worker sets these two from its GPU's free memory: vLLM's share of the whole GPU, and the
    #: most tokens that transformers has room for at once.
    engine_share: float | None = None
    most_tokens: float = math.inf

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.precision)
        return dtype

    @property
    def mixes_precision(self) -> bool:
        """Whether passes with gradients compute in bfloat16, and not in float32."""
        return self.precision != "float32" and self.has_bfloat16

    @property
    def device(self) -> torch.device:
        return torch.device(ACCELERATOR if self.on_gpu else "cpu")

    @property
    def token_budget(self) -> int:
        """Return the most tokens in a scoring batch. On a CPU, larger batches are slower."""
        return int(min(16384 if self.on_gpu else 512, self.most_tokens / 4))

    @property
    def cached_tokens(self) -> int:
        """Return the most tokens, replies included, in a batch's KV cache on transformers."""
        return int(min(65536 if self.on_gpu else 16384, self.most_tokens))

    @property
    def training_tokens(self) -> int:
        """Return the most tokens in a training batch, whose activations are all kept."""
        return 2048 if self.on_gpu else 768

    @property
    def uses_vllm(self) -> bool:
        return self.engine == "vllm"

    def clock(self) -> float:
        """Return the time once the device's queued work has ended."""
        if self.on_gpu:
            accelerator().current_stream().synchronize()
        return time.perf_counter()

    def present_speed(self) -> float:
        """Return the matrix products a second that one thread gets now, with others running."""
        side, threads = (4096, 1) if self.on_gpu else (384, torch.get_num_threads())
        matrix, count, started = torch.ones(side, side, device=self.device), 0, self.clock()
        while (seconds := self.clock() - started) < _SECONDS_TO_SAMPLE:
            torch.mm(matrix, matrix)
            count += 1
        return count / seconds / threads


def accelerator() -> Any:
    """Return the accelerator's torch module, such as `torch.cuda`."""
    return torch.get_device_module(ACCELERATOR)


def release_gpu_memory(settings: DeviceSettings) -> None:
    """Give back what torch has cached, since vLLM goes by what the device has free."""
    if settings.on_gpu:
        gc.collect()
        accelerator().empty_cache()


@contextmanager
def exact_tf32(factors: torch.Tensor) -> Iterator[None]:
    """Allow TF32 products in the block if the factors are 16-bit, since TF32 holds them exactly."""
    earlier = torch.get_float32_matmul_precision()
    is_exact = factors.device.type != "cpu" and factors.dtype.itemsize == 2
    torch.set_float32_matmul_precision("high" if is_exact else earlier)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(earlier)


def gpus_have_bfloat16() -> bool:
    """Whether none of this machine's GPUs is older than Ampere."""
    gpus = range(accelerator().device_count())
    return all(accelerator().get_device_properties(gpu).major >= 8 for gpu in gpus)


def cpu_has_bfloat16() -> bool:
    # Without these instructions bfloat16 is emulated, and several times slower than float32.
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())
