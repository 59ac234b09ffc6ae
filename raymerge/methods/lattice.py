"""Named hyperparameters as lattice points of the unit cube."""

import math
from dataclasses import dataclass

import torch

Point = dict[str, float]


@dataclass(frozen=True)
class Dimension:
    low: float
    high: float
    steps: int
    logarithmic: bool = False
    #: Whether a job key sets the range, so that a winner at its edge is worth a notice.
    adjustable: bool = True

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


class Lattice:
    def __init__(self, dimensions: dict[str, Dimension]) -> None:
        self.dimensions = dimensions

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

    def at_bounds(self, point: Point) -> list[str]:
        """List the hyperparameters for which a wider range might have found better."""
        pairs = zip(self.dimensions.items(), self.units(point).tolist(), strict=True)
        return [
            name
            for (name, axis), unit in pairs
            if unit in (0, 1) and axis.low < axis.high and axis.adjustable
        ]
