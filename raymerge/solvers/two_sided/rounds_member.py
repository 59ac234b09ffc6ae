"""One worker's part in the rounds. It has a share of every set's rows, and owns some layers.

A layer's owner sends its weights to the others, and they send their sums for it back.
"""

import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest

import torch

from raymerge.errors import RaymergeError
from raymerge.models.layout.layers import Weights
from raymerge.models.resident import ResidentModel
from raymerge.solvers.two_sided.measuring import add_to_moments, moment_widths_of
from raymerge.solvers.two_sided.moments import DenseSum, MomentSum, SketchedSum, sketch_probes
from raymerge.solvers.two_sided.owned_layers import OwnedLayers
from raymerge.solvers.two_sided.rounds import (
    MIN_GAIN,
    PROBED_STEPS,
    Iterate,
    Round,
    best_step,
    gain_at,
    round_rows,
)
from raymerge.training.group import CheckpointTimer, Group, Step
from raymerge.training.held_out import held_out_loss, share_of

#: A round reports after its moments, its solves and its step.
STEPS_A_ROUND = 3
_SECONDS_BETWEEN_SAMPLES = 2


@dataclass(frozen=True)
class RoundsWork:
    rounds: Sequence[Round]
    #: How many of them the store has, and what they reached.
    done: int
    start: Iterate
    checkpoint_seconds: float
    #: What the passes and the solves take, of the device and of the host. Tensors stay in the rest.
    working_bytes: tuple[float, float]
    stops_early: bool = False
    #: If they may stop early, no round starts that is likely to end later than this.
    seconds: float = math.inf

    def run(self, model: ResidentModel, group: Group) -> Iterator[Step]:
        last, timer = self.rounds[-1], CheckpointTimer(group, self.checkpoint_seconds)
        layers, room = last.distillation.layout.layers, group.room.less(*self.working_bytes)
        deadline = time.monotonic() + self.seconds
        sampled = time.monotonic()

        def pause(done: int) -> Step:
            """Let the driver see the machine's speed, and end the round if its budget is gone."""
            nonlocal sampled
            if math.isinf(deadline) or time.monotonic() - sampled < _SECONDS_BETWEEN_SAMPLES:
                return Step(done)
            speed, sampled = last.distillation.settings.present_speed(), time.monotonic()
            return Step(done, speed=speed)

        yield Step(STEPS_A_ROUND * self.done)
        with OwnedLayers(group.owned(layers), last, self.start, room) as owned:
            owned.restore(self.rounds[self.done - 1] if self.done else None)
            member = _Member(last, model, group, owned)
            for this in self.rounds[self.done :]:
                before, started = STEPS_A_ROUND * this.number, time.monotonic()
                for index in range(len(this.moment_artifacts)):
                    member.measure(this, index)
                    yield pause(before)
                yield Step(before + 1, "Moments measured.")
                # Every member yields as often as the one that has the most matrices.
                most = max(group.gather(sum(len(layer.matrices) for layer in owned.layers)))
                for _ in zip_longest(owned.solve(this), range(most)):
                    yield pause(before + 1)
                yield Step(before + 2, "Solved.")
                divergences = [member.divergence(step) for step in PROBED_STEPS]
                step = best_step(divergences)
                may_stop, is_slight = (
                    self.stops_early and not this.is_last,
                    gain_at(step, divergences) < MIN_GAIN,
                )
                is_late = may_stop and group.gather(2 * time.monotonic() - started > deadline)[0]
                if may_stop and (is_slight or is_late):
                    # It is stored in the last one's place, with all that only the last one makes.
                    this = replace(last, number=this.number)
                    if this.with_responses:
                        deque(owned.solve(this), maxlen=0)
                owned.take_step(step)
                if saves := this.is_last or timer.is_due():
                    owned.save(this)
                    timer.restart()
                note = f"Step {step:g}, from a held-out KL of {divergences[0]:.4f}."
                yield Step(
                    before + 3, note, saves, group.size, this.is_last, is_late and not is_slight
                )
                if this.is_last:
                    return


class _Member:
    def __init__(self, last: Round, model: ResidentModel, group: Group, owned: OwnedLayers) -> None:
        self._data, self._group, self._owned = last.distillation, group, owned
        self._student, layers = self._data.student(model), self._data.layout.layers
        indices = range(len(self._data.calibration_sets))
        self._teachers = list(map(self._data.teacher_outputs, indices))
        self._widths = {k: width for x in layers for k, width in moment_widths_of(x).items()}
        ranks = group.owners(layers)
        #: By the name of a tensor or a moment.
        self._owners = {k: ranks[x.name] for x in layers for k in (*x.shapes, *moment_widths_of(x))}

    def measure(self, this: Round, index: int) -> None:
        """Leave one calibration set's moments with their owners."""
        teacher, group, owners = self._teachers[index], self._group, self._owners
        # The change in output from here to the teacher is the gradient's mean along the way,
        # and the gradient halfway is a second-order estimate of that.
        self._load(self._owned.weights(halfway_to=teacher.calibration_set.teacher))
        sums = self._new_sums(index, this.rank)
        rows = share_of(teacher, round_rows(len(teacher.examples), this.number), group, index)
        added = add_to_moments(self._student, self._data.layout, teacher, rows, sums)
        names = sorted(set().union(*group.gather(added)))
        group.reduce((total, owners[name]) for name in names for total in sums[name].totals)
        for name in names:
            if owners[name] == group.rank:
                if not (total := sums.pop(name)).is_finite():
                    raise RaymergeError(
                        f"The gradients on the rows of {teacher.calibration_set.teacher} are NaN "
                        "or overflow. Lower `method.anchor.scale`, or use `method: bmm`."
                    )
                self._owned.keep_moment(index, name, total.moment())

    @torch.no_grad()
    def divergence(self, step: float) -> float:
        """Return the weighted mean KL on the held-out rows, at this step toward the solution."""
        self._load(self._owned.weights(step))
        return held_out_loss(self._student, self._teachers, self._group)

    def _load(self, owned: Weights) -> None:
        self._student.load(owned)
        parameter, names = self._student.backbone.get_parameter, self._data.layout.shapes
        self._group.broadcast((parameter(name).data, self._owners[name]) for name in names)

    def _new_sums(self, index: int, rank: int | None) -> dict[str, MomentSum]:
        device, owners = self._student.device, self._owners
        if rank is None:
            return {name: DenseSum(width, device) for name, width in self._widths.items()}
        probes = {
            name: sketch_probes(width, rank, device, self._owned.factor(index, name))
            if owners[name] == self._group.rank
            else torch.empty(width, min(rank, width), device=device)
            for name, width in self._widths.items()
        }
        self._group.broadcast((each, owners[name]) for name, each in probes.items())
        return {name: SketchedSum(each) for name, each in probes.items()}
