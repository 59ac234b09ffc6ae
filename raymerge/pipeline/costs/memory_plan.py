"""A plan's needs laid against one machine: each stage's totals, and what doesn't fit."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from raymerge.config.units import gb
from raymerge.evaluation.engines import choose_engine
from raymerge.methods.assembly.transfer import PINNED_BUFFERS, PINNED_BYTES
from raymerge.methods.rules import streams_anchor
from raymerge.methods.sizes import Sizes
from raymerge.models.device import DeviceSettings
from raymerge.models.heads.task_heads import has_head
from raymerge.models.memory import GPU_SHARE, HOST_SHARE, FreeMemory
from raymerge.pipeline.costs.scoring import PROCESS_BYTES, idle_engine_bytes, shared_bytes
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
# Room for what Ray's allocator wastes, and for the page cache.
_STORE_SLACK, _USABLE_MEMORY = 1.1, 0.9


@dataclass(frozen=True)
class Row:
    estimate: MemoryEstimate
    workers: Workers
    #: Of all processes, without the object store.
    host: float
    #: On each GPU, with vLLM's share.
    gpu: float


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
        workers, settings, notice = fit_workers(plan, [machine.node])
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
            room = GPU_SHARE * (workers.gpus * machine.gpu_memory - _CONTEXT_BYTES)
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
        gpu = self.sizes.room - estimate.device - self._engine_room * bool(estimate.engine)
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

    def shortages(self) -> list[str]:
        machine, workers = self.machine, self.workers
        if workers.gpus > machine.gpus:
            return [
                f"A worker takes {workers.gpus:g} GPU, of {machine.gpus}. Lower `resources.gpus`."
            ]
        found = [text for row in self.rows for text in self._shortages_in(row)]
        if self.object_store > machine.shared_memory:
            found.append(
                f"The object store takes {gb(self.object_store)}, and /dev/shm has "
                f"{gb(machine.shared_memory)}. Lower `resources.object_store_gb`, or enlarge "
                "/dev/shm (`--shm-size` in Docker)."
            )
        if self.disk > machine.disk:
            change = (
                ", or use `method: {name: bmm, statistics: data-free}`" if self._keeps_grams else ""
            )
            found.append(
                f"The run takes {gb(self.disk)} of disk, and there are {gb(machine.disk)}. "
                f"Set `store` to a folder on a larger disk{change}."
            )
        return found

    @property
    def _keeps_grams(self) -> bool:
        return any(expert.calibration for expert in self.plan.experts)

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
        vllm = self._engine_room if estimate.engine else 0
        gpu = sharing * (_CONTEXT_BYTES + estimate.device + vllm)
        return Row(estimate, workers, host, gpu)

    @property
    def _engine_room(self) -> float:
        share = self.plan.job.resources.gpu_memory_share * min(self.workers.gpus, 1)
        return share * self.machine.gpu_memory

    def _shortages_in(self, row: Row) -> list[str]:
        machine, estimate, found = self.machine, row.estimate, []
        if estimate.engine > self._engine_room:
            found.append(
                f"{estimate.title}: vLLM needs {gb(estimate.engine)} of a GPU, and its share is "
                f"{gb(self._engine_room)}. Raise `resources.gpu_memory_share` or `resources.gpus`."
            )
        if row.gpu > machine.gpu_memory:
            change = "raise `resources.gpus`" if self.workers.gpus < 1 else estimate.remedy
            found.append(
                f"{estimate.title} takes {gb(row.gpu)} of a GPU, which has "
                f"{gb(machine.gpu_memory)}. To fit, {change}."
            )
        if (total := row.host + self.shared(row)) > machine.memory:
            changes = ["lower `resources.workers`"] if self.workers.count > 1 else []
            if self.plan.job.resources.object_store_gb and estimate.shares_layers:
                changes.append("lower `resources.object_store_gb`")
            if estimate.remedy and not row.workers.gpus:
                changes.append(estimate.remedy)
            found.append(
                f"{estimate.title} takes {gb(total)} of memory, and there are "
                f"{gb(machine.memory)}. "
                f"To fit, {', or '.join([*changes, 'use a larger machine'])}."
            )
        return found


def fit_workers(plan: Plan, nodes: list[Node]) -> tuple[Workers, DeviceSettings, str | None]:
    """Return the workers and their settings, with a notice if the engine is second best."""
    asked = plan.job.resources
    on_gpu = any(node.gpus for node in nodes) if asked.gpus is None else bool(asked.gpus)
    has_bfloat16 = all(node.has_bfloat16 for node in nodes if node.gpus)
    settings, notice = choose_engine(plan.job, plan.layout, on_gpu, has_bfloat16)
    if streams_anchor(plan):
        asked = asked.model_copy(update={"workers": 1})
    return size_workers(asked, nodes, cpu_worker_bytes(plan, settings)), settings, notice


def cpu_worker_bytes(plan: Plan, settings: DeviceSettings) -> float:
    sizes = Sizes(plan, settings)
    parts = (part for stage in stages_of(plan) for part in stage.estimate(sizes).memory)
    return _process_bytes(sizes) + max(x.host + x.device for x in parts)


def _process_bytes(sizes: Sizes) -> float:
    pinned = sizes.settings.on_gpu * PINNED_BUFFERS * PINNED_BYTES
    return PROCESS_BYTES + pinned + idle_engine_bytes(sizes)
