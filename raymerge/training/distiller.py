"""The polish: distilling the teachers into a merged model, on their calibration sets."""

import math
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from statistics import fmean
from typing import Any

import torch
from torch.optim import Optimizer

from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.export.writer import export_model
from raymerge.models.layout.layers import Weights
from raymerge.models.resident import ResidentModel
from raymerge.storage import paths
from raymerge.storage.remote.bucket import StoragePath
from raymerge.storage.store.artifacts import Artifact
from raymerge.tasks.plan import Plan
from raymerge.training.distillation_data import DistillationData
from raymerge.training.group import CheckpointTimer, Group, Step
from raymerge.training.lora import LoraAdapter
from raymerge.training.parallel import (
    Gradients,
    Parallelism,
    assign,
    laid_like,
    parallel_student,
    whole,
)
from raymerge.training.step_batches import STEP_ROWS, Batch, deal_batches, step_rows, step_size
from raymerge.training.trainable import TrainableModel
from raymerge.training.training_state import SavedStep, TrainingState
from raymerge.training.whitened_descent import Sides, WhitenedDescent

_MIN_STEPS, _MAX_STEPS, _MOST_EPOCHS = 32, 256, 4
# Experts are nearly certain on the rows that they were tuned on. This brings out the rest.
_TEMPERATURE = 2.0
# The default step for a tensor, as a share of the root mean square of the experts' changes to it.
_RELATIVE_RATE = 0.07
_WARM_UP = 0.1
# A fixed limit, and not the machine's, so that a job means the same merge wherever it runs.
_MAX_TRAINED_WEIGHTS, _POLISH_RANK = 5e8, 64


ParameterGroup = dict[str, Any]


@dataclass(frozen=True)
class Checkpoints:
    artifact: Artifact
    seconds: float
    latest: SavedStep | None = None


@dataclass(frozen=True)
class Deadline:
    seconds: float
    #: Gives the place for a model that was stopped after this many steps.
    place_after: Callable[[int], StoragePath]


