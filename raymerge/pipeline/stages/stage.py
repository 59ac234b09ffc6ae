"""The interface of a stage: its one description, from which plans, timings and runs follow."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from raymerge.evaluation.engines.gpu_shares import ScoringMemory
from raymerge.methods.sizes import Sizes
from raymerge.pipeline.context import Context, State
from raymerge.runtime.worker import Work
from raymerge.tasks.plan import Plan

#: The smoke run takes each step twice, since the second time finds other faults than the first.
SMOKE_STEPS = 2


@dataclass(frozen=True)
class MemoryEstimate:
    """The bytes that one worker takes for a part of a stage, besides Python and its libraries."""

    title: str
    host: float
    #: On the worker's GPU. Without a GPU, this is host memory too.
    device: float
    work: Work = Work.MODEL
    #: How a GPU is divided, where the stage scores on one. `device` is then not used.
    scoring: ScoringMemory | None = None
    #: Whether the layers are in the object store meanwhile.
    shares_layers: bool = False
    #: Held once, and not by each worker.
    driver: float = 0
    max_workers: int | None = None
    #: What it keeps besides, as far as there is room: on its GPU, and then on the host.
    kept: float = 0
    #: The part of that which goes to a scratch file where there is no room.
    spills: float = 0
    #: What an earlier stage put in the object store, which never gives its pages back.
    left_in_store: float = 0


@dataclass(frozen=True)
class StageEstimate:
    memory: Sequence[MemoryEstimate] = ()
    #: The most workers that share what follows. The others wait.
    max_workers: int | None = None
    #: Operations in float32, and in the precision that the model runs in.
    operations: float = 0
    model_operations: float = 0
    #: The operations of the engine, whose pace a run measures apart from the others'.
    scoring_operations: float = 0
    #: The operations of eigendecompositions, which run at a small share of a product's rate.
    eigen_operations: float = 0
    #: The bytes that it leaves in the store, and those that it reads from disk and writes to it.
    stored: float = 0
    disk: float = 0
    #: The bytes that go from the host to a GPU, over all workers.
    uploads: float = 0
    #: The bytes that each worker of a group exchanges with the others.
    exchanged: float = 0
    #: Scoring that the stage leaves out if its time has gone by then.
    optional_operations: float = 0
    #: Time that it takes whatever the hardware.
    seconds: float = 0


class Stage(ABC):
    #: Whether it fits its work to the time that is left. If not, it is given up when that is gone.
    paces_itself = False

    @cached_property
    def id(self) -> str:
        return type(self).__module__.rpartition(".")[2]

    def applies(self, plan: Plan) -> bool:
        return True

    def estimate(self, sizes: Sizes) -> StageEstimate:
        return StageEstimate()

    def cut(self, plan: Plan) -> str | None:
        """Return what the report says if the budget has no time for this stage.

        None means that no run can do without it, so the earlier stages leave it its time.
        """
        return None

    def shrink(self, plan: Plan) -> Plan:
        """Return the plan with this stage as small as `--smoke` can make it."""
        return plan

    @abstractmethod
    def run(self, context: Context, state: State) -> State: ...


def with_job(plan: Plan, section: str, **changes: Any) -> Plan:
    """Return the plan with these keys changed in one section of its job."""
    changed = getattr(plan.job, section).model_copy(update=changes)
    return replace(plan, job=plan.job.model_copy(update={section: changed}))
