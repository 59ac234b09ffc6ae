"""A candidate's weights: a blend around the two-sided solution, or BMM's inner level.

That is `W = W0 + s·(U_a + R (G + λI)⁻¹)` (Li et al., arXiv 2605.12843).
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from raymerge.assembly.candidate import Blend, Candidate
from raymerge.checkpoints.layout import Layer, Layout
from raymerge.job_values import grid_value
from raymerge.statistics.factor_cache import FactorCache

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class LayerArrays:
    """What assembly needs of one layer. NumPy, so that Ray can share it without a copy.

    `anchors` are task vectors before their scale. The fields after them hold for one anchor at
    `anchor_scale` alone. `grams` and `residuals` are by kind of statistics, then by name.
    """

    base: Arrays
    anchors: dict[str, Arrays]
    anchor_scale: float | None = None
    grams: dict[str, Arrays] = field(default_factory=dict)
    residuals: dict[str, Arrays] = field(default_factory=dict)
    #: The two-sided solution, and its response to each lesson's weight.
    solution: Arrays = field(default_factory=dict)
    responses: list[Arrays] = field(default_factory=list)


@dataclass(frozen=True)
class _Setting:
    """All that decides one tensor's value."""

    anchor: str
    anchor_scale: float
    ridge: float = math.inf
    scale: float = 1.0
    mix: float = 0.0
    reach: float = 0.0
    emphasis: tuple[float, ...] = ()


def as_tensor(array: np.ndarray) -> torch.Tensor:
    with warnings.catch_warnings():
        # The object store's views are read-only, and nothing writes to them.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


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
            delta = setting.anchor_scale * self._tensor(arrays.anchors[setting.anchor][name])
            if math.isfinite(setting.ridge):
                delta += self._correction(layer, arrays, name, setting)
            if setting.reach:
                delta.lerp_(self._tensor(arrays.solution[name]), setting.reach)
            for emphasis, responses in zip(setting.emphasis, arrays.responses, strict=False):
                if emphasis and name in responses:
                    delta.add_(self._tensor(responses[name]), alpha=emphasis)
            weight = delta.mul_(setting.scale).add_(self._tensor(arrays.base[name]))
            yield name, layer.orient(name, weight).to(self._layout.dtype)

    def _setting(self, layer: Layer, name: str, candidate: Candidate) -> _Setting:
        anchor, change = _Setting(candidate.anchor, candidate.anchor_scale), candidate.change
        if change is None or name not in layer.matrices:
            return anchor
        role = layer.matrices[name].role
        if role is None or layer.index is None:
            # A pooler lies in no block. BMM leaves it at the anchor's value.
            if isinstance(change, Blend):
                return replace(anchor, reach=1.0, emphasis=change.emphasis)
            return anchor
        where = layer.index, self._layout.depth, role
        scaled = replace(anchor, scale=grid_value(change.scale, *where))
        if isinstance(change, Blend):
            return replace(scaled, reach=grid_value(change.reach, *where), emphasis=change.emphasis)
        return replace(scaled, ridge=grid_value(change.ridge, *where), mix=change.mix)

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
        return as_tensor(array).to(self._device)
