"""Following a group of workers through the polish, and keeping what it makes in the store."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

from raymerge.methods.assembly.assembler import Assembler
from raymerge.methods.assembly.candidate import Candidate
from raymerge.methods.linalg.factor_cache import FactorCache
from raymerge.methods.sizes import Sizes
from raymerge.methods.two_sided.whitening import unit_whiteners
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.pipeline.context import Context
from raymerge.pipeline.costs.polish import max_workers, training_memory
from raymerge.runtime.executor import GroupWork
from raymerge.runtime.worker import Worker
from raymerge.storage import paths
from raymerge.storage.remote.bucket import StoragePath
from raymerge.storage.store.artifacts import Artifact, Store, digest
from raymerge.storage.store.holds import Hold
from raymerge.training.distiller import Checkpoints, Deadline, Distiller
from raymerge.training.group import Group, Step
from raymerge.training.parallel import TrainingMemory
from raymerge.training.training_state import SavedStep

log = logging.getLogger(__name__)
_TIMED_STEPS = 2
# The margin is for small losses, which differ many times over from one step's rows to the next.
_DIVERGED_FACTOR, _DIVERGED_MARGIN, _LEAST_RATE_FACTOR = 2, 1, 1 / 64


@dataclass(frozen=True)
class Places:
    """Where the store keeps one polish."""

    store: Store
    hold: Hold
    key: tuple[object, ...]
    steps: int

    @property
    def checkpoints(self) -> Artifact:
        return self.store.artifact("polish-checkpoints", self.model(self.steps).key)

    @property
    def _rate_key(self) -> str:
        return digest(self.checkpoints.key, "rate")

    def model(self, done: int) -> Artifact:
        return self.store.artifact("polished", *self.key, *[done] * (done < self.steps))

    def folder(self, done: int) -> StoragePath:
        return self.model(done).folder

    def held(self, done: int) -> Artifact:
        """Return the model after this many steps, which `store --clean` spares from now on."""
        self.hold.add([self.model(done).name])
        return self.model(done)

    def has(self, done: int) -> bool:
        folder = self.held(done).folder
        is_there = paths.size_of(folder / paths.MODEL_MARK) is not None
        return is_there and Checkpoint(paths.readable_model(folder)).is_whole()

    def latest(self) -> SavedStep | None:
        recorded = self.store.recall("steps", self.checkpoints.key)
        saved = SavedStep(self.checkpoints, *recorded) if recorded else None
        return saved if saved and all(map(self.checkpoints.has, saved.files)) else None

    def resumable(self, distiller: Distiller) -> SavedStep | None:
        """Return the latest checkpoint, unless a job with a later end has left it."""
        latest = self.latest()
        return latest if latest and latest.step <= distiller.last_step else None

    def slowed(self, distiller: Distiller) -> Distiller:
        """Return the distiller at the rate that any attempts which diverged have left it."""
        factor = self.store.recall("steps", self._rate_key)
        return replace(distiller, rate_factor=factor or distiller.rate_factor)

    def slow_down(self, distiller: Distiller) -> None:
        self.checkpoints.remove()
        self.store.remember("steps", self._rate_key, distiller.rate_factor / 4)


def seconds_allowed(context: Context, reserve: float) -> float:
    may_stop = context.plan.polish and context.plan.polish.keep == "if-better"
    return context.budget.seconds_to_overrun - reserve if may_stop else math.inf


def as_stopped(context: Context, distiller: Distiller, places: Places) -> Distiller:
    """Return the distiller that ends where the budget has stopped this polish, if it has."""
    key, step = context.journal.choices.get("stop_at", (None, None))
    is_stopped = key == places.checkpoints.key and step < distiller.last_step
    return replace(distiller, stop_at=step) if is_stopped else distiller


def time_steps(context: Context, distiller: Distiller, start: Candidate) -> tuple[float, float]:
    """Return the seconds that precede the first step, and those of a mean one, from a few."""
    plan, started, times, sizes = context.plan, time.monotonic(), list[float](), list[float]()
    sides = partial(unit_whiteners, distiller)
    probe = replace(distiller, whiteners=sides, steps=10**6, stop_at=None)
    unsaved = Checkpoints(context.store.artifact("polish-checkpoints", "timing"), math.inf)
    memory = training_memory(Sizes(plan, context.settings))
    work = partial(_polish, probe, start, unsaved.artifact.folder, memory, unsaved)
    group = context.executor.in_group(lambda: work, max_workers(plan), not distiller.rank)
    with closing(group) as steps:
        for step in islice(steps, 1 + _TIMED_STEPS):
            times.append(time.monotonic())
            sizes.append(step.size)
    each = (times[-1] - times[0]) / sum(sizes[1:])
    return max(times[0] - started - each * sizes[0], 0), each


class _DivergedError(Exception):
    """The loss has risen far above that of the first step."""


def train_stably(
    context: Context, distiller: Distiller, start: Candidate, places: Places, reserve: float
) -> None:
    """Train, and start again at a lower rate if that diverges, as an expert far from the base can.

    The default rates follow the size of the experts' changes, which long training inflates.
    """
    while True:
        slowed = places.slowed(distiller)
        try:
            return _train(context, slowed, start, places, reserve)
        except _DivergedError:
            context.progress.give_notice(
                f"The polish diverged, and starts again at 1/{4 / slowed.rate_factor:g} of the "
                "default learning rates."
            )
            places.slow_down(slowed)


def _train(
    context: Context, distiller: Distiller, start: Candidate, places: Places, reserve: float
) -> None:
    """Store the polished model, as far as it gets while `reserve` seconds are still left."""
    plan, store, saved = context.plan, context.store, places.checkpoints
    if distiller.rank:
        log.info("The polish trains changes of rank %d, not whole weights.", distiller.rank)
    memory = training_memory(Sizes(plan, context.settings))

    def begin() -> GroupWork:
        checkpoints = Checkpoints(
            saved, plan.job.resources.checkpoint_every, places.resumable(distiller)
        )
        if checkpoints.latest:
            log.info("The polish goes on from step %d.", checkpoints.latest.step)
        now = as_stopped(context, distiller, places)
        if math.isfinite(seconds := seconds_allowed(context, reserve)) and now is distiller:
            now = replace(now, deadline=Deadline(seconds, places.folder))
        return partial(_polish, now, start, places.held(now.last_step).folder, memory, checkpoints)

    # A step's gradients of whole weights would take longer to cross a network than to compute.
    group = context.executor.in_group(begin, max_workers(plan), not distiller.rank)
    shown = latest.step if (latest := places.resumable(distiller)) else 0
    may_slow = distiller.learning_rate is None and distiller.rate_factor > _LEAST_RATE_FACTOR
    first = None
    with context.progress.bar("Polish", distiller.last_step, shown) as advance, closing(group):
        for step in group:
            first = step.loss if first is None else first
            if may_slow and step.loss > _DIVERGED_FACTOR * first + _DIVERGED_MARGIN:
                raise _DivergedError
            if step.is_saved:
                earlier = places.latest()
                store.remember("steps", saved.key, [step.done, step.workers])
                for file in earlier.files if earlier and earlier.step != step.done else ():
                    saved.remove(file)
            if step.done > shown:
                shown = step.done
                advance(step.note)
            if step.is_last and step.done < distiller.last_step:
                places.held(step.done)
                context.progress.give_notice(
                    f"The polish ends at step {step.done}: the budget is nearly spent."
                )
                context.journal.append("chose", choices={"stop_at": [saved.key, step.done]})


def _polish(
    distiller: Distiller,
    start: Candidate,
    place: StoragePath,
    memory: TrainingMemory,
    checkpoints: Checkpoints,
    worker: Worker,
    group: Group,
) -> Iterator[Step]:
    way = memory.choose(min(group.gather(group.room.device)), group.size)
    log.debug("The polish has %s.", way.value)
    # With no factors kept, which would stay beside the optimiser's state.
    assembler = Assembler(
        worker.plan.layout, worker.assembler.layers, FactorCache(0), worker.device
    )
    return distiller.polish(worker.model, assembler.weights(start), place, group, way, checkpoints)
