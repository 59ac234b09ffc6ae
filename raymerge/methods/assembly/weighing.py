"""An anchor's weights and options, for each expert and each tensor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from raymerge.config.anchor import BASE_WEIGHT
from raymerge.config.schedule import TensorPosition, is_by_expert, value_at
from raymerge.models.layout.layers import Layer, Layout
from raymerge.models.layout.parts import component_of

#: One value for all experts, or one for each.
ByExpert = float | Sequence[float]


def of_expert(value: ByExpert, expert: int) -> float:
    return value[expert] if isinstance(value, Sequence) else value


def position_of(layout: Layout, layer: Layer, name: str) -> TensorPosition:
    place = layer.index or 0, layout.depth, name in layer.after_layers
    return TensorPosition(layout.names.saved(name), component_of(layer, name), *place)


@dataclass(frozen=True)
class Weighing:
    #: Each expert's index, by every name that the job has for it.
    indices: Mapping[str, int] = field(default_factory=dict)
    weights: Mapping[str, Any] = field(default_factory=dict)

    def of_experts(self, position: TensorPosition) -> list[float]:
        return self._by_expert(self.weights, position, 1.0)

    def of_base(self, position: TensorPosition) -> float | None:
        is_named = BASE_WEIGHT in self.weights and BASE_WEIGHT not in self.indices
        return _or(value_at(self.weights[BASE_WEIGHT], position), 1.0) if is_named else None

    def option(self, given: Any, position: TensorPosition, default: Any) -> Any:
        if not isinstance(given, dict | list):
            return given
        if is_by_expert(given, self.indices):
            return self._by_expert(given, position, default)
        return _or(value_at(given, position), default)

    def _by_expert(self, given: Any, position: TensorPosition, default: float) -> list[float]:
        values = [default] * len(set(self.indices.values()))
        for name in given.keys() & self.indices.keys():
            values[self.indices[name]] = _or(value_at(given[name], position), default)
        return values


def _or(value: float | None, default: float) -> float:
    return default if value is None else value
