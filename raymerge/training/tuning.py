"""The settings of a polish that a search can tune, besides its start."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from raymerge.config.job import Polish


@dataclass(frozen=True)
class Tuning:
    step_factor: float = 1.0
    #: By calibration set. One that isn't named has 1.
    balance: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, polish: Polish) -> Self:
        return cls(polish.step_factor or 1.0, polish.balance or {})

    def to_keys(self) -> dict[str, Any]:
        """Return the keys of a job's `polish` that differ from their defaults."""
        keys: dict[str, Any] = {"step_factor": self.step_factor} if self.step_factor != 1 else {}
        balance = {name: weight for name, weight in sorted(self.balance.items()) if weight != 1}
        return keys | ({"balance": balance} if balance else {})
