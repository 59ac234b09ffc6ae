"""A candidate's weights: a blend around the two-sided solution, or BMM's inner level.

That is `W = W0 + s·(U_a + R (G + λI)⁻¹)` (Li et al., arXiv 2605.12843).
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import EllipsisType

import numpy as np
import torch

from raymerge.methods.assembly.anchors import AnchorBuilder
from raymerge.methods.assembly.candidate import Candidate, Setting
from raymerge.methods.assembly.layer_arrays import LayerArrays, gram_name
from raymerge.methods.assembly.narrowing import widened
from raymerge.methods.assembly.transfer import Uploader, as_tensor, one_ahead, use_on_current_stream
from raymerge.methods.bmm import spectrum
from raymerge.methods.linalg.factor_cache import FactorCache
from raymerge.models.layout.layers import Layer, Layout

_SLAB_ENTRIES = 2**18


@dataclass(frozen=True)
class _Ingredients:
    """What one tensor is made of, on the device."""

    layer: Layer
    name: str
    setting: Setting
    #: Without an `anchor`, this is the finished tensor.
    base: torch.Tensor
    anchor: torch.Tensor | None = None
    solution: torch.Tensor | None = None
    responses: Sequence[tuple[float, torch.Tensor]] = ()
    #: By kind of statistics. Empty if nothing is solved.
    residuals: dict[str, torch.Tensor] = field(default_factory=dict)
    gram_key: Hashable = None
    grams: Callable[[], dict[str, torch.Tensor]] = dict
    eigenvalues: torch.Tensor | None = None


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

    def take_layers(self, layers: Sequence[LayerArrays]) -> None:
        if layers is not self.layers:
            self.layers = layers
            self.release()

    def release(self) -> None:
        self._resident, self._held_bytes = {}, 0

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
        return map(self._weight, one_ahead(self._fetch(positions, candidate, previous)))

    def _merged_anew(
        self, builder: AnchorBuilder, positions: Iterable[int], candidate: Candidate
    ) -> Iterator[tuple[str, torch.Tensor]]:
        for position in positions:
            layer, arrays = self._layout.layers[position], self.layers[position]
            for name in layer.shapes:
                base = self._bring(("base", name), arrays.base[name])
                setting = candidate.setting(self._layout, layer, name)
                delta = builder.tensor(layer, name, self._device)
                yield self._weight(_Ingredients(layer, name, setting, base, delta))

    def _fetch(
        self, positions: Iterable[int], candidate: Candidate, previous: Candidate | None
    ) -> Iterator[_Ingredients]:
        coming: set[Hashable] = set()
        # The matrices that read one input follow each other, and share its eigenvectors.
        latest: dict[Hashable, torch.Tensor] = {}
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
                    yield self._ingredients(layer, arrays, *item, coming, latest)

    def _ingredients(
        self,
        layer: Layer,
        arrays: LayerArrays,
        name: str,
        setting: Setting,
        coming: set[Hashable],
        latest: dict[Hashable, torch.Tensor],
    ) -> _Ingredients:
        """Bring what one tensor is made of, less the Grams whose keys are in `coming`."""
        bring, solves = self._bring, math.isfinite(setting.ridge)
        is_dependent = solves or (arrays.finished and name not in layer.left_out)
        if is_dependent and arrays.anchor_scale != setting.anchor_scale:
            raise ValueError(f"The residuals weren't formed for scale {setting.anchor_scale}.")
        if arrays.finished and setting.is_anchor:
            # Trials change the matrices, so room for the anchor's would be wasted.
            key = None if name in arrays.base else ("finished", name)
            return _Ingredients(layer, name, setting, bring(key, arrays.finished[name]))
        solution = arrays.polished if setting.is_polished else arrays.solution
        blend = _Ingredients(
            layer, name, setting, bring(("base", name), arrays.base[name]),
            bring(("anchor", setting.anchor, name), arrays.anchors[setting.anchor][name]),
            bring((setting.is_polished, name), solution[name]) if setting.reach else None,
            [
                (setting.emphasis[index], bring(("response", index, name), responses[name]))
                for index, responses in enumerate(arrays.responses[: len(setting.emphasis)])
                if setting.emphasis[index] and name in responses
            ],
        )  # fmt: skip
        if not solves or not arrays.grams:
            return blend
        names = {kind: gram_name(layer, name, kind) for kind in arrays.grams}
        residuals = {k: bring(("residual", k, name), arrays.residuals[k][name]) for k in names}
        grams = {kind: arrays.grams[kind][gram] for kind, gram in names.items()}
        gram_key, uploaded, values = (*names.values(), setting.mix), {}, None
        if arrays.eigenvalues:
            ((kind, gram),) = names.items()
            if gram not in latest:
                latest.clear()
                latest[gram] = bring(("gram", kind, gram), grams[kind])
            uploaded, values = {kind: latest[gram]}, bring(gram, arrays.eigenvalues[gram])
        elif gram_key not in coming and not self._cache.holds(gram_key, setting.ridge):
            uploaded = {kind: bring(("gram", kind, names[kind]), grams[kind]) for kind in grams}
            coming.add(gram_key)
        return replace(
            blend, residuals=residuals, gram_key=gram_key, eigenvalues=values,
            # The factor may leave the cache between now and its turn.
            grams=lambda: uploaded or {k: as_tensor(x).to(self._device) for k, x in grams.items()},
        )  # fmt: skip

    def _bring(self, key: Hashable, array: np.ndarray) -> torch.Tensor:
        """Return an array on the device, where those with a key stay while there is room."""
        if key in self._resident:
            return self._resident[key]
        tensor = self._upload(array)
        if key and self._held_bytes + array.nbytes <= self.resident_bytes:
            self._resident[key], self._held_bytes = tensor, self._held_bytes + array.nbytes
        return tensor

    def _weight(self, given: _Ingredients) -> tuple[str, torch.Tensor]:
        setting, responses = given.setting, [response for _, response in given.responses]
        use_on_current_stream(given.base, given.anchor, given.solution, *responses)
        if given.anchor is None:
            return given.name, given.layer.orient(given.name, given.base)
        correction = self._correction(given) if given.residuals else None
        weight = torch.empty_like(given.base, dtype=self._layout.dtype_of(given.name))
        for rows in _slabs(weight):
            delta = setting.anchor_scale * widened(given.anchor[rows])
            if correction is not None:
                delta += correction[rows]
            if given.solution is not None:
                delta.lerp_(widened(given.solution[rows]), setting.reach)
            for emphasis, response in given.responses:
                if response.shape == weight.shape:
                    delta.add_(widened(response[rows]), alpha=emphasis)
                else:
                    left, right = response[: len(weight)][rows], response[len(weight) :]
                    delta.addmm_(widened(left), widened(right).T, alpha=emphasis)
            weight[rows] = delta.mul_(setting.scale).add_(given.base[rows])
        return given.name, given.layer.orient(given.name, weight)

    def _correction(self, given: _Ingredients) -> torch.Tensor:
        ridge, mix, noise = given.setting.ridge, given.setting.mix, None
        use_on_current_stream(given.eigenvalues, *given.residuals.values())

        def gram() -> torch.Tensor:
            use_on_current_stream(*(grams := given.grams()).values())
            return _blend(grams, mix)

        residual = _blend(given.residuals, mix)
        if draw := given.setting.draw:
            noise = torch.randn(residual.shape, generator=torch.Generator().manual_seed(draw[1]))
            noise *= draw[0] ** -0.5
        if given.eigenvalues is not None:
            return spectrum.correction(residual, given.eigenvalues, gram(), ridge, noise)
        factor = self._cache.factor(given.gram_key, ridge, gram)
        solved = residual.to(factor.dtype, copy=True)
        # Not cholesky_solve, which copies the factor on every call.
        torch.linalg.solve_triangular(factor.T, solved, upper=True, left=False, out=solved)
        if noise is not None:
            # With G + λI = L Lᵀ, a row z L⁻¹ of standard normals has the covariance (G + λI)⁻¹.
            solved += noise.to(solved)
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
