"""The polish: distilling the teachers into a merged model, on their lessons' rows."""

import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from raymerge.checkpoints.export import export_model
from raymerge.errors import RaymergeError
from raymerge.plan import Plan
from raymerge.tasks.batches import token_count
from raymerge.teaching.course import Course
from raymerge.teaching.low_rank import LowRankChange
from raymerge.teaching.notes import Notes
from raymerge.teaching.student import Student
from raymerge.two_sided.rounds import Round
from raymerge.two_sided.whitening import WhitenedDescent, whiteners

STEP_ROWS = 16
_LEAST_STEPS, _MOST_STEPS = 32, 256
# Experts are nearly certain on the rows that they were tuned on. This brings out the rest.
_TEMPERATURE = 2.0
# The default step for a tensor, as a share of the root mean square of the experts' changes to it.
_RELATIVE_RATE = 0.07
_WARM_UP = 0.1
_BATCHES_SORTED_TOGETHER = 16


@dataclass(frozen=True)
class Polisher:
    course: Course
    steps: int
    learning_rate: float | None
    #: 0 trains whole weights.
    rank: int
    seed: int
    #: Its moments whiten the steps. Without any, and in the low-rank form, Adam takes them.
    last_round: Round | None

    def polish(self, weights: Iterable[tuple[str, torch.Tensor]], folder: Path) -> Iterator[float]:
        """Train from `weights`, yielding each step's loss, and write a checkpoint to `folder`."""
        course, layout = self.course, self.course.layout
        student = course.student(trains=not self.rank)
        student.load(weights)
        rates, change = self._rates(), None
        if self.rank:
            change = LowRankChange(layout, rates, self.rank, student.device, self.seed)
            for lesson in course.lessons:
                change.attach(student.linear_modules(lesson.head))
            groups = [
                # `B` starts at zero, so its steps are the weight's. `A` has entries near rank^-½.
                {"params": [factor], "lr": rate}
                for name, factors in change.factors.items()
                for factor, rate in zip(factors, (rates[name], 0.01 / self.rank**0.5), strict=True)
            ]
            optimizers: list[torch.optim.Optimizer] = [_adam(groups)] if groups else []
        else:
            optimizers = self._whole_optimizers(student, rates)
        if optimizers:
            yield from self._train(student, optimizers)

        def polished() -> Iterator[tuple[str, torch.Tensor]]:
            for name in layout.shapes:
                weight = student.backbone.get_parameter(name).detach()
                yield (
                    name,
                    (change.applied(name, weight) if change else weight).to("cpu", layout.dtype),
                )

        export_model(folder, polished(), course.base, layout, None, {})

    def _train(
        self, student: Student, optimizers: Sequence[torch.optim.Optimizer]
    ) -> Iterator[float]:
        schedules = [torch.optim.lr_scheduler.LambdaLR(each, self._pace) for each in optimizers]
        lessons, rng = self.course.lessons, random.Random(self.seed)
        notes = [self.course.notes(index) for index in range(len(lessons))]
        streams = [_batches(own, rng) for own in notes]
        for _ in range(self.steps):
            total = 0.0
            for lesson, own, stream in zip(lessons, notes, streams, strict=True):
                rows = next(stream)
                share = lesson.weight / len(lessons) / own.prediction_count(rows)
                for logits, targets in own.batches(student, rows):
                    loss = share * targets.divergence(logits, _TEMPERATURE).sum()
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
        """By tensor. One that no expert changed is not trained, and nor is the vocabulary."""
        course, layout, rates = self.course, self.course.layout, {}
        frozen = set(layout.token_tables).union(*(layer.left_out for layer in layout.layers))
        for name in layout.shapes:
            if name in frozen:
                continue
            base = layout.read(course.base, name, course.base).float()
            squares = [
                (layout.read(lesson.teacher, name, course.base).float() - base).square().mean()
                for lesson in course.lessons
            ]
            if changed := [square for square in squares if square > 0]:
                size = float(torch.stack(changed).mean().sqrt())
                rates[name] = self.learning_rate or _RELATIVE_RATE * size
        return rates

    def _whole_optimizers(
        self, student: Student, rates: dict[str, float]
    ) -> list[torch.optim.Optimizer]:
        sides = whiteners(self.last_round) if self.last_round else {}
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


def polish_steps(plan: Plan) -> int:
    """The job's, or else two passes over the longest lesson, within limits."""
    if plan.polish and plan.polish.steps:
        return plan.polish.steps
    passes = 2 * math.ceil(max(len(lesson.rows) for lesson in plan.lessons) / STEP_ROWS)
    return min(max(passes, _LEAST_STEPS), _MOST_STEPS)


def _adam(groups: list[dict[str, object]]) -> torch.optim.Optimizer:
    return torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)


def _batches(notes: Notes, rng: random.Random) -> Iterator[list[int]]:
    """Epoch after epoch. Rows of like length share a batch, so that little is padding."""
    count, window = len(notes.drills), STEP_ROWS * _BATCHES_SORTED_TOGETHER
    while True:
        order, epoch = rng.sample(range(count), count), []
        for start in range(0, count, window):
            rows = order[start : start + window]
            rows.sort(key=lambda row: token_count(notes.drills[row].tokens))
            epoch += [rows[at : at + STEP_ROWS] for at in range(0, len(rows), STEP_ROWS)]
        yield from rng.sample(epoch, len(epoch))
