"""A source's rows, which are held if they are few and otherwise read again for each pass."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress, islice

from raymerge.tasks.data.row import Row

#: Gives a row. A pass parses only the rows that it calls for, before it goes on to the next.
Unread = Callable[[], Row]


@dataclass(frozen=True)
class Rows:
    each: Callable[[], Iterable[Unread]]
    #: Names the content of a source that is streamed.
    stream: Hashable = None

    @classmethod
    def of(cls, rows: Iterable[Row]) -> "Rows":
        held: list[Unread] = [partial(_same, row) for row in rows]
        return cls(lambda: held)

    def __iter__(self) -> Iterator[Row]:
        return (read() for read in self.each())

    def __len__(self) -> int:
        return self._count

    def __bool__(self) -> bool:
        return next(iter(self.each()), None) is not None

    @cached_property
    def _count(self) -> int:
        return sum(1 for _ in self.each())

    @property
    def first(self) -> Row:
        return next(iter(self))

    def take(self, indices: Sequence[int]) -> list[Row]:
        """Return these rows in this order, from one pass."""
        wanted = set(indices)
        passed = islice(self.each(), max(wanted, default=-1) + 1)
        found = {index: read() for index, read in enumerate(passed) if index in wanted}
        return [found[index] for index in indices]

    def map(self, change: Callable[[Row], Row]) -> "Rows":
        def changed(read: Unread) -> Row:
            return change(read())

        return Rows(lambda: (partial(changed, read) for read in self.each()), self.stream)

    def where(self, flags: bytes) -> "Rows":
        return Rows(
            lambda: compress(self.each(), flags), self.stream and (self.stream, hash(flags))
        )


def _same(row: Row) -> Row:
    return row
