"""Merge rules that other packages install, as functions with attributes."""

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import EntryPoint
from pathlib import Path
from typing import Any

import torch

from raymerge.errors import RaymergeError
from raymerge.methods.rules.rule import MergeRule

#: The attributes that a plug-in's function may have, and the field that each sets.
_PLUG_IN_ATTRIBUTES = {
    "usual_scale": "default_scale",
    "scales": "scales",
    "searched": "searched",
    "tensors": "tensors",
}


def installed_method(point: EntryPoint) -> MergeRule:
    try:
        function = point.load()
        # The function may call on any file of its package.
        folders = getattr(sys.modules[point.module.partition(".")[0]], "__path__", [])
        files = {Path(inspect.getfile(function))}.union(*(Path(x).rglob("*.py") for x in folders))
        source = "\n".join(file.read_text(errors="replace") for file in sorted(files))
    except Exception as error:  # It is the user's code.
        raise RaymergeError(
            f"the method '{point.name}' can't be loaded from {point.value} ({error!r}). Correct it."
        ) from None
    given = {
        field: getattr(function, attribute)
        for attribute, field in _PLUG_IN_ATTRIBUTES.items()
        if hasattr(function, attribute)
    }
    checked = partial(_checked, point.name, function)
    checked.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return MergeRule(checked, **given, source=f"{point.value}\n{source}")


def _checked(
    name: str, function: Callable[..., Any], deltas: Sequence[torch.Tensor], /, **options: Any
) -> torch.Tensor:
    merged, first = function(deltas, **options), deltas[0]
    if not isinstance(merged, torch.Tensor) or merged.shape != first.shape:
        given = list(merged.shape) if isinstance(merged, torch.Tensor) else type(merged).__name__
        raise RaymergeError(
            f"the method '{name}' gave {given}. Return a tensor of shape {list(first.shape)}."
        )
    return merged.detach().to(first.dtype)
