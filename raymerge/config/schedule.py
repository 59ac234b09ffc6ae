"""A number that may vary by depth and by component, such as an expert's weight."""

from collections.abc import Callable, Collection, Iterator
from fnmatch import fnmatchcase
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import BeforeValidator, TypeAdapter, ValidationError

from raymerge.config.values import ROLES

GRADIENT, REST, OUTPUT = "gradient", "rest", "output"
COMPONENTS = ("attention", "mlp", *ROLES, "norms", "embeddings", OUTPUT)
_FORMS = "give a number, a list with an entry for each block of layers, or a mapping"


class TensorPosition(NamedTuple):
    """Where a tensor is. One outside the layers counts as in the first."""

    name: str
    component: str
    layer: int
    depth: int
    follows_layers: bool = False


def schedule(number: Any, within: Any = None) -> Any:
    """Return the type of a schedule that is such a `number`, or has values of the type `within`."""
    alone, leaf = TypeAdapter(number), TypeAdapter(within or number)

    def checked(value: Any) -> Any:
        return walked(value, alone)

    def walked(value: Any, adapter: TypeAdapter[Any] = leaf) -> Any:
        if isinstance(value, dict) and value:
            gradient = value.get(GRADIENT, [0])
            is_flat = isinstance(gradient, list) and not any(map(_is_nested, gradient))
            if GRADIENT in value and (len(value) > 1 or not is_flat):
                raise ValueError(f"`{GRADIENT}` stands alone, with a list of numbers")
            return {str(key): walked(inner) for key, inner in value.items()}
        if isinstance(value, list) and value:
            return list(map(walked, value))
        try:
            return adapter.validate_python(None if isinstance(value, bool) else value)
        except ValidationError as invalid:
            problem = invalid.errors()[0]
            raise ValueError(_FORMS if "float" in problem["type"] else problem["msg"]) from None

    forms = number | list[Any] | dict[str, Any]
    return Annotated[Any, BeforeValidator(checked, json_schema_input_type=forms)]


def value_at(given: Any, position: TensorPosition) -> float | None:
    """Return a schedule's value for a tensor, or None if it gives none. The first match counts."""
    if isinstance(given, list):
        return value_at(given[position.layer * len(given) // position.depth], position)
    if not isinstance(given, dict):
        return None if given is None else float(given)
    if points := given.get(GRADIENT):
        return along(points, position.layer / (position.depth - 1) if position.depth > 1 else 1)
    own = (
        position.component,
        position.component.partition("_")[0],
        *[OUTPUT] * position.follows_layers,
    )
    keys = [key for key in given if key in own or fnmatchcase(position.name, key)]
    values = (value_at(given.get(key), position) for key in (*keys, REST))
    return next((value for value in values if value is not None), None)


def along(points: list[float], share: float) -> float:
    """Return a gradient's value at this share of the way from its first point to its last."""
    return float(np.interp(share, np.linspace(0, 1, len(points)), points))


def selectors(given: Any) -> Iterator[str]:
    """Yield each key of a schedule that chooses tensors."""
    if isinstance(given, dict):
        yield from (key for key in given if key not in (GRADIENT, REST))
    for inner in given.values() if isinstance(given, dict) else given if _is_nested(given) else ():
        yield from selectors(inner)


def is_by_expert(given: Any, experts: Collection[str]) -> bool:
    return isinstance(given, dict) and all(key in experts for key in given)


def mapped(given: Any, change: Callable[[float], float]) -> Any:
    if isinstance(given, dict):
        return {key: mapped(inner, change) for key, inner in given.items()}
    return [mapped(x, change) for x in given] if isinstance(given, list) else change(given)


def _is_nested(value: Any) -> bool:
    return isinstance(value, dict | list)
