"""Assembles a candidate's weights from the shared layers, a tensor at a time."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from raymerge.methods.assembly.anchors import AnchorBuilder
from raymerge.methods.assembly.candidate import Candidate, Setting
from raymerge.methods.assembly.layer_arrays import LayerArrays
from raymerge.methods.assembly.narrowing import widened
from raymerge.methods.assembly.solution import Rows, TensorLoader, Update
from raymerge.methods.assembly.transfer import Uploader, as_tensor, one_ahead, use_on_current_stream
from raymerge.methods.linalg.factor_cache import FactorCache
from raymerge.models.layout.layers import Layer, Layout

_SLAB_ENTRIES = 2**18
# The float32 copies of a token table that assembling it takes, with the next one fetched.
_TABLE_COPIES = 5.5
_HOST = torch.device("cpu")


@dataclass(frozen=True)
class _Ingredients:
    """What one tensor is made of, on the device."""

    layer: Layer
    name: str
    setting: Setting
    #: Without an `anchor`, this is the finished tensor.
    base: torch.Tensor
    anchor: torch.Tensor | None = None
    solve: Callable[[], Update] | None = None
    #: The tensors that `solve` reads.
    brought: Sequence[torch.Tensor] = ()


class Assembler:
    def __init__(
        self,
        layout: Layout,
        layers: Sequence[LayerArrays],
        cache: FactorCache,
        device: torch.device,
    ) -> None:
        self._layout, self.layers, self._cache, self._device = layout, layers, cache, device
        self._upload = Uploader(device)
        #: How much of the layers may stay on the device from one candidate to the next.
        self.resident_bytes = 0.0
        self._resident: dict[Hashable, torch.Tensor] = {}
        self._held_bytes = 0
        self._tables_on_device: set[str] = set()

    def take_layers(self, layers: Sequence[LayerArrays]) -> None:
        if layers is not self.layers:
            self.layers = layers
            self.release()

    def release(self) -> None:
        self._resident, self._held_bytes, self._tables_on_device = {}, 0, set()

    def weights(
        self, candidate: Candidate, previous: Candidate | None = None
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield the candidate's tensors, less those that `previous` has too."""
        self._cache.begin_sweep()
        return self._assemble(range(len(self.layers)), candidate, previous)

    def layer_weights(
        self, position: int, candidate: Candidate
    ) -> Iterator[tuple[str, torch.Tensor]]:
        return self._assemble([position], candidate, None)

    def _assemble(
        self, positions: Iterable[int], candidate: Candidate, previous: Candidate | None
    ) -> Iterator[tuple[str, torch.Tensor]]:
        if builder := candidate.change and candidate.change.task_vectors():
            return self._merged_anew(builder, positions, candidate)
        if previous and previous.change and previous.change.task_vectors():
            previous = None
        fetched = self._fetch(positions, candidate, previous)
        # A CPU has no upload to overlap, and glibc faults in each large tensor of another thread.
        return map(self._weight, fetched if self._device == _HOST else one_ahead(fetched))

    def _merged_anew(
        self, builder: AnchorBuilder, positions: Iterable[int], candidate: Candidate
    ) -> Iterator[tuple[str, torch.Tensor]]:
        for position in positions:
            layer, arrays = self._layout.layers[position], self.layers[position]
            for name in layer.shapes:
                is_on_host = self._stays_on_host(layer, name)
                base = (_on_host if is_on_host else self._bring)(("base", name), arrays.base[name])
                setting = candidate.setting(self._layout, layer, name)
                delta = builder.tensor(layer, name, _HOST if is_on_host else self._device)
                yield self._weight(_Ingredients(layer, name, setting, base, delta))

    def _fetch(
        self, positions: Iterable[int], candidate: Candidate, previous: Candidate | None
    ) -> Iterator[_Ingredients]:
        memo: dict[Hashable, Any] = {}
        for position in positions:
            layer = self._layout.layers[position]
            changed = [
                (name, setting)
                for name in layer.shapes
                for setting in [candidate.setting(self._layout, layer, name)]
                if not previous or setting != previous.setting(self._layout, layer, name)
            ]
            if changed:
                arrays = self.layers[position]
                for item in changed:
                    yield self._ingredients(layer, arrays, *item, memo)

    def _ingredients(
        self,
        layer: Layer,
        arrays: LayerArrays,
        name: str,
        setting: Setting,
        memo: dict[Hashable, Any],
    ) -> _Ingredients:
        is_dependent = setting.correction or (arrays.finished and name not in layer.left_out)
        if is_dependent and arrays.anchor_scale != setting.anchor_scale:
            raise ValueError(f"The layers weren't formed for scale {setting.anchor_scale}.")
        is_on_host = not setting.correction and self._stays_on_host(layer, name)
        place = _on_host if is_on_host else self._bring
        if arrays.finished and setting.is_anchor:
            # Trials change the matrices, so room for the anchor's would be wasted.
            key = None if name in arrays.base else ("finished", name)
            return _Ingredients(layer, name, setting, place(key, arrays.finished[name]))
        base = place(("base", name), arrays.base[name])
        anchor = place(("anchor", setting.anchor, name), arrays.anchors[setting.anchor][name])
        brought: list[torch.Tensor] = []

        def bring(key: Hashable, array: np.ndarray) -> torch.Tensor:
            brought.append(self._bring(key, array))
            return brought[-1]

        loader = TensorLoader(layer, name, arrays, bring, self._device, self._cache, memo)
        solve = setting.correction.fetch(loader) if setting.correction else None
        return _Ingredients(layer, name, setting, base, anchor, solve, brought)

    def _stays_on_host(self, layer: Layer, name: str) -> bool:
        """Whether this is a token table that the device has no room to assemble."""
        if name not in self._layout.token_tables:
            return False
        needed = _TABLE_COPIES * 4 * math.prod(layer.shapes[name])
        if self._held_bytes + needed <= self.resident_bytes:
            self._tables_on_device.add(name)
        return name not in self._tables_on_device

    def _bring(self, key: Hashable, array: np.ndarray) -> torch.Tensor:
        """Return an array on the device, where those with a key stay while there is room."""
        if key in self._resident:
            return self._resident[key]
        tensor = self._upload(array)
        if key and self._held_bytes + array.nbytes <= self.resident_bytes:
            self._resident[key], self._held_bytes = tensor, self._held_bytes + array.nbytes
        return tensor

    def _weight(self, given: _Ingredients) -> tuple[str, torch.Tensor]:
        use_on_current_stream(given.base, given.anchor, *given.brought)
        if given.anchor is None:
            return given.name, given.layer.orient(given.name, given.base)
        setting, update = given.setting, given.solve() if given.solve else None
        weight = torch.empty_like(given.base, dtype=self._layout.dtype_of(given.name))
        for rows in _slabs(weight):
            delta = setting.anchor_scale * widened(given.anchor[rows])
            if update:
                update(delta, rows)
            weight[rows] = delta.mul_(setting.scale).add_(given.base[rows])
        return given.name, given.layer.orient(given.name, weight)


def _on_host(_: Hashable, array: np.ndarray) -> torch.Tensor:
    return as_tensor(array)


def _slabs(tensor: torch.Tensor) -> list[Rows]:
    """Divide the rows into runs that stay in a CPU's cache through all the steps that make them."""
    if tensor.device.type != "cpu" or tensor.numel() <= _SLAB_ENTRIES:
        return [...]
    step = max(1, _SLAB_ENTRIES // tensor[0].numel())
    return [slice(first, first + step) for first in range(0, len(tensor), step)]
