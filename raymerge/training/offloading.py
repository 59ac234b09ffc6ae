"""A frozen model whose layers come to the device only while they run.

Each layer is kept by one member of a group, which sends it to the others. So the members must
make the same passes, and a worker on its own streams the layers that its device has no room for.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch

from raymerge.models.layout.layers import Weights
from raymerge.models.memory import FreeMemory, TensorCache
from raymerge.models.resident import LiveModel, ResidentModel
from raymerge.training.group import Group


class OffloadedModel(LiveModel):
    def __init__(self, live: LiveModel, cache: TensorCache, group: Group) -> None:
        super().__init__(live.backbone, live.base, live.layout)
        self._cache, self._group, ranks = cache, group, group.owners(live.layout.layers)
        #: By name, each offloaded weight's empty stand-in and the rank that keeps it.
        self._offloaded = {
            name: (weight, ranks[layer.name])
            for layer in live.layout.layers
            for name in layer.shapes
            if (weight := live.backbone.get_parameter(name)).is_meta
        }

    def load(self, weights: Weights) -> None:
        for name, tensor in weights:
            if name not in self._offloaded:
                super().load([(name, tensor)])
            elif (place := self._offloaded[name])[1] == self._group.rank:
                # A copy, since what is given may be a view of a mapped file.
                self._cache[name] = tensor.to(place[0].dtype, copy=True).contiguous()

    def weight(self, name: str) -> torch.Tensor:
        if name not in self._offloaded:
            return super().weight(name)
        empty, owner = self._offloaded[name]
        if owner == self._group.rank:
            weight = self._cache[name]
        else:
            weight = torch.empty(empty.shape, dtype=empty.dtype, device=self._cache.device)
        self._group.broadcast([(weight, owner)])
        return weight

    def fetching(
        self, names: list[str], forward: Callable[..., Any], *given: Any, **keys: Any
    ) -> Any:
        """Run a layer's `forward` with its weights of these names in place."""
        try:
            for name in names:
                self._put(name, torch.nn.Parameter(self.weight(name), requires_grad=False))
            return forward(*given, **keys)
        finally:
            for name in names:
                self._put(name, self._offloaded[name][0])

    def _put(self, name: str, weight: torch.Tensor) -> None:
        module, _, leaf = name.rpartition(".")
        setattr(self.backbone.get_submodule(module), leaf, weight)


@contextmanager
def offloaded(
    model: ResidentModel, dtype: torch.dtype, group: Group, room: FreeMemory
) -> Iterator[LiveModel]:
    """Yield the model with its layers offloaded, and keep this member's within `room`."""
    layers = [layer for layer in model.layout.layers if layer.index is not None]
    backbone = model.take(dtype, frozenset(name for x in layers for name in x.shapes)).backbone
    # A weight that several modules share has to stay, since any of them may run next.
    uses = Counter(weight for _, weight in backbone.named_parameters(remove_duplicate=False))
    own = {
        layer.module: [name for name in layer.shapes if uses[backbone.get_parameter(name)] == 1]
        for layer in layers
    }
    live = model.take(dtype, frozenset(name for names in own.values() for name in names))
    with ExitStack() as stack:
        streamed = OffloadedModel(live, stack.enter_context(TensorCache(model.device, room)), group)
        for path, names in own.items():
            layer = backbone.get_submodule(path)
            forward = partial(streamed.fetching, names, layer.forward)
            stack.enter_context(mock.patch.object(layer, "forward", forward))
        yield streamed
