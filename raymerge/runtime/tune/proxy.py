"""Tune's trainable, which passes each rung to a worker that it has borrowed.

It imports no torch, so it starts quickly, and Tune can replace it without costing an engine.
"""

import math
from dataclasses import astuple, dataclass
from typing import Any

import ray
from ray import tune
from ray.exceptions import RayError

from raymerge.runtime.losses import Fault


@dataclass(frozen=True)
class TrialConfig:
    """A trial's config, in an object that Tune doesn't look into."""

    host: str
    order: tuple[int, dict[str, float], list[Any]]


class TrialProxy(tune.Trainable):
    def setup(self, config: dict[str, Any]) -> None:
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._name, (self._number, self._point, records) = astuple(new_config["assigned"])
        self._records, self._host = list(records), None
        return True

    def step(self) -> dict[str, Any]:
        try:
            host: Any = self._host or ray.get_actor(self._name)
        except ValueError:
            return _ended_by(Fault("The worker was gone.", is_node_loss=True))
        self._host = host
        try:
            lines, result = ray.get(host.call.remote((self._number, self._point, self._records)))
        except RayError as error:
            return _ended_by(Fault.of(error))
        self._records += result.get("rung", [])
        return {**result, "lines": lines}


def _ended_by(fault: Fault) -> dict[str, Any]:
    return {"score": math.nan, "fault": fault, "done": True}
