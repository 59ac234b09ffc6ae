"""The paper's search space: four ridges and a scale for each block of layers."""

import math
from dataclasses import dataclass

import torch

from raymerge.assembly.candidate import Solve, grid_value
from raymerge.job import ROLES, Job
from raymerge.protocol import paper_protocol

Point = dict[str, float]

# Ridges lie on a lattice, or no two trials would ever share a Cholesky factor.
_RIDGES_PER_DECADE = 4
_SCALE_STEPS = 80
_MIX_STEPS = 10


@dataclass(frozen=True)
class Dimension:
    low: float
    high: float
    steps: int
    logarithmic: bool = False

    def value(self, unit: float) -> float:
        if self.logarithmic:
            return float(f"{self.low * (self.high / self.low) ** unit:.6g}")
        return float(f"{self.low + (self.high - self.low) * unit:.6g}")

    def unit(self, value: float) -> float:
        if self.low == self.high:
            return 0.0
        value = min(max(value, self.low), self.high)
        if self.logarithmic:
            return math.log(value / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


class Space:
    """Maps between named hyperparameters and lattice points of the unit cube."""

    def __init__(self, job: Job, generates: bool, depth: int) -> None:
        paper = paper_protocol(generates)
        self._method = job.method
        self._blocks = job.search.blocks or min(paper.blocks, depth)
        low, high = job.search.ridge or paper.ridge_range
        ridge_steps = max(1, round(_RIDGES_PER_DECADE * math.log10(high / low)))
        self.dimensions: dict[str, Dimension] = {}
        for block in range(self._blocks):
            for role in ROLES:
                self.dimensions[f"ridge.{block}.{role}"] = Dimension(low, high, ridge_steps, True)
            self.dimensions[f"scale.{block}"] = Dimension(*job.search.scale, _SCALE_STEPS)
        if job.method.statistics == "mixed":
            self.dimensions["mix"] = Dimension(0.0, 1.0, _MIX_STEPS)

    def snap(self, units: torch.Tensor) -> torch.Tensor:
        axes = self.dimensions.values()
        steps = units.new_tensor([axis.steps for axis in axes])
        is_free = units.new_tensor([axis.low < axis.high for axis in axes])
        return (units.clamp(0, 1) * steps).round() / steps * is_free

    def point(self, units: torch.Tensor) -> Point:
        pairs = zip(self.dimensions.items(), self.snap(units).tolist(), strict=True)
        return {name: axis.value(unit) for (name, axis), unit in pairs}

    def units(self, point: Point) -> torch.Tensor:
        units = [axis.unit(point[name]) for name, axis in self.dimensions.items()]
        return self.snap(torch.tensor(units, dtype=torch.float64))

    def start(self) -> Point:
        """The point nearest to the job's own `method`."""
        point = {"mix": self._method.mix}
        for block in range(self._blocks):
            where = (block, self._blocks)
            point[f"scale.{block}"] = grid_value(self._method.scale, *where, ROLES[0])
            for role in ROLES:
                point[f"ridge.{block}.{role}"] = grid_value(self._method.ridge, *where, role)
        return self.point(self.units(point))

    def solve(self, point: Point) -> Solve:
        blocks = range(self._blocks)
        return Solve(
            ridge=tuple(
                tuple(point[f"ridge.{block}.{role}"] for role in ROLES) for block in blocks
            ),
            scale=tuple((point[f"scale.{block}"],) * len(ROLES) for block in blocks),
            mix=point.get("mix", self._method.mix),
        )

    def at_bounds(self, point: Point) -> list[str]:
        """The hyperparameters for which a wider range might have found better."""
        pairs = zip(self.dimensions.items(), self.units(point).tolist(), strict=True)
        return [
            name
            for (name, axis), unit in pairs
            if unit in (0, 1) and axis.low < axis.high and name != "mix"
        ]
