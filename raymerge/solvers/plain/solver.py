"""Searching a plain method's weight for each expert, by merging the experts anew in each trial."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from raymerge.config.job import Job
from raymerge.config.schedule import mapped
from raymerge.methods.assembly.anchors import AnchorBuilder
from raymerge.methods.assembly.candidate import Params
from raymerge.methods.lattice import Dimension, Point
from raymerge.methods.rules import rule_of
from raymerge.methods.space import Space
from raymerge.pipeline.solver import Solver
from raymerge.tasks.plan import Plan

_FACTOR = Dimension(0.0, 2.5, 50, adjustable=False)
_DEFAULT_TRIALS, _TRIALS_A_DIMENSION, _MAX_BLOCKS = 100, 12, 4


@dataclass(frozen=True)
class WeightParams(Params):
    #: The method's `weights`, as JSON, so that they can be hashed.
    weights: str
    builder: AnchorBuilder = field(compare=False)

    def task_vectors(self) -> AnchorBuilder:
        return self.builder.with_weights(json.loads(self.weights))

    def to_key(self) -> dict[str, Any]:
        return {"weights": self.weights}

    def to_recipe(self, plan: Plan, anchor: dict[str, Any]) -> dict[str, Any]:
        return anchor | {"weights": json.loads(self.weights)}


class PlainSolver(Solver):
    """A plain method. It runs trials only if the job asks for some, or gives time for them."""

    @property
    def trials(self) -> int | None:
        job, rule = self.plan.job, rule_of(self.plan.job.method.anchor)
        is_slow = rule.decompositions(2) or rule.needs_grams or rule.needs_teachers
        if is_slow or not rule.takes("weights"):
            return 0
        return self._trials_or(_DEFAULT_TRIALS if job.budget else 0)

    def space(self, builder: AnchorBuilder | None = None, tried: Point | None = None) -> Space:
        plan = self.plan
        if builder is None or (self.trials == 0 and not tried):
            return super().space()
        names = [expert.name for expert in plan.experts]
        allowed = (self.trials or _DEFAULT_TRIALS) // (_TRIALS_A_DIMENSION * len(names))
        blocks = plan.job.search.blocks or max(min(allowed, _MAX_BLOCKS, plan.layout.depth), 1)
        return WeightSpace(plan.job, names, len(tried) // len(names) if tried else blocks, builder)


class WeightSpace(Space):
    """For each expert and each block of layers, a factor on the job's own weight."""

    def __init__(
        self, job: Job, experts: Sequence[str], blocks: int, builder: AnchorBuilder
    ) -> None:
        super().__init__(job, True, 1)
        self._experts, self._blocks, self._builder = experts, blocks, builder
        self._weights = job.method.anchor.weights or {}
        self.dimensions = {f"weight.{x}.{at}": _FACTOR for x in experts for at in range(blocks)}

    def favouring(self, experts: Collection[str]) -> list[Point]:
        chosen = [x for x in self._experts if x in experts]
        names = [f"weight.{x}.{block}" for x in chosen for block in range(self._blocks)]
        return [self.start() | dict.fromkeys(names, factor) for factor in (1.5, 2)]

    def change(self, point: Point) -> WeightParams:
        weights: dict[str, Any] = dict(self._weights)
        for name in self._experts:
            factors = [point[f"weight.{name}.{block}"] for block in range(self._blocks)]
            weights[name] = _times(weights.get(name, 1.0), factors)
        return WeightParams(json.dumps(weights), self._builder)

    def _given(self) -> Point:
        return dict.fromkeys(self.dimensions, 1.0)


def _times(given: Mapping[str, Any] | float, factors: Sequence[float]) -> Any:
    """Return a schedule times a factor for each block. An inner list counts over all layers."""

    def scaled(factor: float) -> Any:
        whole = (
            {"rest": 1.0, **given} if isinstance(given, dict) and "gradient" not in given else given
        )
        return mapped(whole, lambda weight: round(weight * factor, 9))

    return list(map(scaled, factors)) if factors[1:] else scaled(factors[0])


SOLVER = PlainSolver
