"""One worker's part in the rounds. It has a share of every set's rows, and owns some layers.

A layer's owner sends its weights to the others, and they send their sums for it back.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest

import torch

from raymerge.errors import RaymergeError
from raymerge.models.layout.layers import Weights
from raymerge.models.memory import FreeMemory, TensorCache
from raymerge.models.resident import ResidentModel
from raymerge.solvers.two_sided.group_sums import GroupSums, Moments, OffloadedSums, ReplicatedSums
from raymerge.solvers.two_sided.measuring import add_to_moments, moment_widths_of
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
from raymerge.training.arrangement import Parallelism, PassMemory
from raymerge.training.group import CheckpointTimer, Group, Step
from raymerge.training.held_out import held_out_loss, shared_batches
from raymerge.training.parallel import parallel_student
from raymerge.training.trainable import TrainableModel

#: A round reports after its moments, its solves and its step.
STEPS_A_ROUND = 3
_SECONDS_BETWEEN_SAMPLES = 2
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RoundsWork:
    rounds: Sequence[Round]
    #: How many of them the store has, and what they reached.
    done: int
    start: Iterate
    checkpoint_seconds: float
    memory: PassMemory
    #: What the solves take of the host, besides the tensors that stay there.
    host_bytes: float
    stops_early: bool = False
    #: If they may stop early, no round starts that is likely to end later than this.
    seconds: float = math.inf

    def run(self, model: ResidentModel, group: Group) -> Iterator[Step]:
        last, timer = self.rounds[-1], CheckpointTimer(group, self.checkpoint_seconds)
        data = last.distillation
        arrangement = self.memory.arranged(replace(group, room=group.room.less(0, self.host_bytes)))
        log.debug("The rounds have %s.", arrangement)
        is_plain = arrangement.way == Parallelism.REPLICAS
        # An eighth more, since the layers don't divide evenly among the members.
        offloaded = 0 if is_plain else min(9 / 8 / group.size, 1) * self.memory.sums
        # The sums are gone before the solves, and so can use their room.
        for_sums, room = arrangement.spare.split(max(offloaded - arrangement.idle, 0))
        for_sums = for_sums.plus(arrangement.idle)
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
        with (
            parallel_student(data, model, arrangement, group) as student,
            OwnedLayers(group.owned(data.layout.layers), last, self.start, room) as owned,
        ):
            owned.restore(self.rounds[self.done - 1] if self.done else None)
            member = _Member(last, student, group, owned, None if is_plain else for_sums)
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
    def __init__(
        self,
        last: Round,
        student: TrainableModel,
        group: Group,
        owned: OwnedLayers,
        for_sums: FreeMemory | None,
    ) -> None:
        """Keep the sums that this member owns in `for_sums` or, with None, all on the device."""
        self._data, self._group, self._owned = last.distillation, group, owned
        self._student, self._for_sums, layers = student, for_sums, self._data.layout.layers
        indices = range(len(self._data.calibration_sets))
        self._teachers = list(map(self._data.teacher_outputs, indices))
        self._widths = {k: width for x in layers for k, width in moment_widths_of(x).items()}
        ranks = group.owners(layers)
        #: By the name of a tensor or a moment.
        self._owners = {k: ranks[x.name] for x in layers for k in (*x.shapes, *moment_widths_of(x))}

    def measure(self, this: Round, index: int) -> None:
        """Leave one calibration set's moments with their owners."""
        teacher, group, student = self._teachers[index], self._group, self._student
        # The change in output from here to the teacher is the gradient's mean along the way,
        # and the gradient halfway is a second-order estimate of that.
        self._load(self._owned.weights(halfway_to=teacher.calibration_set.teacher))
        earlier = partial(self._owned.factor, index)
        moments = Moments(self._widths, self._owners, this.rank, earlier, student.device)
        rows = round_rows(len(teacher.examples), this.number)
        with ExitStack() as stack:
            sums: GroupSums
            if self._for_sums:
                cache = stack.enter_context(TensorCache(student.device, self._for_sums))
                sums = OffloadedSums(moments, group, cache)
            else:
                sums = ReplicatedSums(moments, group)
            batches = shared_batches(student, teacher, rows, group, index)
            add_to_moments(student, self._data.layout, teacher, batches, sums.add)
            for name, total in sums.finished():
                if not total.is_finite():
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
        weights = ((x, self._student.backbone.get_parameter(x)) for x in self._data.layout.shapes)
        # An offloaded weight has no storage here, and is sent whenever its layer runs.
        self._group.broadcast((x.data, self._owners[name]) for name, x in weights if not x.is_meta)
