"""Maps a checkpoint's keys to the loaded model's names, by transformers' own conversions."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Transpose,
    WeightConverter,
    dot_natural_key,
    revert_weight_conversion,
)

from raymerge.models.checkpoints.sources import (
    Conversion,
    Converted,
    Direct,
    Entry,
    InStack,
    Source,
)
from raymerge.models.checkpoints.weight_files import LazyTensor, Shape, StoredTensor
from raymerge.models.layout.routed_experts import StackPart, name_apart, stack_parts

# As in `module._orig_mod.model.bert.`.
_MOST_WRAPPERS = 4


class _Route(NamedTuple):
    #: What stands before the model's own part of a key.
    lead: str
    #: The rest of the key after any renaming, and then after any converter.
    renamed: str
    name: str
    converter: Any = None
    pattern: str = ""


@dataclass(frozen=True, eq=False)
class Conversions:
    """The renamings, fusions and splits by which transformers loads one class of model."""

    architecture: str
    transforms: list[Any]
    config: Any
    #: Of the tensors that transformers runs, with routed experts in their stacks.
    shapes: dict[str, Shape]
    #: The keys and shapes of a release in the family's usual form.
    usual_shapes: dict[str, Shape]
    routed: dict[str, StackPart]
    #: What a checkpoint of the bare backbone lacks before its keys.
    prefix: str
    #: What a checkpoint of the language model alone has before its keys, and the live model's.
    text_prefixes: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, model: Any, prefix: str, text_prefixes: Mapping[str, str]) -> Self:
        """Collect a model's conversions. Its routed experts must still be fused in 3-D tensors."""
        transforms, state = get_model_conversion_mapping(model), model.state_dict()
        converters = [each for each in transforms if isinstance(each, WeightConverter)]
        usual = {key: tuple(x.shape) for key, x in revert_weight_conversion(model, state).items()}
        for converter in filter(_turns_by_shape, converters):
            # Its releases are transposed, and transformers saves a new model as it runs it.
            for key in [key for key in usual if converter.rename_source_key(key)[1]]:
                usual[key] = (*usual[key][:-2], *usual[key][:-3:-1])
        return cls(
            type(model).__name__, transforms, model.config if converters else None,
            {name: tuple(tensor.shape) for name, tensor in state.items()}, usual,
            stack_parts(model), prefix, tuple(text_prefixes.items()),
        )  # fmt: skip

    @cached_property
    def usual(self) -> dict[str, Source]:
        """Where a standard release stores each tensor. These have shapes, and no data to read."""
        listed = self.usual_shapes.items()
        return self.resolve({key: StoredTensor(Path(), key, shape, None) for key, shape in listed})

    def resolve(self, tensors: Mapping[str, LazyTensor]) -> dict[str, Source]:
        """Rename tensors as transformers would, keeping any prefix. Unknown keys are unchanged."""
        # Some renamings apply only once another has, and remember that.
        transforms, found = deepcopy(self.transforms), dict[str, Source]()
        conversions: dict[tuple[str, str], Conversion] = {}
        for key in sorted(tensors, key=dot_natural_key):
            route, tensor = self._route(key, transforms) or _Route("", key, key), tensors[key]
            is_bare = route.lead and route.name not in self.shapes
            entry = Entry(key, self.prefix * bool(is_bare) + key.removeprefix(route.lead), tensor)
            apart = route.converter and name_apart(route.name, key)
            is_stack = self.live_name(route.name) in self._parts_by_stack
            if apart and self.live_name(apart) in self.routed:
                found[route.lead + apart] = Direct(tensor.shape, entry)
            elif not route.converter or (is_stack and _turns_by_shape(route.converter)):
                found.update(self._placed(route.lead, route.name, Direct(tensor.shape, entry)))
            else:
                shapes = {route.name: self.shapes[self.live_name(route.name)]}
                made = Conversion(route.converter, route.name, self.config, shapes)
                inputs = conversions.setdefault((route.lead, route.name), made).inputs
                inputs[route.renamed] = entry, route.pattern
        for (lead, _), conversion in conversions.items():
            # If its inputs don't fit together, the check finds the results missing.
            with suppress(RuntimeError, KeyError, ValueError):
                shapes = conversion.shapes()
                for name, shape in shapes.items():
                    found.update(
                        self._placed(lead, name, Converted(shape, conversion, name, (*shapes,)))
                    )
        return found

    def stacks_of(self, module: str) -> dict[str, tuple[Shape, bool]]:
        """Return the shape of each fused tensor of routed experts, and if inputs come first."""
        transforms = deepcopy(self.transforms)
        routes = {x: self._route(f"{module}.{x}", transforms) for x in self._stack_leaves}
        names = {leaf: self.live_name(route.name) for leaf, route in routes.items() if route}
        return {
            leaf: (
                self.shapes[name],
                any(x.transposed for _, x in self._parts_by_stack.get(name, ())),
            )
            for leaf, name in names.items()
            if len(self.shapes[name]) == 3
        }

    def live_name(self, name: str) -> str:
        is_known = name in self.shapes or name in self.routed
        return name if is_known else self.prefix + name

    @cached_property
    def _parts_by_stack(self) -> dict[str, list[tuple[str, StackPart]]]:
        found = defaultdict(list)
        for name, part in self.routed.items():
            found[part.stack].append((name, part))
        return dict(found)

    @cached_property
    def _stack_leaves(self) -> list[str]:
        """The leaf names of the fused tensors of routed experts, in order of declaration."""
        leaves = (name.rpartition(".")[2] for name, x in self.shapes.items() if len(x) == 3)
        return [leaf for leaf in dict.fromkeys(leaves) if leaf != "weight"]

    def _route(self, key: str, transforms: list[Any]) -> _Route | None:
        parts = key.split(".")
        for wrappers in range(min(_MOST_WRAPPERS + 1, len(parts))):
            lead, own = "".join(f"{part}." for part in parts[:wrappers]), ".".join(parts[wrappers:])
            as_text = (
                new + own.removeprefix(old)
                for old, new in self.text_prefixes
                if own.startswith(old)
            )
            for spelling in (own, *as_text):
                for route in (
                    _renamed(lead, spelling, transforms),
                    _Route(lead, spelling, spelling),
                ):
                    if self.live_name(route.name) in self.shapes:
                        return route
        return None

    def _placed(self, lead: str, name: str, source: Source) -> Iterator[tuple[str, Source]]:
        """Yield a tensor with its name or, if it fuses routed experts, each expert's matrix."""
        live = self.live_name(name)
        shape, parts = self.shapes.get(live, ()), self._parts_by_stack.get(live)
        if not parts or source.shape not in (shape, (shape[0], shape[2], shape[1])):
            yield lead + name, source
            return
        for own, part in parts:
            outputs, inputs = shape[1:][:: -1 if part.transposed else 1]
            transposed = part.transposed != (source.shape != shape)
            matrix = InStack((outputs // part.runs, inputs), source, part, transposed)
            yield lead + own.removeprefix(live.removesuffix(name)), matrix


def _renamed(lead: str, key: str, transforms: list[Any]) -> _Route:
    """Apply every renaming and then the first converter that matches, as transformers does."""
    for renaming in (each for each in transforms if not isinstance(each, WeightConverter)):
        key = renaming.rename_source_key(key)[0]
    for converter in (each for each in transforms if isinstance(each, WeightConverter)):
        name, pattern = converter.rename_source_key(key)
        if pattern:
            return _Route(lead, key, name, converter, pattern)
    return _Route(lead, key, key)


def _turns_by_shape(converter: Any) -> bool:
    return all(isinstance(x, Transpose) and x.check_dims for x in converter.operations)