@dataclass(frozen=True)
class Distiller:
    distillation: DistillationData
    steps: int
    learning_rate: float | None
    #: 0 trains whole weights.
    rank: int
    seed: int
    #: Gives the matrices that whiten each weight's steps. Adam takes the other weights, and LoRA.
    whiteners: Callable[[], Mapping[str, Callable[[], Sides]]] = dict
    #: Multiplies the default learning rates.
    rate_factor: float = 1.0
    stop_at: int | None = None
    deadline: Deadline | None = None

    @property
    def last_step(self) -> int:
        return min(self.stop_at or self.steps, self.steps)

    def polish(
        self,
        model: ResidentModel,
        weights: Weights,
        place: StoragePath,
        group: Group,
        way: Parallelism,
        checkpoints: Checkpoints,
    ) -> Iterator[Step]:
        """Train from `weights` in a group, whose first member writes the model to `place`."""
        time_up = CheckpointTimer(group, self.deadline.seconds) if self.deadline else None
        data, layout, rates = self.distillation, self.distillation.layout, self._rates(group)
        names = rates if self.rank else ()
        adapter = LoraAdapter(layout, names, self.rank, data.settings.device, self.seed)
        with parallel_student(data, model, not self.rank, way, group) as student, closing(adapter):
            parameter = student.backbone.get_parameter
            assign(parameter, weights)
            if self.rank:
                for calibration_set in data.calibration_sets:
                    adapter.attach(student.linear_modules(calibration_set.head))
                groups = self._lora_groups(adapter, rates)
            else:
                groups = self._whole_groups(student, rates)
            steps = self._train(student, groups, group, way, checkpoints, time_up)
            for step in steps if groups else ():
                if self.deadline and step.is_last and step.done < self.last_step:
                    place = self.deadline.place_after(step.done)
                yield step
            polished = ((n, adapter.applied(n, whole(parameter(n)))) for n in layout.shapes)
            if group.rank == 0:
                with paths.writing_model(place) as folder:
                    rounded = ((name, x.to(layout.dtype_of(name)).cpu()) for name, x in polished)
                    export_model(folder, rounded, data.base, layout, None, {})
            elif way == Parallelism.SHARDS:
                deque(polished, maxlen=0)

    def _train(
        self,
        student: TrainableModel,
        groups: Mapping[str, ParameterGroup],
        group: Group,
        way: Parallelism,
        checkpoints: Checkpoints,
        time_up: CheckpointTimer | None,
    ) -> Iterator[Step]:
        data, trained = self.distillation, {name: x["params"][0] for name, x in groups.items()}
        optimizers = _optimizers(groups.values(), group.size > 1 and way != Parallelism.SHARDS)
        state, gradients = TrainingState(trained, optimizers), Gradients(trained.values(), group)
        teachers = list(map(data.teacher_outputs, range(len(data.calibration_sets))))
        first = checkpoints.latest.step if checkpoints.latest else 0
        if checkpoints.latest:
            state.restore(checkpoints.latest)
            # Once every member has read them, since a node's members share its copies.
            group.gather(None)
            for file in checkpoints.latest.files:
                checkpoints.artifact.drop_copy(file)
        timer = CheckpointTimer(group, checkpoints.seconds)
        for step, rows in islice(enumerate(step_rows(teachers, self.seed)), first, self.last_step):
            dealt = deal_batches(teachers, rows, group.size, student.token_budget)
            # Replicas meet in their last backward pass, and shards in every pass.
            passes = max(map(len, dealt)) if way == Parallelism.SHARDS else 1
            batches = dealt[group.rank]
            batches += [Batch(teachers[0], rows[0][:1], 0.0)] * (passes - len(batches))
            losses = [partial(_loss, student, batch, group.size) for batch in batches]
            if not math.isfinite(loss := fmean(group.gather(gradients.accumulate(losses)))):
                raise RaymergeError(
                    "The polish diverged. Lower `polish.learning_rate`, or set `polish: false`."
                )
            for optimizer in optimizers:
                for each in optimizer.param_groups:
                    each["lr"] = each["rate"] * self._pace(step)
                optimizer.step()
                optimizer.zero_grad()
            is_last = step + 1 == self.last_step or bool(time_up and time_up.is_due())
            if saves := not is_last and timer.is_due():
                state.save(SavedStep(checkpoints.artifact, step + 1, group.size), group)
                timer.restart()
            size = step_size(teachers, rows)
            yield Step(step + 1, f"Loss {loss:.4f}.", saves, group.size, is_last, size, loss)
            if is_last:
                return

    def _pace(self, step: int) -> float:
        warm_up = max(1.0, _WARM_UP * self.steps)
        return min((step + 1) / warm_up, (self.steps - step) / max(1.0, self.steps - warm_up), 1.0)

    def _rates(self, group: Group) -> dict[str, float]:
        """Return a learning rate for each tensor that an expert changed, less the vocabulary."""
        data, layout, rates = self.distillation, self.distillation.layout, {}

        def read(checkpoint: Checkpoint, name: str) -> torch.Tensor:
            return layout.read(checkpoint, name, data.base).to(data.settings.device).float()

        teachers = [each.teacher for each in data.calibration_sets]
        for layer in group.owned(layout.layers):
            fixed = {*layout.token_tables, *layout.moved_buffers, *layer.left_out}
            for name in layer.shapes.keys() - fixed:
                base = read(data.base, name)
                squares = {x: (read(x, name) - base).square().mean() for x in set(teachers)}
                if changed := [squares[teacher] for teacher in teachers if squares[teacher] > 0]:
                    size = float(torch.stack(changed).mean().sqrt())
                    rates[name] = self.learning_rate or _RELATIVE_RATE * self.rate_factor * size
        rates = {name: rate for theirs in group.gather(rates) for name, rate in theirs.items()}
        return {name: rates[name] for name in layout.shapes if name in rates}

    def _lora_groups(
        self, adapter: LoraAdapter, rates: dict[str, float]
    ) -> dict[str, ParameterGroup]:
        groups = {}
        for name, (up, down) in adapter.factors.items():
            # `B` starts at zero, so its steps are the weight's. `A` has entries near rank^-½.
            groups[f"{name}/B"] = {"params": [up], "rate": rates[name]}
            groups[f"{name}/A"] = {"params": [down], "rate": 0.01 / self.rank**0.5}
        return groups

    def _whole_groups(
        self, student: TrainableModel, rates: dict[str, float]
    ) -> dict[str, ParameterGroup]:
        sides, groups = self.whiteners(), {}
        for name, rate in rates.items():
            weight = student.backbone.get_parameter(name).requires_grad_()
            groups[name] = {"params": [weight], "rate": rate}
            if name in sides:
                groups[name]["sides"] = partial(_laid_sides, sides[name], weight)
        return groups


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


def _laid_sides(sides: Callable[[], Sides], weight: torch.Tensor) -> Sides:
    left, right = sides()
    return laid_like(left, weight), laid_like(right, weight)


def _loss(student: TrainableModel, batch: Batch, workers: int) -> torch.Tensor:
    """Return a batch's part of the step's loss, times the workers, whose mean is then taken."""
    ((logits, targets),) = batch.teacher.batches(student, batch.rows)
    return workers * batch.weight * batch.teacher.outputs.loss(logits, targets, _TEMPERATURE).sum()
