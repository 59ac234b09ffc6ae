"""The calibration rows that are never trained on, and the choice of a step by their loss."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Self

import torch

from raymerge.tasks.batches import length_batches, token_count
from raymerge.training.group import Group
from raymerge.training.teacher_outputs import TeacherOutputs
from raymerge.training.trainable import TrainableModel

HELD_OUT_ROWS = 32
# The loss of fewer rows can rise on one confident mistake, while the model gains many points.
_LEAST_TO_CHOOSE = 8
# Later checks come at each doubling of the steps, so that they cost ever less of the time.
_FIRST_CHECK, _PATIENCE = 16, 2
# On so few rows, an earlier step that leads by less than this is more likely lucky than better.
_NOISE = 1.1


def held_out_rows(count: int) -> range:
    return range(count - min(HELD_OUT_ROWS, math.ceil(count / 8)), count)


def can_choose_step(teachers: Sequence[TeacherOutputs]) -> bool:
    return all(len(held_out_rows(len(x.examples))) >= _LEAST_TO_CHOOSE for x in teachers)


def without_held_out(teacher: TeacherOutputs) -> TeacherOutputs:
    count = held_out_rows(len(teacher.examples)).start
    return replace(teacher, examples=teacher.examples[:count], targets=teacher.targets[:count])


def shared_batches(
    student: TrainableModel, teacher: TeacherOutputs, rows: Sequence[int], group: Group, turn: int
) -> Iterator[tuple[list[int], float]]:
    """Yield this member's batches of the rows, each with a weight of 1, or 0 if it is padding.

    The rows are dealt out by length, so that the members have like numbers of tokens.
    """
    ordered = sorted(rows, key=lambda row: token_count(teacher.examples[row].tokens))
    own = ordered[(group.rank + turn) % group.size :: group.size]
    batches = list(length_batches([teacher.examples[x].tokens for x in own], student.token_budget))
    passes = max(group.gather(len(batches))) if student.is_in_lockstep else 0
    yield from (([own[at] for at in batch], 1.0) for batch in batches)
    yield from [(ordered[:1], 0.0)] * (passes - len(batches))


@torch.no_grad()
def held_out_loss(
    student: TrainableModel, teachers: Sequence[TeacherOutputs], group: Group
) -> float:
    """Return the weighted mean KL on the held-out rows, which the members share out."""
    parts = []
    for index, teacher in enumerate(teachers):
        rows = held_out_rows(len(teacher.examples))
        total = 0.0
        for batch, weight in shared_batches(student, teacher, rows, group, index):
            total += weight * float(teacher.outputs.loss(*teacher.batch(student, batch)).sum())
        parts.append(total / teacher.prediction_count(rows))
    weights = [teacher.calibration_set.weight for teacher in teachers]
    # Rounding can take a model that is its teacher below zero.
    return max(sum(fmean(theirs, weights) for theirs in group.gather(parts)), 0.0)


def is_checked(step: int) -> bool:
    return step >= _FIRST_CHECK and step.bit_count() == 1


@dataclass(frozen=True)
class BestStep:
    """The step with the least held-out loss so far. Step 0 is the start."""

    start_loss: float
    loss: float
    step: int = 0
    #: The checks since, none of which was better.
    misses: int = 0

    def after(self, step: int, loss: float, is_last: bool) -> Self:
        """Return the best step once this one has been measured."""
        to_beat = min(_NOISE * self.loss, self.start_loss) if is_last else self.loss
        if loss < to_beat:
            return replace(self, loss=loss, step=step, misses=0)
        return replace(self, misses=self.misses + 1)

    @property
    def has_stalled(self) -> bool:
        return self.misses >= _PATIENCE
