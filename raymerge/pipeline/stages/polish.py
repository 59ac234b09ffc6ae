"""The polish: distilling the teachers into the winner, on a group of workers."""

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
from raymerge.methods.factor_cache import FactorCache
from raymerge.methods.sizes import Sizes, moment_widths
from raymerge.methods.solvers import solver_of
from raymerge.methods.two_sided.whitening import unit_whiteners, whiteners
from raymerge.models.checkpoint import Checkpoint
from raymerge.pipeline.context import Context, Polished, State
from raymerge.pipeline.pacing import seconds_after, seconds_of
from raymerge.pipeline.stages.scoring_costs import assembled_bytes
from raymerge.pipeline.stages.stage import SMOKE_STEPS, MemoryEstimate, Stage, StageEstimate
from raymerge.runtime.executor import GroupWork
from raymerge.runtime.worker import Worker
from raymerge.storage import paths
from raymerge.storage.bucket import StoragePath
from raymerge.storage.store import Artifact, Store, digest
from raymerge.tasks.plan import Plan
from raymerge.training.distiller import (
    Checkpoints,
    Deadline,
    Distiller,
    most_steps,
    polish_rank,
    polish_steps,
)
from raymerge.training.group import Group, Step
from raymerge.training.parallel import Parallelism, TrainingMemory
from raymerge.training.step_batches import STEP_ROWS
from raymerge.training.training_state import SavedStep

log = logging.getLogger(__name__)

# With fewer of a step's rows, a worker would mostly wait for the others.
_MIN_ROWS_A_WORKER = 4
_EIGEN_COPIES = 4
_TIMED_STEPS, _MIN_STEPS = 2, 4
_SHARE_BEFORE_TRIALS = 0.6
# The margin is for small losses, which differ many times over from one step's rows to the next.
_DIVERGED_FACTOR, _DIVERGED_MARGIN, _LEAST_RATE_SHARE = 2, 1, 1 / 64


@dataclass(frozen=True)
class _Places:
    """Where the store keeps one polish."""

    store: Store
    key: tuple[object, ...]
    steps: int

    @property
    def checkpoints(self) -> Artifact:
        return self.store.artifact("polish-checkpoints", self.model(self.steps).key)

    def model(self, done: int) -> Artifact:
        return self.store.artifact("polished", *self.key, *[done] * (done < self.steps))

    def folder(self, done: int) -> StoragePath:
        return self.model(done).folder


