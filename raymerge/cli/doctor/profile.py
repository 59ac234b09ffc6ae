"""Each stage's seconds, peak memory, bytes moved and share of the device's matrix-product rate."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

from raymerge.config.units import gb
from raymerge.models.device import accelerator
from raymerge.pipeline.context import Context
from raymerge.pipeline.costs.memory_plan import MemoryPlan
from raymerge.pipeline.costs.rates import product_rate
from raymerge.pipeline.solver import stages_of
from raymerge.report.progress import Progress
from raymerge.runtime.machine import Machine
from raymerge.storage.counts import Counted, counting

_SECONDS_BETWEEN_SAMPLES = 0.05


class StageProfile(Progress):
    def __init__(self, on_gpu: bool) -> None:
        super().__init__()
        self._watch = _gpu_peak if on_gpu else _process_peak
        self.peaks: dict[str, list[int]] = defaultdict(list)
        self.counts: dict[str, Counter[Counted]] = defaultdict(Counter)

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        with super().timing(stage), self._watch(self.peaks[stage]), counting(self.counts[stage]):
            yield

    def table(self, context: Context, machine: Machine, total: Counter[Counted]) -> str:
        memory = MemoryPlan.of(context.plan, machine)
        dtypes = torch.float32, memory.settings.dtype
        float32, model = (product_rate(memory.settings.device, dtype) for dtype in dtypes)
        lines = [f"float32 products run at {float32 / 1e12:.2f} TFLOP/s"]
        rows = [
            ["Stage", "Seconds", "Peak", "Of the rate", "Read", "Written", "Uploaded", "Factored"]
        ]
        for stage in stages_of(context.plan):
            id_ = stage.id
            estimate, seconds = stage.estimate(memory.sizes), self.stage_seconds[id_]
            scoring = estimate.scoring_operations + estimate.optional_operations
            ideal = estimate.operations / float32 + (estimate.model_operations + scoring) / model
            share = f"{ideal / seconds:.1%}" if ideal else "-"
            moved = _in_models(self.counts[id_], memory.sizes.model)
            rows.append([id_, f"{seconds:.1f}", gb(max(self.peaks[id_])), share, *moved])
        # With the check, and the hashes of the checkpoints.
        rows.append(["All", "", "", "", *_in_models(total, memory.sizes.model)])
        lines += [f"  {first:<16}" + "".join(f"{x:>12}" for x in rest) for first, *rest in rows]
        lines.append(f"  Bytes are in models of {gb(memory.sizes.model)}.")
        return "\n".join(lines)


def _in_models(counts: Counter[Counted], model_bytes: float) -> list[str]:
    moved = (counts["read"], counts["written"], counts["uploaded"])
    return [*(f"{size / model_bytes:.1f}" for size in moved), str(counts["factorisations"])]


@contextmanager
def _gpu_peak(samples: list[int]) -> Iterator[None]:
    accelerator().reset_peak_memory_stats()
    yield
    accelerator().current_stream().synchronize()
    samples.append(accelerator().max_memory_allocated())


@contextmanager
def _process_peak(samples: list[int]) -> Iterator[None]:
    process, ended = psutil.Process(), threading.Event()

    def sample() -> None:
        while not ended.wait(_SECONDS_BETWEEN_SAMPLES):
            samples.append(process.memory_info().rss)

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
        samples.append(process.memory_info().rss)
