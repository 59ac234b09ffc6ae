"""The polish: distilling the teachers into a merged model, on their calibration sets."""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from raymerge.errors import RaymergeError
from raymerge.models.export import export_model
from raymerge.models.layout import Weights
from raymerge.models.resident import ResidentModel
from raymerge.tasks.batches import token_count
from raymerge.tasks.plan import Plan
from raymerge.training.distillation_data import DistillationData
from raymerge.training.lora import LoraAdapter
from raymerge.training.teacher_outputs import TeacherOutputs
from raymerge.training.trainable import TrainableModel
from raymerge.training.whitened_descent import Sides, WhitenedDescent

STEP_ROWS = 16
_MIN_STEPS, _MAX_STEPS = 32, 256
# Experts are nearly certain on the rows that they were tuned on. This brings out the rest.
_TEMPERATURE = 2.0
# The default step for a tensor, as a share of the root mean square of the experts' changes to it.
_RELATIVE_RATE = 0.07
_WARM_UP = 0.1
# A fixed limit, and not the machine's, so that a job means the same merge wherever it runs.
_MAX_TRAINED_WEIGHTS, _POLISH_RANK = 5e8, 64
_BATCHES_SORTED_TOGETHER = 16


@dataclass(frozen=True)
class Distiller:
    distillation: DistillationData
    steps: int
    learning_rate: float | None
    #: 0 trains whole weights.
    rank: int
    seed: int
    #: Gives the matrices that whiten each weight's steps. Adam takes the other weights, and LoRA.
    whiteners: Callable[[], Mapping[str, Sides]] = dict

    def polish(self, model: ResidentModel, weights: Weights, folder: Path) -> Iterator[float]:
        """Train from `weights`, yielding each step's loss, and write a checkpoint to `folder`."""
        distillation, layout = self.distillation, self.distillation.layout
        student = distillation.student(model, trains=not self.rank)
        student.load(weights)
        rates = self._rates()
        adapter = LoraAdapter(
            layout, rates if self.rank else (), self.rank, student.device, self.seed
        )
        try:
            for calibration_set in distillation.calibration_sets if self.rank else ():
                adapter.attach(student.linear_modules(calibration_set.head))
            if self.rank:
                optimizers = self._lora_optimizers(adapter, rates)
            else:
                optimizers = self._whole_optimizers(student, rates)
            if optimizers:
                yield from self._train(student, optimizers)
        finally:
            adapter.detach()
        trained = ((name, student.backbone.get_parameter(name).detach()) for name in layout.shapes)
        polished = (
            (n, adapter.applied(n, weight).to("cpu", layout.dtype)) for n, weight in trained
        )
        export_model(folder, polished, distillation.base, layout, None, {})

    def _lora_optimizers(
        self, adapter: LoraAdapter, rates: dict[str, float]
    ) -> list[torch.optim.Optimizer]:
        groups = [
            # `B` starts at zero, so its steps are the weight's. `A` has entries near rank^-½.
            {"params": [factor], "lr": rate}
            for name, factors in adapter.factors.items()
            for factor, rate in zip(factors, (rates[name], 0.01 / self.rank**0.5), strict=True)
        ]
        return [_adam(groups)] if groups else []

    def _train(
        self, student: TrainableModel, optimizers: Sequence[torch.optim.Optimizer]
    ) -> Iterator[float]:
        schedules = [torch.optim.lr_scheduler.LambdaLR(each, self._pace) for each in optimizers]
        calibration_sets, rng = self.distillation.calibration_sets, random.Random(self.seed)
        teacher_outputs = [
            self.distillation.teacher_outputs(index) for index in range(len(calibration_sets))
        ]
        streams = [_batches(teacher_output, rng) for teacher_output in teacher_outputs]
        for _ in range(self.steps):
            total = 0.0
            for calibration_set, teacher, stream in zip(
                calibration_sets, teacher_outputs, streams, strict=True
            ):
                rows = next(stream)
                share = (
                    calibration_set.weight / len(calibration_sets) / teacher.prediction_count(rows)
                )
                for logits, targets in teacher.batches(student, rows):
                    loss = share * teacher.outputs.loss(logits, targets, _TEMPERATURE).sum()
                    loss.backward()
                    total += loss.item()
            if not math.isfinite(total):
                raise RaymergeError(
                    "The polish diverged. Lower `polish.learning_rate`, or set `polish: false`."
                )
            for optimizer, schedule in zip(optimizers, schedules, strict=True):
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
            yield total

    def _pace(self, step: int) -> float:
        warm_up = max(1.0, _WARM_UP * self.steps)
        return min((step + 1) / warm_up, (self.steps - step) / max(1.0, self.steps - warm_up), 1.0)

    def _rates(self) -> dict[str, float]:
        """Return a learning rate for each tensor that an expert changed, less the vocabulary."""
        distillation, layout, rates = self.distillation, self.distillation.layout, {}
        frozen = set(layout.token_tables).union(*(layer.left_out for layer in layout.layers))
        for name in layout.shapes:
            if name in frozen:
                continue
            base = layout.read(distillation.base, name, distillation.base).float()
            squares = [
                (layout.read(calibration_set.teacher, name, distillation.base).float() - base)
                .square()
                .mean()
                for calibration_set in distillation.calibration_sets
            ]
            if changed := [square for square in squares if square > 0]:
                size = float(torch.stack(changed).mean().sqrt())
                rates[name] = self.learning_rate or _RELATIVE_RATE * size
        return rates

    def _whole_optimizers(
        self, student: TrainableModel, rates: dict[str, float]
    ) -> list[torch.optim.Optimizer]:
        sides = self.whiteners()
        plain, whitened = [], []
        for name, rate in rates.items():
            group = {"params": [student.backbone.get_parameter(name).requires_grad_()], "lr": rate}
            if name in sides:
                whitened.append(group | {"sides": sides[name]})
            else:
                plain.append(group)
        return [
            *([_adam(plain)] if plain else []),
            *([WhitenedDescent(whitened)] if whitened else []),
        ]


def polish_rank(plan: Plan) -> int:
    """Return the polish's LoRA rank, or 0 to train whole weights at 16 bytes each."""
    if plan.polish and plan.polish.rank is not None:
        return plan.polish.rank
    return 0 if plan.layout.solved_count <= _MAX_TRAINED_WEIGHTS else _POLISH_RANK


def polish_steps(plan: Plan) -> int:
    """Return the number of distillation steps: `polish.steps`, or two epochs within 32 to 256."""
    if plan.polish and plan.polish.steps:
        return plan.polish.steps
    passes = 2 * math.ceil(
        max(len(calibration_set.rows) for calibration_set in plan.calibration_sets) / STEP_ROWS
    )
    return min(max(passes, _MIN_STEPS), _MAX_STEPS)


def _adam(groups: list[dict[str, object]]) -> torch.optim.Optimizer:
    return torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)


def _batches(teacher_outputs: TeacherOutputs, rng: random.Random) -> Iterator[list[int]]:
    """Yield batches of row indices, epoch after epoch, with rows of like length together."""
    count, window = len(teacher_outputs.examples), STEP_ROWS * _BATCHES_SORTED_TOGETHER
    while True:
        order, epoch = rng.sample(range(count), count), []
        for start in range(0, count, window):
            rows = order[start : start + window]
            rows.sort(key=lambda row: token_count(teacher_outputs.examples[row].tokens))
            epoch += [rows[at : at + STEP_ROWS] for at in range(0, len(rows), STEP_ROWS)]
        yield from rng.sample(epoch, len(epoch))