class Polishing(Stage):
    def applies(self, plan: Plan) -> bool:
        return bool(plan.polish and not plan.polish.first)

    def estimate(self, sizes: Sizes) -> StageEstimate:
        plan, steps, rank = sizes.plan, polish_steps(sizes.plan), polish_rank(sizes.plan)
        workers, training = min(sizes.workers, _max_workers(plan)), _training_memory(sizes)
        way = training.choose(sizes.room, workers)
        memory = MemoryEstimate(
            "Polish",
            0,
            training.bytes_for(way, workers),
            "set a lower `polish.rank`, or `polish: false`",
            shares_layers=True,
            # The first worker writes the model.
            driver=sizes.shard,
            max_workers=workers,
        )
        # Forward, back to the inputs, and for whole weights to those. Checkpointing adds a pass.
        passes = 2 + (not rank) + (way != Parallelism.REPLICAS)
        trained = _trained_bytes(sizes)
        return StageEstimate(
            [memory],
            workers,
            operations=steps * 2 * sizes.product_operations * (not rank),
            model_operations=steps * STEP_ROWS * passes * sum(sizes.row_operations),
            stored=sizes.model + 2 * 3 * trained,
            disk=sizes.checkpoints(len(plan.calibration_sets) + 1) + sizes.model,
            uploads=workers * assembled_bytes(sizes),
            exchanged=steps * (2 * trained + 2 * training.layers * (way == Parallelism.SHARDS)),
        )

    def shrink(self, plan: Plan) -> Plan:
        shrunk = plan.polish and plan.polish.model_copy(update={"steps": SMOKE_STEPS})
        return replace(plan, polish=shrunk)

    def run(self, context: Context, state: State) -> State:
        return self.polish(context, state, state.winner.candidate)

    def polish(self, context: Context, state: State, start: Candidate) -> State:
        plan, data = context.plan, context.distillation
        assert plan.polish
        rest = plan.polish.learning_rate, polish_rank(plan), plan.job.search.seed
        distiller, measured = Distiller(data, polish_steps(plan), *rest), None
        # The anchor's recipe has no rounds, and so no moments to whiten the steps with.
        if start.change and (solution := state.solution):
            distiller = replace(distiller, whiteners=partial(whiteners, solution.last_round))
            measured = solution.last_round.path.key
        if not (steps := self._steps(context, distiller, start)):
            return state
        distiller = replace(distiller, steps=steps, stop_at=plan.polish.stop_at)
        key = context.key_of(state, start), data.key, (steps, *rest), measured
        places = _Places(context.store, key, steps)
        saved, whole = places.checkpoints, places.model(steps)
        with context.making_alone([saved, whole], "polish"):
            artifact = places.model(_as_stopped(context, distiller, places).last_step)
            is_there = paths.size_of(artifact.folder / paths.MODEL_MARK) is not None
            if not (is_there and Checkpoint(paths.readable_model(artifact.folder)).is_whole()):
                reserve = seconds_after(context, self)
                if context.budget.is_finishing or _seconds_allowed(context, reserve) <= 0:
                    log.info("There is no time for the polish.")
                    return replace(state, scratch=(*state.scratch, saved))
                artifact.remove()
                _train_stably(context, distiller, start, places, reserve)
                saved.remove()
            distiller = _as_stopped(context, distiller, places)
            context.hold.add([(artifact := places.model(distiller.last_step)).name])
        model = Checkpoint(paths.readable_model(artifact.folder))
        scratch = (*state.scratch, saved, artifact)
        return replace(state, polished=Polished(model, distiller), scratch=scratch)

    def _steps(self, context: Context, distiller: Distiller, start: Candidate) -> int:
        """Return the job's steps, or as many as the budget has time for, which a resume keeps."""
        plan, budget, journal = context.plan, context.budget, context.journal
        if plan.polish and "steps" in plan.polish.model_fields_set:
            return distiller.steps
        if "steps" in journal.choices or not budget.is_limited or budget.is_finishing:
            return int(journal.choices.get("steps", distiller.steps))
        with context.progress.bar("Timing the polish"):
            setting_up, each = _timed(context, distiller, start)
        setting_up += _whitening_seconds(context, distiller)
        spare = budget.seconds_left - seconds_after(context, self) - setting_up
        has_trials = plan.polish and plan.polish.first and solver_of(plan).trials != 0
        most = most_steps(plan) if plan.job.budget else distiller.steps
        steps = min(int(spare * (_SHARE_BEFORE_TRIALS if has_trials else 1) / each), most)
        if steps < _MIN_STEPS:
            log.info("The budget leaves no time for the polish.")
        journal.append("chose", choices={"steps": steps if steps >= _MIN_STEPS else 0})
        return int(journal.choices["steps"])


def _seconds_allowed(context: Context, reserve: float) -> float:
    may_stop = context.plan.polish and context.plan.polish.keep == "if-better"
    return context.budget.seconds_to_overrun - reserve if may_stop else math.inf


def _as_stopped(context: Context, distiller: Distiller, places: _Places) -> Distiller:
    """Return the distiller that ends where the budget has stopped this polish, if it has."""
    key, step = context.journal.choices.get("stop_at", (None, None))
    return replace(distiller, stop_at=step) if key == places.checkpoints.key else distiller


def _timed(context: Context, distiller: Distiller, start: Candidate) -> tuple[float, float]:
    """Return the seconds that precede the first step, and those of a mean one, from a few."""
    plan, started, times, sizes = context.plan, time.monotonic(), list[float](), list[float]()
    sides = partial(unit_whiteners, distiller)
    probe = replace(distiller, whiteners=sides, steps=10**6, stop_at=None)
    unsaved = Checkpoints(context.store.artifact("polish-checkpoints", "timing"), math.inf)
    memory = _training_memory(Sizes(plan, context.settings))
    work = partial(_polish, probe, start, unsaved.artifact.folder, memory, unsaved)
    group = context.executor.in_group(lambda: work, _max_workers(plan), not distiller.rank)
    with closing(group) as steps:
        for step in islice(steps, 1 + _TIMED_STEPS):
            times.append(time.monotonic())
            sizes.append(step.size)
    each = (times[-1] - times[0]) / sum(sizes[1:])
    return max(times[0] - started - each * sizes[0], 0), each


def _whitening_seconds(context: Context, distiller: Distiller) -> float:
    widths = moment_widths(context.plan.layout) if not distiller.rank else []
    return seconds_of(context, StageEstimate(eigen_operations=sum(x**3 for x in widths) / 4))


class _DivergedError(Exception):
    """The loss has risen far above that of the first step."""


