"""A plan's needs laid against one machine: each stage's totals, and what doesn't fit."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from raymerge.config.units import gb
from raymerge.evaluation.engines import choose_engine
from raymerge.evaluation.engines.gpu_shares import GpuShares
from raymerge.methods.assembly.transfer import PINNED_BUFFERS, PINNED_BYTES
from raymerge.methods.rules import streams_anchor
from raymerge.methods.sizes import Sizes
from raymerge.models.checkpoints.checkpoint import setting_of
from raymerge.models.device import DeviceSettings
from raymerge.models.heads.task_heads import has_head
from raymerge.models.memory import GPU_SHARE, HOST_SHARE, FreeMemory
from raymerge.pipeline.costs.scoring import (
    PROCESS_BYTES,
    gpu_scoring_memory,
    idle_engine_bytes,
    shared_bytes,
)
from raymerge.pipeline.solver import stages_of
from raymerge.pipeline.stages.stage import MemoryEstimate, StageEstimate
from raymerge.runtime.machine import OBJECT_STORE_SHARE, Machine
from raymerge.runtime.sizing import Node, Workers, size_workers
from raymerge.runtime.worker import Work
from raymerge.tasks.plan import Plan

# The driver with Tune and BoTorch, Ray's own processes, and Tune's proxies.
_BACKGROUND_BYTES = 1.3e9
# The most of /dev/shm that Ray takes, and a CUDA context.
_SHM_SHARE, _CONTEXT_BYTES = 0.95, 0.6e9
# The weights of a model that is not worth asking a cluster about its GPUs for.
_FITS_ANY_GPU = 4e9
# Room for what Ray's allocator wastes, and for the page cache.
_STORE_SLACK, _USABLE_MEMORY = 1.1, 0.9


@dataclass(frozen=True)
class Row:
    estimate: MemoryEstimate
    workers: Workers
    #: Of all processes, without the object store.
    host: float
    #: What it needs of each GPU, with vLLM's share.
    gpu: float
    #: None unless it scores on a GPU.
    shares: GpuShares | None = None


class Shortage(NamedTuple):
    text: str
    #: What is lacking, as a share of what there is.
    excess: float


@dataclass(frozen=True)
class MemoryPlan:
    plan: Plan
    machine: Machine
    workers: Workers
    settings: DeviceSettings
    #: Says so if the engine is second best.
    notice: str | None
    #: False where this process is the only worker, and reads each layer as it needs it.
    uses_ray: bool = True

    @classmethod
    def of(cls, plan: Plan, machine: Machine) -> Self:
        workers, settings, notice = fit_workers(plan, [machine.node], lambda: machine.gpu_memory)
        return cls(plan, machine, workers, settings, notice)

    @classmethod
    def in_process(cls, plan: Plan, machine: Machine) -> Self:
        on_ray = cls.of(plan, machine)
        return replace(on_ray, workers=replace(on_ray.workers, count=1), uses_ray=False)

    @cached_property
    def sizes(self) -> Sizes:
        workers, machine = self.workers.on_single_gpus(), self.machine
        room = HOST_SHARE * machine.node.memory / workers.count
        if workers.gpus:
            room = _gpu_room(workers.gpus * machine.gpu_memory)
        return Sizes(self.plan, self.settings, workers.count, room)

    @cached_property
    def estimates(self) -> list[StageEstimate]:
        return [stage.estimate(self.sizes) for stage in stages_of(self.plan)]

    @cached_property
    def rows(self) -> list[Row]:
        """The table's rows: one for each title, in the place where it last occurs."""
        parts = [part for estimate in self.estimates for part in estimate.memory]
        return list(map(self._row, {part.title: part for part in reversed(parts)}.values()))[::-1]

    @property
    def stored(self) -> float:
        return sum(estimate.stored for estimate in self.estimates)

    @cached_property
    def object_store(self) -> float:
        """The object store's bytes: Ray's default, or what the layers need and the stages leave."""
        if not self.uses_ray:
            return 0
        if asked := self.plan.job.resources.object_store_gb:
            return asked * 1e9
        machine = self.machine
        spare = _USABLE_MEMORY * machine.memory - max(row.host for row in self.rows)
        wanted = max(OBJECT_STORE_SHARE * machine.memory, _STORE_SLACK * shared_bytes(self.sizes))
        return max(min(wanted, spare, _SHM_SHARE * machine.shared_memory), 0.1e9)

    @property
    def object_store_for_ray(self) -> int | None:
        """The size to ask Ray for, or None to leave it to Ray, which sees other programs' use."""
        outgrows = shared_bytes(self.sizes) > OBJECT_STORE_SHARE * self.machine.memory
        is_set = self.plan.job.resources.object_store_gb or outgrows
        return int(self.object_store) if is_set else None

    def shared(self, row: Row) -> float:
        estimate = row.estimate
        used = shared_bytes(self.sizes) if estimate.shares_layers else estimate.left_in_store
        return min(used, self.object_store)

    def kept(self, row: Row) -> FreeMemory:
        """Return what each worker keeps beyond its needs, on its GPU and on the host."""
        estimate, machine, count = row.estimate, self.machine, row.workers.count
        free = max(machine.memory - row.host - self.shared(row), 0) / count
        host = min(HOST_SHARE * machine.node.memory / count - estimate.host, free)
        if not row.workers.gpus:
            return FreeMemory(
                None, max(min(host, self.sizes.room - estimate.device, estimate.kept), 0)
            )
        gpu = row.shares.spare if row.shares else self.sizes.room - estimate.device
        # What trials share is on the host already.
        return FreeMemory(max(gpu, 0), max(host, 0) * bool(estimate.spills)).split(estimate.kept)[0]

    def totals(self, row: Row) -> tuple[float, float]:
        """Return what a stage takes of each GPU and in all processes, with what it keeps."""
        kept = self.kept(row)
        return row.gpu + (kept.gpu or 0), row.host + row.workers.count * kept.host

    @property
    def scratch(self) -> float:
        """The bytes that workers write to scratch files, for want of memory."""
        lacking = (x.workers.count * (x.estimate.spills - self.kept(x).total) for x in self.rows)
        return max(0, *lacking)

    @property
    def spilled(self) -> float:
        """The bytes that Ray spills, which are all the layers once some of them don't fit."""
        total = shared_bytes(self.sizes)
        return total if self.uses_ray and total > self.object_store else 0

    @property
    def peak_memory(self) -> float:
        return max(self.totals(row)[1] + self.shared(row) for row in self.rows)

    @property
    def disk(self) -> float:
        return self.stored + self.spilled + self.scratch + self.exported

    @property
    def exported(self) -> float:
        """The bytes of `model/`, which has a whole model for each of several classifiers."""
        plan, asked = self.plan, self.plan.job.export.classifiers
        heads = sum(has_head(expert.checkpoint) for expert in plan.experts)
        is_each = not plan.layout.is_whole and (heads > 1 if asked is None else asked)
        return self.sizes.model * (1 + heads * is_each)

    def shortages(self) -> list[Shortage]:
        return [
            Shortage(text.format(gb(needed), gb(present)), (needed - present) / max(present, 1))
            for text, needed, present in self._demands()
            if needed > present
        ]

    def _demands(self) -> Iterator[tuple[str, float, float]]:
        """Yield what is said of each demand that isn't met, its bytes, and the bytes present."""
        machine, workers = self.machine, self.workers
        if workers.gpus > machine.gpus:
            yield f"A worker takes {workers.gpus:g} GPU, of {machine.gpus}.", math.inf, 1
            return
        for row in self.rows:
            title, scoring = row.estimate.title, row.estimate.scoring
            if row.shares and scoring:
                text = "vLLM needs {} of a GPU, and its share is {}."
                yield text, scoring.least_engine, row.shares.engine
            yield f"{title} takes {{}} of a GPU, which has {{}}.", row.gpu, machine.gpu_memory
            total = row.host + self.shared(row)
            yield f"{title} takes {{}} of memory, and there are {{}}.", total, machine.memory
        text = "The object store takes {}, and /dev/shm has {} (`--shm-size` in Docker)."
        yield text, self.object_store, machine.shared_memory
        text = "The run takes {} of disk, and there are {} (`store` names the folder)."
        yield text, self.disk, machine.disk

    def _row(self, estimate: MemoryEstimate) -> Row:
        alive = self.workers if estimate.work == Work.ENGINE else self.workers.on_single_gpus()
        workers = replace(alive, count=min(alive.count, estimate.max_workers or alive.count))
        each = estimate.host + (0 if workers.gpus else estimate.device)
        # Workers that a stage leaves idle keep their processes.
        host = _BACKGROUND_BYTES + estimate.driver + alive.count * _process_bytes(self.sizes)
        host += workers.count * each
        if not workers.gpus:
            return Row(estimate, workers, host, 0)
        sharing = min(workers.count, max(1, int(1 / workers.gpus)))
        shares, part = None, min(workers.gpus, 1) * self.machine.gpu_memory
        if estimate.scoring:
            asked = self.plan.job.resources.gpu_memory_share
            shares = estimate.scoring.shares(self.sizes.room, part, asked and asked * part)
        gpu = sharing * (_CONTEXT_BYTES + (shares.peak if shares else estimate.device))
        return Row(estimate, workers, host, gpu, shares)


