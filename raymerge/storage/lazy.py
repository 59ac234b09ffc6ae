"""A sequence that computes its items on demand, for data that would not fit in memory."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, Self, TypeVar, overload

Item = TypeVar("Item")


class LazySequence(Sequence[Item], Generic[Item]):
    """Item `i` is `make(sources[i])`, made afresh each time that it is asked for."""

    def __init__(self, make: Callable[[Any], Item], sources: Sequence[Any]) -> None:
        self._make, self._sources = make, sources

    def __len__(self) -> int:
        return len(self._sources)

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Item | Self:
        if isinstance(index, slice):
            return type(self)(self._make, self._sources[index])
        return self._make(self._sources[index])

    def __iter__(self) -> Iterator[Item]:
        # The inherited one would take an IndexError in `make` for the end.
        return map(self._make, self._sources)
