"""Training a low-rank change to each linear weight (LoRA, Hu et al., arXiv 2106.09685)."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch

from raymerge.models.layout.layers import Layout


class LoraAdapter:
    """`W + B A`, applied to activations, so that no gradient of a whole weight is ever formed."""

    def __init__(
        self, layout: Layout, names: Iterable[str], rank: int, device: torch.device, seed: int
    ) -> None:
        generator, wanted = torch.Generator().manual_seed(seed), set(names)
        self._layers = {name: layer for layer in layout.layers for name in layer.matrices}
        self.factors: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        self._attached: dict[torch.nn.Module, Any] = {}
        for name, layer in self._layers.items():
            if name in wanted:
                rows, columns = layer.shapes[name][:: -1 if layer.matrices[name].transposed else 1]
                down = torch.randn(rank, columns, generator=generator) / rank**0.5
                up = torch.zeros(rows, rank, device=device)
                self.factors[name] = torch.nn.Parameter(up), torch.nn.Parameter(down.to(device))

    def attach(self, modules: Mapping[str, torch.nn.Module]) -> None:
        for name in modules.keys() & self.factors.keys():
            # Heads may share modules, as those of a generator or of CLIP do.
            if modules[name] not in self._attached:
                hook = partial(self._add_change, name)
                self._attached[modules[name]] = modules[name].register_forward_hook(hook)

    def close(self) -> None:
        for handle in self._attached.values():
            handle.remove()

    def applied(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        if name not in self.factors:
            return weight
        up, down = self.factors[name]
        return weight + self._layers[name].orient(name, (up @ down).detach())

    def _add_change(
        self, name: str, _: object, given: tuple[torch.Tensor, ...], output: torch.Tensor
    ) -> torch.Tensor:
        up, down = self.factors[name]
        return output + given[0] @ down.T @ up.T
