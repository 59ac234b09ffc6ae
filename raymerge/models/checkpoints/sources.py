"""Describes how each of a model's tensors is read from a checkpoint, and written back to one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import torch

from raymerge.models.checkpoints.weight_files import LazyTensor, Shape
from raymerge.models.layout.routed_experts import StackPart

#: The tensors that wait for the others of their stack or their conversion.
Waiting = dict[Hashable, dict[Any, torch.Tensor]]
Keyed = Iterator[tuple[str, torch.Tensor]]


@dataclass(frozen=True)
class Entry:
    """One of a checkpoint's tensors."""

    key: str
    #: The same, less anything that a trainer or a head has put before it.
    own_key: str
    tensor: LazyTensor


@dataclass(frozen=True)
class Source(ABC):
    shape: Shape

    @property
    @abstractmethod
    def entries(self) -> list[Entry]:
        """List the stored tensors that this tensor is made from."""

    @property
    def dtype(self) -> torch.dtype | None:
        return self.entries[0].tensor.dtype

    @abstractmethod
    def read(self, index: Any = ...) -> torch.Tensor: ...

    @abstractmethod
    def written(self, tensor: torch.Tensor, waiting: Waiting) -> Keyed:
        """Yield a new value as it is stored. A part of a fused tensor waits for the other parts."""


@dataclass(frozen=True)
class Direct(Source):
    entry: Entry

    @property
    def entries(self) -> list[Entry]:
        return [self.entry]

    def read(self, index: Any = ...) -> torch.Tensor:
        return self.entry.tensor.read(index)

    def written(self, tensor: torch.Tensor, waiting: Waiting) -> Keyed:
        yield self.entry.own_key, tensor


@dataclass(frozen=True)
class InStack(Source):
    """One routed expert's matrix inside a fused 3-D tensor, read as (out, in)."""

    stack: Source
    part: StackPart
    #: Whether this checkpoint's stack has the inputs first.
    transposed: bool

    @property
    def entries(self) -> list[Entry]:
        return self.stack.entries

    def read(self, index: Any = ...) -> torch.Tensor:
        matrix = self.stack.read(self.part.number)
        rows = (matrix.T if self.transposed else matrix).chunk(self.part.runs)[self.part.run]
        return rows.contiguous()[index]

    def written(self, tensor: torch.Tensor, waiting: Waiting) -> Keyed:
        part, length = self.part, self.stack.shape[0]
        waiting.setdefault(part.stack, {})[part.number, part.run] = tensor
        if len(waiting[part.stack]) == length * part.runs:
            rows = torch.cat([x for _, x in sorted(waiting.pop(part.stack).items())])
            stack = rows.unflatten(0, (length, -1))
            yield from self.stack.written(
                stack.mT.contiguous() if self.transposed else stack, waiting
            )


@dataclass(frozen=True, eq=False)
class Conversion:
    """One use of a transformers converter, which fuses or splits the tensors that it is given."""

    converter: Any
    #: The name of its first result.
    target: str
    config: Any
    live_shapes: Mapping[str, Shape]
    #: By their keys after any renaming, its inputs and the patterns that they match.
    inputs: dict[str, tuple[Entry, str]] = field(default_factory=dict)

    def shapes(self) -> dict[str, Shape]:
        empty = self.run(lambda tensor: torch.empty(tensor.shape, device="meta"))
        return {name: tuple(tensor.shape) for name, tensor in empty.items()}

    def run(self, read: Callable[[LazyTensor], torch.Tensor]) -> dict[str, torch.Tensor]:
        converter = deepcopy(self.converter)
        for key, (entry, pattern) in self.inputs.items():
            converter.add_tensor(self.target, key, pattern, partial(read, entry.tensor))
        return self._converted(converter, self.target)

    def undone(self, results: Mapping[str, torch.Tensor]) -> Keyed:
        reverse = self.converter.reverse_transform()
        for name, tensor in results.items():
            first, pattern = reverse.rename_source_key(name)
            reverse.add_tensor(first, name, pattern, tensor)
        stored = self._converted(reverse, first)
        for key, (entry, _) in self.inputs.items():
            # A converter may transpose only where the shape isn't the live one, and not go back.
            is_turned = stored[key].shape != entry.tensor.shape
            yield (
                entry.own_key,
                (stored[key].mT if is_turned else stored[key]).clone(
                    memory_format=torch.contiguous_format
                ),
            )

    def _converted(self, converter: Any, name: str) -> dict[str, torch.Tensor]:
        def parameter(name: str) -> torch.Tensor:
            return torch.empty(self.live_shapes[name], device="meta")

        model = SimpleNamespace(config=self.config, get_parameter=parameter)
        made = converter.convert(name, model=model, config=self.config)
        return {name: x[0] if isinstance(x, list) else x for name, x in made.items()}


@dataclass(frozen=True)
class Converted(Source):
    conversion: Conversion
    name: str
    #: The names of all the conversion's results, in its order.
    results: tuple[str, ...]

    @property
    def entries(self) -> list[Entry]:
        return [entry for entry, _ in self.conversion.inputs.values()]

    def read(self, index: Any = ...) -> torch.Tensor:
        return _results(self.conversion)[self.name][index].clone()

    def written(self, tensor: torch.Tensor, waiting: Waiting) -> Keyed:
        waiting.setdefault(self.conversion, {})[self.name] = tensor
        if len(waiting[self.conversion]) == len(self.results):
            given = waiting.pop(self.conversion)
            yield from self.conversion.undone({name: given[name] for name in self.results})


# A conversion's results are asked for one after another.
@lru_cache(maxsize=1)
def _results(conversion: Conversion) -> dict[str, torch.Tensor]:
    return conversion.run(lambda tensor: tensor.read())
