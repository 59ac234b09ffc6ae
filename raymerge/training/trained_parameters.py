"""The parameters that the polish trains: whole weights, or a low-rank change to them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple, Self

import torch

from raymerge.training.distillation_data import DistillationData
from raymerge.training.lora import LoraAdapter
from raymerge.training.parallel import laid_like
from raymerge.training.trainable import TrainableModel
from raymerge.training.whitened_descent import Sides

ParameterGroup = dict[str, Any]
#: Gives, by the name of a weight, a function that makes the matrices which whiten its steps.
Whiteners = Callable[[], Mapping[str, Callable[[], Sides]]]


class Attached(NamedTuple):
    #: An optimiser's group for each parameter, with its peak `rate` and any whitening `sides`.
    groups: dict[str, ParameterGroup]
    #: Gives a trained weight, from its name and the student's tensor.
    trained: Callable[[str, torch.Tensor], torch.Tensor]


class TrainedParameters(ABC):
    #: The rank of the change to each matrix, or 0 where the student's own weights are trained.
    rank: int

    @abstractmethod
    def attached(
        self, student: TrainableModel, data: DistillationData, rates: Mapping[str, float]
    ) -> AbstractContextManager[Attached]:
        """Make the student trainable in the tensors that have a learning rate."""

    def cached(self) -> Self:
        """Return the same, but keeping on the host what a second polish would compute again."""
        return self


@dataclass(frozen=True)
class WholeWeights(TrainedParameters):
    #: Adam takes the weights that have none.
    whiteners: Whiteners = dict
    rank: int = 0

    @contextmanager
    def attached(
        self, student: TrainableModel, data: DistillationData, rates: Mapping[str, float]
    ) -> Iterator[Attached]:
        sides, groups = self.whiteners(), dict[str, ParameterGroup]()
        for name, rate in rates.items():
            weight = student.backbone.get_parameter(name).requires_grad_()
            groups[name] = {"params": [weight], "rate": rate}
            if name in sides:
                groups[name]["sides"] = partial(_laid_sides, sides[name], weight)
        yield Attached(groups, lambda _, weight: weight)

    def cached(self) -> Self:
        sides = {name: cache(partial(_on_host, each)) for name, each in self.whiteners().items()}
        return replace(self, whiteners=lambda: sides)


@dataclass(frozen=True)
class LowRankChanges(TrainedParameters):
    rank: int
    seed: int

    @contextmanager
    def attached(
        self, student: TrainableModel, data: DistillationData, rates: Mapping[str, float]
    ) -> Iterator[Attached]:
        with closing(LoraAdapter(data.layout, rates, self.rank, student.device, self.seed)) as lora:
            for calibration_set in data.calibration_sets:
                lora.attach(student.linear_modules(calibration_set.head))
            groups: dict[str, ParameterGroup] = {}
            for name, (up, down) in lora.factors.items():
                # `B` starts at zero, so its steps are the weight's. `A` has entries near rank^-½.
                groups[f"{name}/B"] = {"params": [up], "rate": rates[name]}
                groups[f"{name}/A"] = {"params": [down], "rate": 0.01 / self.rank**0.5}
            yield Attached(groups, lora.applied)


def _laid_sides(sides: Callable[[], Sides], weight: torch.Tensor) -> Sides:
    left, right = sides()
    return laid_like(left, weight), laid_like(right, weight)


def _on_host(sides: Callable[[], Sides]) -> Sides:
    left, right = sides()
    return left.cpu(), right.cpu()
