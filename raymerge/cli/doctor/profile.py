"""Each stage's seconds, peak memory and share of the device's matrix-product rate."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from raymerge.config.units import gb
from raymerge.models.device import accelerator
from raymerge.pipeline.context import Context
from raymerge.pipeline.estimate import Rates
from raymerge.pipeline.memory_plan import MemoryPlan
from raymerge.pipeline.stages import stages_of
from raymerge.report.progress import Progress
from raymerge.runtime.machine import Machine

_SECONDS_BETWEEN_SAMPLES = 0.05


class StageProfile(Progress):
    def __init__(self, on_gpu: bool) -> None:
        super().__init__()
        self._watch = _gpu_peak if on_gpu else _process_peak
        self._peaks: dict[str, list[int]] = defaultdict(list)

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        with super().timing(stage), self._watch(self._peaks[stage]):
            yield

    def table(self, context: Context, machine: Machine) -> str:
        memory = MemoryPlan.of(context.plan, machine)
        rates = Rates.measure(memory)
        lines = [f"float32 products run at {rates.float32 / 1e12:.2f} TFLOP/s"]
        lines.append(f"  {'Stage':<16}{'Seconds':>9}{'Peak':>10}{'Of the rate':>13}")
        for id_, stage in {stage.id: stage for stage in stages_of(context.plan)}.items():
            estimate, seconds = stage.estimate(memory.sizes), self.stage_seconds[id_]
            ideal = estimate.operations / rates.float32 + estimate.model_operations / rates.model
            share = f"{ideal / seconds:.1%}" if ideal else "-"
            lines.append(f"  {id_:<16}{seconds:>9.1f}{gb(max(self._peaks[id_])):>10}{share:>13}")
        return "\n".join(lines)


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