def fit_workers(
    plan: Plan, nodes: list[Node], gpu_memory: Callable[[], float]
) -> tuple[Workers, DeviceSettings, str | None]:
    """Return the workers and their settings, with a notice if the engine is second best."""
    asked = plan.job.resources
    on_gpu = any(node.gpus for node in nodes) if asked.gpus is None else bool(asked.gpus)
    has_bfloat16 = all(node.has_bfloat16 for node in nodes if node.gpus)
    settings, notice = choose_engine(plan.job, plan.layout, on_gpu, has_bfloat16)
    most = max((node.gpus for node in nodes), default=0)
    is_large = plan.layout.parameter_count * settings.dtype.itemsize > _FITS_ANY_GPU
    if asked.gpus is None and most > 1 and settings.uses_vllm and is_large:
        settings = _spanning(plan, settings, most, gpu_memory())
        asked = asked.model_copy(update={"gpus": settings.shards})
    if streams_anchor(plan):
        asked = asked.model_copy(update={"workers": 1})
    return size_workers(asked, nodes, cpu_worker_bytes(plan, settings)), settings, notice


def _spanning(plan: Plan, settings: DeviceSettings, most: int, each: float) -> DeviceSettings:
    """Return settings with the fewest GPUs that hold an engine, or else the most possible."""
    # vLLM gives each GPU as many attention heads.
    heads = setting_of(plan.model_config, "num_attention_heads") or 1
    for count in (2**power for power in range(most.bit_length()) if heads % 2**power == 0):
        memory = gpu_scoring_memory(Sizes(plan, settings := replace(settings, shards=count)))
        if memory and memory.least_engine + memory.assembly <= _gpu_room(each):
            break
    return settings


def _gpu_room(gpu_bytes: float) -> float:
    return GPU_SHARE * (gpu_bytes - _CONTEXT_BYTES)


def cpu_worker_bytes(plan: Plan, settings: DeviceSettings) -> float:
    sizes = Sizes(plan, settings)
    parts = (part for stage in stages_of(plan) for part in stage.estimate(sizes).memory)
    return _process_bytes(sizes) + max(x.host + x.device for x in parts)


def _process_bytes(sizes: Sizes) -> float:
    pinned = sizes.settings.on_gpu * PINNED_BUFFERS * PINNED_BYTES
    return PROCESS_BYTES + pinned + idle_engine_bytes(sizes)
