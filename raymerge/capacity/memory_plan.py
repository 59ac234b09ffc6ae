"""A plan's needs laid against one machine: each stage's totals, and what doesn't fit."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from raymerge.capacity.machine import Machine
from raymerge.capacity.needs import Need, Needs, cpu_worker_bytes
from raymerge.engines import choose_engine
from raymerge.engines.protocol import EngineSettings
from raymerge.plan import Plan
from raymerge.sizing import Node, Workers, size_workers
from raymerge.units import gb

# The driver with Tune and BoTorch, Ray's own processes, and a worker that waits for a task.
_BACKGROUND_BYTES = 1.1e9
# What Ray gives its object store when it isn't told, and the most of /dev/shm that it takes.
_RAY_SHARE, _SHM_SHARE = 0.3, 0.95
# Room for what Ray's allocator wastes, and for the page cache.
_STORE_SLACK, _USABLE_MEMORY = 1.1, 0.9


@dataclass(frozen=True)
class Stage:
    need: Need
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
    settings: EngineSettings
    #: Says so if the engine is second best.
    notice: str | None
    needs: Needs

    @classmethod
    def of(cls, plan: Plan, machine: Machine) -> Self:
        node = Node(machine.cpus, machine.gpus, int((1 - _RAY_SHARE) * machine.memory))
        workers, settings, notice = fit_workers(plan, [node])
        return cls(plan, machine, workers, settings, notice, Needs(plan, settings))

    @cached_property
    def stages(self) -> list[Stage]:
        return list(map(self._stage, self.needs.stages()))

    @cached_property
    def object_store(self) -> float:
        """Ray's usual size, or as much more as the layers need and the stages leave."""
        if asked := self.plan.job.resources.object_store_gb:
            return asked * 1e9
        machine = self.machine
        spare = _USABLE_MEMORY * machine.memory - max(stage.host for stage in self.stages)
        wanted = max(_RAY_SHARE * machine.memory, _STORE_SLACK * self.needs.shared_bytes())
        return max(min(wanted, spare, _SHM_SHARE * machine.shared_memory), 0.1e9)

    @property
    def object_store_for_ray(self) -> int | None:
        """None leaves it to Ray, which knows what other programs are using."""
        outgrows = self.needs.shared_bytes() > _RAY_SHARE * self.machine.memory
        is_set = self.plan.job.resources.object_store_gb or outgrows
        return int(self.object_store) if is_set else None

    def shared(self, stage: Stage) -> float:
        return min(stage.need.shared, self.object_store)

    @property
    def spilled(self) -> float:
        """Once some layers don't fit, each in turn is written out to make way for another."""
        total = self.needs.shared_bytes()
        return total if total > self.object_store else 0

    @property
    def peak_memory(self) -> float:
        return max(stage.host + self.shared(stage) for stage in self.stages)

    @property
    def disk(self) -> float:
        return self.needs.store_bytes() + self.spilled + self.needs.model_bytes()

    def shortages(self) -> list[str]:
        machine, workers = self.machine, self.workers
        if workers.gpus > machine.gpus:
            return [
                f"A worker takes {workers.gpus:g} GPU, of {machine.gpus}. Lower `resources.gpus`."
            ]
        found = [text for stage in self.stages for text in self._shortages_in(stage)]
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

    def _stage(self, need: Need) -> Stage:
        workers = self.workers if need.scores else self.workers.on_single_gpus()
        if need.is_one_process:
            workers = Workers(1, workers.cpus, workers.gpus)
        each = need.host + (0 if workers.gpus else need.device)
        host = _BACKGROUND_BYTES + need.driver + workers.count * each
        if not workers.gpus:
            return Stage(need, workers, host, 0)
        sharing = min(workers.count, max(1, int(1 / workers.gpus)))
        vllm = self._engine_room if need.engine else 0
        return Stage(need, workers, host, sharing * (need.device + vllm))

    @property
    def _engine_room(self) -> float:
        share = self.plan.job.resources.gpu_memory_share * min(self.workers.gpus, 1)
        return share * self.machine.gpu_memory

    def _shortages_in(self, stage: Stage) -> list[str]:
        machine, need, found = self.machine, stage.need, []
        if need.engine > self._engine_room:
            found.append(
                f"{need.stage}: vLLM needs {gb(need.engine)} of a GPU, and its share is "
                f"{gb(self._engine_room)}. Raise `resources.gpu_memory_share` or `resources.gpus`."
            )
        if stage.gpu > machine.gpu_memory:
            change = "raise `resources.gpus`" if self.workers.gpus < 1 else need.remedy
            found.append(
                f"{need.stage} takes {gb(stage.gpu)} of a GPU, which has "
                f"{gb(machine.gpu_memory)}. To fit, {change}."
            )
        if (total := stage.host + self.shared(stage)) > machine.memory:
            changes = ["lower `resources.workers`"] if stage.workers.count > 1 else []
            if self.plan.job.resources.object_store_gb and need.shared:
                changes.append("lower `resources.object_store_gb`")
            if need.remedy and not stage.workers.gpus:
                changes.append(need.remedy)
            found.append(
                f"{need.stage} takes {gb(total)} of memory, and there are {gb(machine.memory)}. "
                f"To fit, {', or '.join([*changes, 'use a larger machine'])}."
            )
        return found


def fit_workers(plan: Plan, nodes: list[Node]) -> tuple[Workers, EngineSettings, str | None]:
    """With a notice if the engine is second best."""
    asked = plan.job.resources
    on_gpu = any(node.gpus for node in nodes) if asked.gpus is None else bool(asked.gpus)
    settings, notice = choose_engine(plan.job, plan.layout, on_gpu)
    return size_workers(asked, nodes, cpu_worker_bytes(plan, settings)), settings, notice
