"""Where a chart's marks go. The page's template draws them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

_PADDING = 0.04


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    is_log: bool = False

    @classmethod
    def around(cls, values: Iterable[float], may_be_log: bool = False) -> "Axis":
        low, high = min(values := list(values)), max(values)
        if may_be_log and low > 0 and high > 30 * low:
            return cls(low / 1.3, high * 1.3, is_log=True)
        padding = _PADDING * (high - low) or 1
        return cls(low - padding, high + padding)

    def at(self, value: float) -> float:
        """Return a value's position, in percent of the axis."""
        low, high, position = (
            math.log(x) if self.is_log else x for x in (self.low, self.high, value)
        )
        return round(100 * (position - low) / (high - low), 2)

    def ticks(self, maximum: int = 6) -> list[float]:
        if self.is_log:
            powers = range(math.ceil(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
            return [10.0**power for power in powers[:: math.ceil(len(powers) / maximum)]]
        minimum = (self.high - self.low) / maximum
        unit = 10.0 ** math.floor(math.log10(minimum))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= minimum)
        counts = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [round(count * step, 12) for count in counts]
