"""A candidate's weights: a blend around the two-sided solution, or BMM's inner level.

That is `W = W0 + s·(U_a + R (G + λI)⁻¹)` (Li et al., arXiv 2605.12843).
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import EllipsisType

import numpy as np
import torch

from raymerge.methods.assembly.candidate import Candidate, Setting
from raymerge.methods.assembly.transfer import Uploader, as_tensor, one_ahead
from raymerge.methods.factor_cache import FactorCache
from raymerge.models.layout import Layer, Layout

Arrays = dict[str, np.ndarray]
_SLAB_ENTRIES = 2**18


@dataclass(frozen=True)
class LayerArrays:
    """What assembly needs of one layer. NumPy, so that Ray can share it without a copy.

    `base` has its stored type, and the rest are float32. `anchors` are task vectors before their
    scale. The fields after them hold for one anchor at `anchor_scale` alone. `grams` and
    `residuals` are by kind of statistics, then by name.
    """

    base: Arrays
    anchors: dict[str, Arrays]
    anchor_scale: float | None = None
    grams: dict[str, Arrays] = field(default_factory=dict)
    residuals: dict[str, Arrays] = field(default_factory=dict)
    #: The two-sided solution, and its response to each teacher's weight.
    solution: Arrays = field(default_factory=dict)
    responses: list[Arrays] = field(default_factory=list)


@dataclass(frozen=True)
class _Ingredients:
    """What one tensor is made of, on the device."""

    layer: Layer
    name: str
    setting: Setting
    base: torch.Tensor
    anchor: torch.Tensor
    solution: torch.Tensor | None
    responses: list[tuple[float, torch.Tensor]]
    #: By kind of statistics. Empty if nothing is solved.
    residuals: dict[str, torch.Tensor]
    gram_key: Hashable
    grams: Callable[[], dict[str, torch.Tensor]]


def gram_name(layer: Layer, name: str, kind: str) -> str:
    """Name a matrix's Gram. Matrices that read one input share an activation Gram."""
    return layer.matrices[name].source if kind == "activations" else name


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
        return map(self._weight, one_ahead(self._fetch(positions, candidate, previous)))

    def _fetch(
        self, positions: Iterable[int], candidate: Candidate, previous: Candidate | None
    ) -> Iterator[_Ingredients]:
        coming: set[Hashable] = set()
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
                yield from (self._ingredients(layer, arrays, *item, coming) for item in changed)

    def _ingredients(
        self, layer: Layer, arrays: LayerArrays, name: str, setting: Setting, coming: set[Hashable]
    ) -> _Ingredients:
        """Upload what one tensor is made of, less the Grams whose keys are in `coming`."""
        upload, solves = self._upload, math.isfinite(setting.ridge)
        if solves and arrays.anchor_scale != setting.anchor_scale:
            raise ValueError(f"The residuals weren't formed for scale {setting.anchor_scale}.")
        names = {kind: gram_name(layer, name, kind) for kind in arrays.grams if solves}
        grams = {kind: arrays.grams[kind][gram] for kind, gram in names.items()}
        key, uploaded = (*names.values(), setting.mix), {}
        if key not in coming and not self._cache.holds(key, setting.ridge):
            uploaded = {kind: upload(gram) for kind, gram in grams.items()}
            coming.add(key)
        return _Ingredients(
            layer, name, setting, upload(arrays.base[name]),
            upload(arrays.anchors[setting.anchor][name]),
            upload(arrays.solution[name]) if setting.reach else None,
            [
                (emphasis, upload(responses[name]))
                for emphasis, responses in zip(setting.emphasis, arrays.responses, strict=False)
                if emphasis and name in responses
            ],
            {kind: upload(arrays.residuals[kind][name]) for kind in names},
            key,
            # The factor may leave the cache between now and its turn.
            lambda: uploaded or {kind: as_tensor(g).to(self._device) for kind, g in grams.items()},
        )  # fmt: skip

    def _weight(self, given: _Ingredients) -> tuple[str, torch.Tensor]:
        setting = given.setting
        correction = self._correction(given) if given.residuals else None
        weight = torch.empty_like(given.base, dtype=self._layout.dtype)
        for rows in _slabs(weight):
            delta = setting.anchor_scale * given.anchor[rows]
            if correction is not None:
                delta += correction[rows]
            if given.solution is not None:
                delta.lerp_(given.solution[rows], setting.reach)
            for emphasis, response in given.responses:
                delta.add_(response[rows], alpha=emphasis)
            weight[rows] = delta.mul_(setting.scale).add_(given.base[rows])
        return given.name, given.layer.orient(given.name, weight)

    def _correction(self, given: _Ingredients) -> torch.Tensor:
        ridge, mix = given.setting.ridge, given.setting.mix
        factor = self._cache.factor(given.gram_key, ridge, lambda: _blend(given.grams(), mix))
        solved = _blend(given.residuals, mix).to(factor.dtype, copy=True)
        # Not cholesky_solve, which copies the factor on every call.
        torch.linalg.solve_triangular(factor.T, solved, upper=True, left=False, out=solved)
        if draw := given.setting.draw:
            # With G + λI = L Lᵀ, a row z L⁻¹ of standard normals has the covariance (G + λI)⁻¹.
            noise = torch.randn(solved.shape, generator=torch.Generator().manual_seed(draw[1]))
            solved.add_(noise.to(solved), alpha=draw[0] ** -0.5)
        torch.linalg.solve_triangular(factor, solved, upper=False, left=False, out=solved)
        return solved.float()


def _slabs(tensor: torch.Tensor) -> list[slice | EllipsisType]:
    """Runs of rows that stay in a CPU's cache through all the steps that make them."""
    if tensor.device.type != "cpu" or tensor.numel() <= _SLAB_ENTRIES:
        return [...]
    step = max(1, _SLAB_ENTRIES // tensor[0].numel())
    return [slice(first, first + step) for first in range(0, len(tensor), step)]


def _blend(by_kind: dict[str, torch.Tensor], mix: float) -> torch.Tensor:
    if len(by_kind) == 1:
        return next(iter(by_kind.values()))
    return by_kind["data-free"].lerp(by_kind["activations"], mix)
