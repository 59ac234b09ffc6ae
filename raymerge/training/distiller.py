"""The polish: distilling the teachers into a merged model, on their calibration sets."""

import math
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from statistics import fmean

import torch
from torch.optim import Optimizer

from raymerge.errors import RaymergeError
from raymerge.models.export.writer import export_model
from raymerge.models.layout.layers import Weights
from raymerge.models.resident import ResidentModel
from raymerge.storage import paths
from raymerge.storage.remote.bucket import StoragePath
from raymerge.storage.store.artifacts import Artifact
from raymerge.tasks.plan import Plan
from raymerge.training.arrangement import Arrangement, Parallelism
from raymerge.training.change_sizes import ChangeSizes, change_sizes
from raymerge.training.distillation_data import DistillationData
from raymerge.training.divergence import Divergence, Loss
from raymerge.training.group import CheckpointTimer, Group, Step
from raymerge.training.held_out import (
    BestStep,
    can_choose_step,
    held_out_loss,
    is_checked,
    without_held_out,
)
from raymerge.training.parallel import (
    Gradients,
    parallel_student,
)
from raymerge.training.schedule import Schedule, StepTimer
from raymerge.training.step_batches import (
    STEP_ROWS,
    Batch,
    RowSource,
    deal_batches,
    shuffled_epochs,
    step_size,
)
from raymerge.training.step_size import StepSize, take_step
from raymerge.training.teacher_outputs import TeacherOutputs
from raymerge.training.trainable import TrainableModel
from raymerge.training.trained_parameters import ParameterGroup, TrainedParameters
from raymerge.training.training_state import History, SavedStep, TrainingState
from raymerge.training.tuning import Tuning
from raymerge.training.whitened_descent import WhitenedDescent

_MIN_STEPS, _MAX_STEPS, _MOST_EPOCHS = 32, 256, 8
# The largest step for a tensor, as a share of the root mean square of the experts' changes to it.
_RELATIVE_RATE = 0.07
# A fixed limit, and not the machine's, so that a job means the same merge wherever it runs.
_MAX_TRAINED_WEIGHTS, _POLISH_RANK = 5e8, 64


@dataclass(frozen=True)
class Checkpoints:
    artifact: Artifact
    seconds: float
    latest: SavedStep | None = None


@dataclass(frozen=True)
class Deadline:
    seconds: float
    most_steps: int


