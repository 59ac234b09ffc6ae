"""The workers that do one piece of work together, through torch's default process group."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import distributed

from raymerge.models.layout.layers import Layer
from raymerge.models.memory import FreeMemory
from raymerge.training.schedule import Revisions

Value = TypeVar("Value")


class Step(NamedTuple):
    """What a group reports of its progress. Every member reports at the same points."""

    done: int
    note: str = ""
    #: Whether all that was done is now in the store, so that another group could go on from it.
    is_saved: bool = False
    workers: int = 1
    is_last: bool = False
    #: Whether it is the last for want of time.
    is_late: bool = False
    #: The changes that have been made to the number of steps so far.
    revisions: Revisions = ()
    #: The first member's `present_speed`, if it has just taken that.
    speed: float | None = None
    #: What a checkpoint needs besides its tensors, as JSON.
    state: dict[str, Any] | None = None
    #: The step whose weights the polish ends with, if that isn't its last.
    kept: int | None = None


@dataclass(frozen=True)
class Group:
    """One member's view. A worker on its own is a group of one, which needs no process group."""

    room: FreeMemory
    rank: int = 0
    size: int = 1

    def owners(self, layers: Sequence[Layer]) -> dict[str, int]:
        """Give each layer a rank, so that the ranks have like numbers of linear weights."""

        def weights(layer: Layer) -> int:
            return sum(math.prod(layer.shapes[name]) for name in layer.matrices)

        loads, owners = [0] * self.size, {}
        for layer in sorted(layers, key=weights, reverse=True):
            owners[layer.name] = rank = loads.index(min(loads))
            loads[rank] += weights(layer)
        return owners

    def owned(self, layers: Sequence[Layer]) -> list[Layer]:
        owners = self.owners(layers)
        return [layer for layer in layers if owners[layer.name] == self.rank]

    def gather(self, value: Value) -> list[Value]:
        """Return each member's value, in the order of their ranks."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def broadcast(self, tensors: Iterable[tuple[torch.Tensor, int]]) -> None:
        """Fill each tensor from the member whose rank comes with it."""
        for tensor, owner in tensors if self.size > 1 else ():
            distributed.broadcast(tensor, owner)

    def reduce(self, tensors: Iterable[tuple[torch.Tensor, int]]) -> None:
        """Sum each tensor onto the member whose rank comes with it."""
        for tensor, owner in tensors if self.size > 1 else ():
            distributed.reduce(tensor, owner)


class CheckpointTimer:
    def __init__(self, group: Group, seconds: float) -> None:
        self._group, self._seconds, self._since = group, seconds, time.monotonic()

    def is_due(self) -> bool:
        """Ask on every member, which all go by the first one's clock."""
        return self._group.gather(time.monotonic() - self._since >= self._seconds)[0]

    def restart(self) -> None:
        self._since = time.monotonic()
