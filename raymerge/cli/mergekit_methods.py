"""A mergekit method and its parameters, as one of our plain methods."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from raymerge.cli.mergekit_slices import Slice, joined
from raymerge.config.anchor import BASE_WEIGHT
from raymerge.config.schedule import mapped
from raymerge.errors import RaymergeError

#: Our name, and mergekit's defaults for whether it elects signs, normalises and rescales.
_SUMS = {
    "task_arithmetic": ("task-arithmetic", False, False, False),
    "ties": ("ties", True, True, False),
    "dare_linear": ("dare", False, False, True),
    "dare_ties": ("dare-ties", True, False, True),
    "breadcrumbs": ("breadcrumbs", False, False, False),
    "breadcrumbs_ties": ("breadcrumbs", True, False, False),
    "della": ("della", True, True, True),
    "della_linear": ("della", False, False, True),
}
METHODS = ("linear", "slerp", "nuslerp", "multislerp", "model_stock", "sce", *_SUMS)
#: Those that need no `base_model`.
SYMMETRIC = ("linear", "nuslerp", "multislerp")
# Past this, mergekit's SCE weighs the experts by their sizes.
_SCE_THRESHOLD = 1e-6


class Translation:
    """Reads each parameter as mergekit does, and so ignores those that the method doesn't have."""

    def __init__(self, slices: Sequence[Slice], has_base: bool) -> None:
        self._slices, self._models, self._has_base = slices, slices[0].models, has_base
        self._experts = [name for name in self._models if name != BASE_WEIGHT]

    def method(self, theirs: str) -> dict[str, Any]:
        return self._sum(*_SUMS[theirs]) if theirs in _SUMS else getattr(self, f"_{theirs}")()

    def _sum(self, name: str, elects: bool, normalises: bool, rescales: bool) -> dict[str, Any]:
        normalises = bool(self._fixed("normalize", normalises))
        weights, scale = self._each("weight", self._experts), self._fixed("lambda", 1.0)
        method: dict[str, Any] = {"name": name, "scale": scale}
        if isinstance(weight := _common(weights), float) and weight > 0:
            method["scale"] = round(scale * (1 if normalises else weight), 8)
        else:
            method["weights"] = weights
        method["combine"] = "mean" if normalises else "sum"
        if name == "task-arithmetic":
            return method
        method |= (
            {"tensors": "all", "elect": elects}
            if name in ("della", "breadcrumbs")
            else {"tensors": "all"}
        )
        densities = self._each("density", self._experts, 1.0)
        if is_random := name.startswith(("dare", "della")):
            method["drop"] = _common(mapped(densities, lambda share: round(1 - share, 8)))
        else:
            method["density"] = _common(densities)
        if self._fixed("rescale", rescales):
            method["rescale"] = "norm"
        elif is_random:
            method["rescale"] = "none"
        if name == "della":
            method["spread"] = _common(self._each("epsilon", self._experts, 0.15))
        if name == "breadcrumbs":
            method["outliers"] = _common(self._each("gamma", self._experts, 0.01))
        return method

    def _linear(self) -> dict[str, Any]:
        names = [*self._experts, *[BASE_WEIGHT] * (self._has_base or BASE_WEIGHT in self._models)]
        weights = self._each("weight", names)
        if all(isinstance(weight, float) for weight in weights.values()):
            total = sum(weights.values())
            if not total or not (
                self._fixed("normalize", True) or math.isclose(total, 1, rel_tol=1e-6)
            ):
                raise RaymergeError(f"the weights add up to {total:g}. Make that 1.")
        elif not self._fixed("normalize", True):
            raise RaymergeError("parameters.normalize: weights that vary must be normalised.")
        return {"name": "average", "weights": weights}

    def _slerp(self) -> dict[str, Any]:
        if len(self._experts) != 1:
            raise RaymergeError("slerp takes `base_model` and one other. List two models.")
        along = self._schedule("t", None, None)
        weights = {BASE_WEIGHT: mapped(along, lambda t: round(1 - t, 8)), self._experts[0]: along}
        return {"name": "slerp", "weights": weights}

    def _nuslerp(self) -> dict[str, Any]:
        self._require("nuslerp_flatten", True)
        method: dict[str, Any] = self._spherical("slerp") | {"threshold": 1.0}
        if len(method["weights"]) != 2:
            raise RaymergeError("nuslerp takes two models besides any base. List two.")
        return method

    def _multislerp(self) -> dict[str, Any]:
        self._require("normalize_weights", True)
        return self._spherical("multi-slerp")

    def _spherical(self, name: str) -> dict[str, Any]:
        weights = self._each("weight", self._experts if self._has_base else list(self._models))
        return {"name": name, "of": "changes" if self._has_base else "weights", "weights": weights}

    def _model_stock(self) -> dict[str, Any]:
        self._require("filter_wise", False)
        return {"name": "model-stock"}

    def _sce(self) -> dict[str, Any]:
        density = self._schedule("select_topk", None, 1.0)
        return {"name": "sce", "density": density, "threshold": _SCE_THRESHOLD, "tensors": "all"}

    def _require(self, key: str, usual: bool) -> None:
        if self._fixed(key, usual) != usual:
            raise RaymergeError(f"parameters.{key}: we have only {str(usual).lower()}. Remove it.")

    def _fixed(self, key: str, default: float) -> float:
        if not isinstance(value := self._schedule(key, None, float(default)), float):
            raise RaymergeError(f"parameters.{key}: it can't vary here. Give one value.")
        return value

    def _each(self, key: str, names: Sequence[str], default: float | None = None) -> dict[str, Any]:
        return {name: self._schedule(key, name, default) for name in names}

    def _schedule(self, key: str, model: str | None, default: float | None) -> Any:
        return joined(self._slices, key, model, default)


def _common(by_expert: Mapping[str, Any]) -> Any:
    """Return the value that all experts have, or else all their values."""
    first, *others = by_expert.values()
    return first if all(repr(other) == repr(first) for other in others) else dict(by_expert)