@dataclass(frozen=True)
class Distiller:
    distillation: DistillationData
    schedule: Schedule
    parameters: TrainedParameters
    learning_rate: float | None = None
    seed: int = 0
    #: Multiplies the default learning rates.
    rate_factor: float | None = None
    #: Whether the held-out rows choose the step to keep, and end a polish that has stalled.
    keeps_best: bool = False
    tuning: Tuning = field(default_factory=Tuning)
    loss: Loss = field(default_factory=Divergence)
    rows: RowSource = shuffled_epochs
    sizes: ChangeSizes = change_sizes

    @property
    def adapts(self) -> bool:
        """Whether the steps' size follows the loss, since no rate is given."""
        return not (self.learning_rate or self.rate_factor)

    def polish(
        self,
        model: ResidentModel,
        weights: Weights,
        folder_for: Callable[[Schedule], StoragePath],
        group: Group,
        arrangement: Arrangement,
        checkpoints: Checkpoints,
        deadline: Deadline | None = None,
    ) -> Iterator[Step]:
        """Train from `weights` in a group, whose first member then writes the model.

        It writes none if no step is better than the start.
        """
        timer = StepTimer(deadline.seconds, deadline.most_steps) if deadline else None
        data, schedule, way = self.distillation, self.schedule, arrangement.way
        with self._attached(model, weights, group, arrangement) as (student, groups, polished):
            steps = self._train(student, groups, group, way, checkpoints, timer)
            for step in steps if groups else ():
                schedule = replace(schedule, revisions=step.revisions)
                yield step
                if step.kept == 0:
                    return
                schedule = replace(schedule, stop_at=step.kept or schedule.stop_at)
            if group.rank == 0:
                with paths.writing_model(folder_for(schedule)) as folder:
                    export_model(folder, polished, data.base, data.layout, None, {})
            elif way in (Parallelism.SHARDS, Parallelism.OFFLOADED):
                deque(polished, maxlen=0)

    def polished_alone(
        self, model: ResidentModel, weights: Weights, group: Group, arrangement: Arrangement
    ) -> dict[str, torch.Tensor]:
        """Return the weights after the last step, from one worker that stores nothing."""
        with self._attached(model, weights, group, arrangement) as (student, groups, polished):
            if groups:
                deque(self._train(student, groups, group, arrangement.way, None, None), maxlen=0)
            return dict(polished)

    def _train(
        self,
        student: TrainableModel,
        groups: Mapping[str, ParameterGroup],
        group: Group,
        way: Parallelism,
        checkpoints: Checkpoints | None,
        timer: StepTimer | None,
    ) -> Iterator[Step]:
        data, trained = self.distillation, {name: x["params"][0] for name, x in groups.items()}
        optimizers = _optimizers(groups.values(), group.size > 1 and way != Parallelism.SHARDS)
        state, gradients = TrainingState(trained, optimizers), Gradients(trained.values(), group)
        whole_sets = list(map(data.teacher_outputs, range(len(data.calibration_sets))))
        holds_out = self.adapts and can_choose_step(whole_sets)
        teachers = list(map(without_held_out, whole_sets)) if holds_out else whole_sets
        measure, schedule = partial(held_out_loss, student, whole_sets, group), self.schedule
        started, note = time.monotonic(), ""
        watch = measure if holds_out and self.keeps_best and checkpoints else None
        latest = checkpoints.latest if checkpoints else None
        done, history = self._begin(state, latest, watch, group)
        if timer and history.best:
            # The last step is measured as the start was.
            timer.reserve(time.monotonic() - started)
        saving = CheckpointTimer(group, checkpoints.seconds if checkpoints else math.inf)
        steps = self.rows(teachers, self.seed)
        for rows in islice(steps, done, None) if done < schedule.last_step else ():
            loss = self._accumulate(student, gradients, teachers, rows, group)
            rate = self.tuning.step_factor * schedule.rate(done)
            size = take_step(
                optimizers, rate, schedule.until(done).total, history.size, loss, group
            )
            history = replace(history, size=size)
            done, note = done + 1, f"Loss {loss:.4f}."
            if timer:
                # Every member goes by the first one's clock.
                schedule = group.gather(timer.revised(schedule, done, step_size(teachers, rows)))[0]
            if done >= schedule.last_step:
                break
            saves = saving.is_due()
            if history.best and is_checked(done):
                so_far = history.best.after(done, measure(), is_last=False)
                history = replace(history, best=so_far)
                if so_far.has_stalled:
                    break
                if so_far.step == done:
                    history, saves = replace(history, best_parts=group.size), True
            if saves and checkpoints:
                state.save(SavedStep(checkpoints.artifact, done, group.size), group)
                saving.restart()
            if timer:
                timer.restart()
            record = history.to_record() if self.adapts else None
            yield Step(done, note, saves, group.size, revisions=schedule.revisions, state=record)
        kept = None
        if (best := history.best) and checkpoints:
            best = best if best.has_stalled else best.after(done, measure(), is_last=True)
            note = f"Held-out KL {best.loss:.4f} at step {best.step}, from {best.start_loss:.4f}."
            if best.step != done:
                kept = best.step
                state.restore(history.saved_best(checkpoints.artifact), group)
        yield Step(done, note, False, group.size, True, revisions=schedule.revisions, kept=kept)

    def _begin(
        self,
        state: TrainingState,
        latest: SavedStep | None,
        measure: Callable[[], float] | None,
        group: Group,
    ) -> tuple[int, History]:
        """Return the number of steps that a checkpoint has done, and their history."""
        if latest:
            state.restore(latest, group)
            return latest.step, latest.history if measure else History(latest.history.size)
        best = BestStep(loss := measure(), loss) if measure else None
        return 0, History(StepSize() if self.adapts else None, best)

    def _accumulate(
        self,
        student: TrainableModel,
        gradients: Gradients,
        teachers: Sequence[TeacherOutputs],
        rows: Sequence[list[int]],
        group: Group,
    ) -> float:
        """Leave one step's gradients on the weights, and return its loss."""
        dealt = deal_batches(teachers, rows, group.size, student.token_budget)
        # Even plain replicas meet in their last backward pass.
        passes = max(map(len, dealt)) if student.is_in_lockstep else 1
        batches = dealt[group.rank]
        batches += [Batch(teachers[0], rows[0][:1], 0.0)] * (passes - len(batches))
        losses = [partial(self._weighted_loss, student, batch, group.size) for batch in batches]
        if not math.isfinite(loss := fmean(group.gather(gradients.accumulate(losses)))):
            fixed = "learning_rate" if self.learning_rate else "rate_factor"
            key = "step_factor" if self.adapts or self.tuning.step_factor > 1 else fixed
            raise RaymergeError(
                f"The polish diverged. Lower `polish.{key}`, or set `polish: false`."
            )
        return loss

    def _weighted_loss(self, student: TrainableModel, batch: Batch, workers: int) -> torch.Tensor:
        """Return a batch's part of the step's loss, times the workers, whose mean is then taken."""
        balance = self.tuning.balance.get(batch.teacher.calibration_set.name, 1)
        return workers * balance * batch.weight * self.loss(student, batch)

    @contextmanager
    def _attached(
        self, model: ResidentModel, weights: Weights, group: Group, arrangement: Arrangement
    ) -> Iterator[tuple[TrainableModel, Mapping[str, ParameterGroup], Weights]]:
        """Yield the student, its parameters, and its weights, which are read once it is trained."""
        data, layout = self.distillation, self.distillation.layout
        factor, sizes = _RELATIVE_RATE * (self.rate_factor or 1), self.sizes(data, group)
        rates = {name: self.learning_rate or factor * size for name, size in sizes.items()}
        with parallel_student(data, model, arrangement, group, not self.parameters.rank) as student:
            student.load(weights)
            with self.parameters.attached(student, data, rates) as (groups, trained):
                rounded = (
                    (name, trained(name, student.weight(name)).to(layout.dtype_of(name)).cpu())
                    for name in layout.shapes
                )
                yield student, groups, rounded


