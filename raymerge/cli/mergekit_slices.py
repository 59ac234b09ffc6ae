"""A parameter that mergekit gives for each slice of the layers, as one of our schedules."""

import glob
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from raymerge.config.schedule import GRADIENT, OUTPUT, REST, along
from raymerge.errors import RaymergeError

Parameters = Mapping[str, Any]


@dataclass(frozen=True)
class Slice:
    #: None for all layers, however many they are.
    depth: int | None
    #: The slice's own parameters, and then the whole configuration's.
    shared: Sequence[Parameters]
    #: By our names, with `BASE_WEIGHT` for the base if it is listed.
    models: Mapping[str, Parameters]

    def schedule(self, key: str, model: str | None, default: float | None) -> Any:
        """Join a model's filters with the shared ones, to which mergekit falls back."""
        found: dict[str, Any] = {}
        scopes = self.models.get(model or "", {}), *self.shared, {key: default}
        for given in (scope[key] for scope in scopes if scope.get(key) not in (None, [])):
            for pattern, value in _filters(given, key):
                if pattern == REST:
                    return found | {REST: value} if found else value
                found.setdefault(pattern, value)
        owner = f" of {model}" if model else ""
        raise RaymergeError(
            f"parameters.{key}{owner}: some tensors have none. Add a value for all."
        )


def joined(slices: Sequence[Slice], key: str, model: str | None, default: float | None) -> Any:
    """Return a parameter's schedule over all layers. A gradient starts anew in each slice."""
    given = [each.schedule(key, model, default) for each in slices]
    if not given[1:] or all(isinstance(x, float) and x == given[0] for x in given):
        return given[0]
    layers = [
        _at(schedule, layer / (depth - 1) if depth > 1 else 1)
        for schedule, depth in zip(given, (x.depth or 1 for x in slices), strict=True)
        for layer in range(depth)
    ]
    changes = (at for at in range(1, len(layers)) if repr(layers[at]) != repr(layers[at - 1]))
    blocks = layers[:: math.gcd(len(layers), *changes)]
    return {OUTPUT: _at(given[-1], 0), "embeddings": _at(given[0], 0), REST: blocks}


def _at(schedule: Any, share: float) -> Any:
    if not isinstance(schedule, dict):
        return schedule
    if GRADIENT in schedule:
        return round(along(schedule[GRADIENT], share), 9)
    return {pattern: _at(inner, share) for pattern, inner in schedule.items()}


def _filters(given: Any, key: str) -> list[tuple[str, Any]]:
    entries = given if isinstance(given, list) else [given]
    if not all(isinstance(entry, dict) for entry in entries):
        points = [_number(entry, key) for entry in entries]
        return [(REST, {GRADIENT: points} if len(set(points)) > 1 else points[0])]
    return [
        (REST if text in (None, "*") else f"*{glob.escape(str(text))}*", value)
        for entry in entries
        for text in [entry.get("filter")]
        for inner, value in _filters(entry.get("value"), key)
        if inner == REST or _refuse_nesting(key)
    ]


def _refuse_nesting(key: str) -> bool:
    raise RaymergeError(
        f"parameters.{key}: filters within filters can't be imported. Flatten them."
    )


def _number(given: Any, key: str) -> float:
    try:
        number = float(given)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise RaymergeError(f"parameters.{key}: {given!r} isn't a number. Give one.")
    return number