def _train_stably(
    context: Context, distiller: Distiller, start: Candidate, places: _Places, reserve: float
) -> None:
    """Train, and start again at a lower rate if that diverges, as an expert far from the base can.

    The default rates follow the size of the experts' changes, which long training inflates.
    """
    key = digest((saved := places.checkpoints).key, "rate")
    while True:
        slowed = replace(distiller, rate_share=context.store.recall("steps", key) or 1.0)
        try:
            return _train(context, slowed, start, places, reserve)
        except _DivergedError:
            log.info("The polish diverged, and starts again at a quarter of its learning rate.")
            saved.remove()
            context.store.remember("steps", key, slowed.rate_share / 4)


def _train(
    context: Context, distiller: Distiller, start: Candidate, places: _Places, reserve: float
) -> None:
    """Store the polished model, as far as it gets while `reserve` seconds are still left."""
    plan, store, saved = context.plan, context.store, places.checkpoints
    if distiller.rank:
        log.info("The polish trains changes of rank %d, not whole weights.", distiller.rank)
    memory = _training_memory(Sizes(plan, context.settings))

    def begin() -> GroupWork:
        checkpoints = Checkpoints(saved, plan.job.resources.checkpoint_every, _latest(store, saved))
        if checkpoints.latest:
            log.info("The polish goes on from step %d.", checkpoints.latest.step)
        now = _as_stopped(context, distiller, places)
        if math.isfinite(seconds := _seconds_allowed(context, reserve)) and now is distiller:
            now = replace(now, deadline=Deadline(seconds, places.folder))
        return partial(_polish, now, start, places.folder(now.last_step), memory, checkpoints)

    # A step's gradients of whole weights would take longer to cross a network than to compute.
    group = context.executor.in_group(begin, _max_workers(plan), not distiller.rank)
    shown = latest.step if (latest := _latest(store, saved)) else 0
    may_slow = distiller.learning_rate is None and distiller.rate_share > _LEAST_RATE_SHARE
    first = None
    with context.progress.bar("Polish", distiller.last_step, shown) as advance, closing(group):
        for step in group:
            first = step.loss if first is None else first
            if may_slow and step.loss > _DIVERGED_FACTOR * first + _DIVERGED_MARGIN:
                raise _DivergedError
            if step.is_saved:
                earlier = _latest(store, saved)
                store.remember("steps", saved.key, [step.done, step.workers])
                for file in earlier.files if earlier and earlier.step != step.done else ():
                    saved.remove(file)
            if step.done > shown:
                shown = step.done
                advance(step.note)
            if step.is_last and step.done < distiller.last_step:
                log.info("The polish ends at step %d: the budget is nearly spent.", step.done)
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


def _latest(store: Store, artifact: Artifact) -> SavedStep | None:
    recorded = store.recall("steps", artifact.key)
    saved = SavedStep(artifact, *recorded) if recorded else None
    return saved if saved and all(map(artifact.has, saved.files)) else None


def _max_workers(plan: Plan) -> int:
    rows = sum(min(len(each.rows), STEP_ROWS) for each in plan.calibration_sets)
    return max(1, rows // _MIN_ROWS_A_WORKER)


def _trained_bytes(sizes: Sizes) -> float:
    layers, rank = sizes.layout.layers, polish_rank(sizes.plan)
    widths = sum(sum(layer.shapes[name]) for layer in layers for name in layer.matrices)
    return 4 * (rank * widths if rank else sizes.solved)


def _training_memory(sizes: Sizes) -> TrainingMemory:
    layout, rank, trained = sizes.layout, polish_rank(sizes.plan), _trained_bytes(sizes)
    student, widths = sizes.student(trains=not rank), moment_widths(layout)
    layers = student * sizes.solved / sizes.parameters
    rest, whitening = student - layers + sizes.logits(STEP_ROWS) + sizes.tensor, 0.0
    if rank:
        # The factors, their gradients and Adam's two moments.
        rest += 4 * trained
    else:
        layers += trained
        sides = sum(width**2 for width in widths) * (2 if sizes.settings.mixes_precision else 4)
        # Adam's moments stand in for the sides after `bmm`, or where the anchor wins.
        whitening = trained + max(sides, trained)
        rest += _EIGEN_COPIES * 4 * max(widths) ** 2
    # Each layer's input, and all that one layer keeps.
    inputs = layout.depth * sizes.plan.model_config.hidden_size / sum(widths)
    recomputed = min(1, inputs + 2 / layout.depth)
    gathered = 3 * layers / layout.depth if layout.generates else None
    activations = sizes.activations(STEP_ROWS)
    return TrainingMemory(layers, whitening, activations, recomputed, rest, gathered)


STAGE = Polishing()
