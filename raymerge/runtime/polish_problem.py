"""Scores one ASHA rung of a trial that is a short polish."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from raymerge.evaluation.grading import EvalRequest, ScoreRequest
from raymerge.methods.lattice import Point
from raymerge.models.memory import FreeMemory
from raymerge.runtime.problem import Problem
from raymerge.runtime.worker import Outcome, Worker
from raymerge.training.arrangement import PassMemory
from raymerge.training.change_sizes import change_sizes
from raymerge.training.distiller import Distiller
from raymerge.training.group import Group
from raymerge.training.schedule import Schedule

_ALONE = Group(FreeMemory(None, 0))


@dataclass(frozen=True, kw_only=True)
class PolishProblem(Problem):
    """Each rung trains from the start again, so a lost worker takes no state with it.

    Its learning rate also decays to the end, without which high rates would look worse than they
    are.
    """

    distiller: Distiller
    #: For each rung.
    steps: Sequence[int]
    memory: PassMemory

    def _outcome(self, worker: Worker, point: Point, rung: int, asked: EvalRequest) -> Outcome:
        start = self._candidate(point)

        def train() -> Mapping[str, torch.Tensor]:
            schedule, tuning = Schedule(self.steps[rung]), self.space.tuning(point)
            distiller = replace(self._cached, schedule=schedule, tuning=tuning)
            weights, group = worker.unkept_weights(start), worker.alone()
            arrangement = self.memory.arranged(group)
            return distiller.polished_alone(worker.model, weights, group, arrangement)

        return worker.score_trained(train, ScoreRequest(start, asked))

    @cached_property
    def _cached(self) -> Distiller:
        """The distiller, with what all of one worker's trials share."""
        sizes = change_sizes(self.distiller.distillation, _ALONE)
        parameters = self.distiller.parameters.cached()
        return replace(self.distiller, parameters=parameters, sizes=lambda *_: sizes)