def polish_rank(plan: Plan) -> int:
    """Return the polish's LoRA rank, or 0 to train whole weights at 16 bytes each."""
    if plan.polish and plan.polish.rank is not None:
        return plan.polish.rank
    return 0 if plan.layout.solved_count <= _MAX_TRAINED_WEIGHTS else _POLISH_RANK


def polish_steps(plan: Plan) -> int:
    """Return the number of distillation steps: `polish.steps`, or one epoch within 32 to 256."""
    if plan.polish and plan.polish.steps:
        return plan.polish.steps
    rows = max(len(calibration_set.rows) for calibration_set in plan.calibration_sets)
    return min(max(math.ceil(rows / STEP_ROWS), _MIN_STEPS), _MAX_STEPS)


def most_steps(plan: Plan) -> int:
    """Return the number of steps past which a budget's time would gain nothing."""
    rows = max(len(calibration_set.rows) for calibration_set in plan.calibration_sets)
    return max(_MOST_EPOCHS * rows // STEP_ROWS, polish_steps(plan))


def _optimizers(groups: Collection[ParameterGroup], shares_out: bool) -> list[Optimizer]:
    optimizers: list[Optimizer] = []
    if plain := [group for group in groups if "sides" not in group]:
        optimizers.append(torch.optim.Adam(plain, betas=(0.9, 0.99), fused=True))
    if (whitened := [group for group in groups if "sides" in group]) and shares_out:
        # Its products cost about what a backward pass does, so no two replicas make the same.
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizers.append(ZeroRedundancyOptimizer(whitened, WhitenedDescent))
    elif whitened:
        optimizers.append(WhitenedDescent(whitened))
    return optimizers
