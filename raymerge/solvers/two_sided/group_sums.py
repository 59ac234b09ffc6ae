"""Where a group sums one calibration set's moments: on every member, or with each one's owner."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from raymerge.models.memory import TensorCache
from raymerge.solvers.two_sided.moments import DenseSum, MomentSum, SketchedSum, sketch_probes
from raymerge.training.group import Group


@dataclass(frozen=True)
class Moments:
    """The moments to be summed, by their names."""

    widths: Mapping[str, int]
    owners: Mapping[str, int]
    #: None for dense moments.
    rank: int | None
    #: Gives an owner the factor that a compact moment had in the round before.
    earlier: Callable[[str], torch.Tensor | None]
    device: torch.device

    def probes(self, name: str) -> torch.Tensor:
        assert self.rank
        return sketch_probes(self.widths[name], self.rank, self.device, self.earlier(name))


class GroupSums(ABC):
    def __init__(self, moments: Moments, group: Group) -> None:
        self._moments, self._group = moments, group
        #: A routed expert that no token reaches has no say, and its weight stays the anchor's.
        self._added: set[str] = set()

    @abstractmethod
    def add(self, name: str, vectors: torch.Tensor) -> None: ...

    def finished(self) -> Iterator[tuple[str, MomentSum]]:
        """Return the group's sums that this member owns. Every member must ask."""
        names = sorted(set().union(*self._group.gather(self._added)))
        self._add_up(names)
        return ((name, self._take(name)) for name in names if self._owns(name))

    @abstractmethod
    def _add_up(self, names: Sequence[str]) -> None:
        """Leave the whole group's sum of each moment with its owner."""

    @abstractmethod
    def _take(self, name: str) -> MomentSum: ...

    def _owns(self, name: str) -> bool:
        return self._moments.owners[name] == self._group.rank

    def _zero(self, name: str, probes: Callable[[str], torch.Tensor]) -> MomentSum:
        """Return an empty sum on every member, with the probes that its owner has."""
        moments, width = self._moments, self._moments.widths[name]
        if moments.rank is None:
            return DenseSum(width, moments.device)
        if self._owns(name):
            shared = probes(name)
        else:
            shared = torch.empty(width, min(moments.rank, width), device=moments.device)
        self._group.broadcast([(shared, moments.owners[name])])
        return SketchedSum(shared)

    def _reduce(self, name: str, total: MomentSum) -> None:
        self._group.reduce((part, self._moments.owners[name]) for part in total.totals)


class ReplicatedSums(GroupSums):
    """Every member has all the sums on its device, and they are added up once, at the end."""

    def __init__(self, moments: Moments, group: Group) -> None:
        super().__init__(moments, group)
        self._sums = {name: self._zero(name, moments.probes) for name in moments.widths}

    def add(self, name: str, vectors: torch.Tensor) -> None:
        if len(vectors):
            self._added.add(name)
            self._sums[name].add(vectors)

    def _add_up(self, names: Sequence[str]) -> None:
        for name in names:
            self._reduce(name, self._sums[name])
        self._sums = {name: self._sums[name] for name in names if self._owns(name)}

    def _take(self, name: str) -> MomentSum:
        return self._sums.pop(name)


class OffloadedSums(GroupSums):
    """An owner keeps each sum in its cache, and the members add to it together in every pass."""

    def __init__(self, moments: Moments, group: Group, cache: TensorCache) -> None:
        super().__init__(moments, group)
        self._cache = cache

    def add(self, name: str, vectors: torch.Tensor) -> None:
        if len(vectors):
            self._added.add(name)
        elif self._group.size == 1:
            return
        total = self._restored(name, self._zero(name, self._probes))
        total.add(vectors)
        self._reduce(name, total)
        for at, part in enumerate(total.totals) if self._owns(name) else ():
            self._cache[name, at] = part

    def _add_up(self, names: Sequence[str]) -> None:
        """Do nothing, since each pass has."""

    def _take(self, name: str) -> MomentSum:
        moments = self._moments
        if moments.rank:
            return self._restored(name, SketchedSum(self._probes(name)))
        return self._restored(name, DenseSum(moments.widths[name], moments.device))

    def _probes(self, name: str) -> torch.Tensor:
        if name not in self._cache:
            self._cache[name] = self._moments.probes(name)
        return self._cache[name]

    def _restored(self, name: str, zero: MomentSum) -> MomentSum:
        for at, part in enumerate(zero.totals):
            if (name, at) in self._cache:
                part.copy_(self._cache[name, at])
        return zero
