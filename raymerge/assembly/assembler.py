"""BMM's inner level (Li et al., arXiv 2605.12843): `W = W0 + s·(U_a + R (G + λI)⁻¹)`."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from raymerge.assembly.candidate import Candidate, grid_value
from raymerge.assembly.factor_cache import FactorCache
from raymerge.checkpoints.layout import Layer, Layout

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class LayerArrays:
    """What assembly needs of one layer. NumPy, so that Ray can share it without a copy.

    `anchor` is the anchor's task vector before its scale. `grams` and `residuals` are by kind
    of statistics, then by name; the residuals hold for `anchor_scale` alone.
    """

    base: Arrays
    anchor: Arrays
    anchor_scale: float | None = None
    grams: dict[str, Arrays] = field(default_factory=dict)
    residuals: dict[str, Arrays] = field(default_factory=dict)


@dataclass(frozen=True)
class _Setting:
    """All that decides one tensor's value."""

    anchor_scale: float
    ridge: float = math.inf
    scale: float = 1.0
    mix: float = 0.0


def gram_name(layer: Layer, name: str, kind: str) -> str:
    """Matrices that read one input share an activation Gram; a data-free one is their own."""
    return layer.matrices[name].source if kind == "activations" else name


class Assembler:
    def __init__(
        self,
        layout: Layout,
        layers: Sequence[LayerArrays],
        cache: FactorCache,
        device: torch.device,
    ) -> None:
        self._layout, self._layers, self._cache, self._device = layout, layers, cache, device

    def weights(
        self, candidate: Candidate, previous: Candidate | None = None
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """The candidate's tensors, less those that `previous` has too."""
        for position in range(len(self._layers)):
            yield from self.layer_weights(position, candidate, previous)

    def layer_weights(
        self, position: int, candidate: Candidate, previous: Candidate | None = None
    ) -> Iterator[tuple[str, torch.Tensor]]:
        layer, arrays = self._layout.layers[position], self._layers[position]
        for name in layer.shapes:
            setting = self._setting(layer, name, candidate)
            if previous and setting == self._setting(layer, name, previous):
                continue
            delta = setting.anchor_scale * self._tensor(arrays.anchor[name])
            if math.isfinite(setting.ridge):
                delta += self._correction(layer, arrays, name, setting)
            weight = delta.mul_(setting.scale).add_(self._tensor(arrays.base[name]))
            yield name, layer.orient(name, weight).to(self._layout.dtype)

    def _setting(self, layer: Layer, name: str, candidate: Candidate) -> _Setting:
        role = layer.matrices[name].role if name in layer.matrices else None
        if candidate.solve is None or role is None or layer.index is None:
            return _Setting(candidate.anchor_scale)
        solve, where = candidate.solve, (layer.index, self._layout.depth, role)
        ridge, scale = grid_value(solve.ridge, *where), grid_value(solve.scale, *where)
        return _Setting(candidate.anchor_scale, ridge, scale, solve.mix)

    def _correction(
        self, layer: Layer, arrays: LayerArrays, name: str, setting: _Setting
    ) -> torch.Tensor:
        if arrays.anchor_scale != setting.anchor_scale:
            raise ValueError(f"The residuals weren't formed for scale {setting.anchor_scale}.")
        grams = {kind: held[gram_name(layer, name, kind)] for kind, held in arrays.grams.items()}
        key = (*(gram_name(layer, name, kind) for kind in grams), setting.mix)
        factor = self._cache.factor(key, setting.ridge, lambda: self._blend(grams, setting.mix))
        residuals = {kind: held[name] for kind, held in arrays.residuals.items()}
        residual = self._blend(residuals, setting.mix).to(factor.dtype)
        # Not cholesky_solve, which copies the factor on every call.
        half = torch.linalg.solve_triangular(factor.T, residual, upper=True, left=False)
        solved: torch.Tensor = torch.linalg.solve_triangular(factor, half, upper=False, left=False)
        return solved.float()

    def _blend(self, by_kind: Arrays, mix: float) -> torch.Tensor:
        if len(by_kind) == 1:
            return self._tensor(*by_kind.values())
        return self._tensor(by_kind["data-free"]).lerp(self._tensor(by_kind["activations"]), mix)

    def _tensor(self, array: np.ndarray) -> torch.Tensor:
        with warnings.catch_warnings():
            # The object store's views are read-only, and nothing here writes to them.
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return torch.from_numpy(array).to(self._device)
