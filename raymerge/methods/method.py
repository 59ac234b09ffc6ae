"""What is known of a method: its function, and how it is tuned."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import EntryPoint
from pathlib import Path
from typing import Any, Literal

import torch

from raymerge.errors import RaymergeError

SCALES_NEAR_ONE = (0.6, 0.8, 1.0, 1.2, 1.4, 1.6, 1.8, 2.0)
#: Parameters that the run supplies, with an item for each expert.
_SUPPLIED = ("grams", "fishers", "cutoffs", "seeds")


@dataclass(frozen=True)
class MergeMethod:
    merge: Callable[..., torch.Tensor]
    #: What `raymerge merge` takes. A search chooses among `scales` and the `searched` options.
    usual_scale: float = 1.0
    scales: Sequence[float] = SCALES_NEAR_ONE
    searched: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    #: What `merge` serves. The other tensors take the mean.
    tensors: Literal["linear", "all"] = "linear"
    #: An installed method's code, so that a change to it isn't answered from the store.
    source: str | None = None

    def takes(self, parameter: str) -> bool:
        return parameter in inspect.signature(self.merge).parameters

    @property
    def needs_grams(self) -> bool:
        return self.takes("grams")

    @property
    def defaults(self) -> dict[str, Any]:
        """Of its options."""
        _, *parameters = inspect.signature(self.merge).parameters.values()
        return {own.name: own.default for own in parameters if own.name not in _SUPPLIED}


def installed_method(point: EntryPoint) -> MergeMethod:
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
    keys = ("usual_scale", "scales", "searched", "tensors")
    given = {key: getattr(function, key) for key in keys if hasattr(function, key)}
    checked = partial(_checked, point.name, function)
    checked.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return MergeMethod(checked, **given, source=f"{point.value}\n{source}")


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
