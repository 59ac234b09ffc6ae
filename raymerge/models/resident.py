"""The model that a worker loads once, and then fills with whatever weights a stage needs."""

import logging
from collections.abc import Iterable
from typing import Any

import torch

from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.heads.task_heads import attach_head
from raymerge.models.layout.layers import Layout, Weights

log = logging.getLogger(__name__)


class LiveModel:
    """A backbone on its device, with the heads that have been attached to it."""

    def __init__(self, backbone: Any, base: Checkpoint, layout: Layout) -> None:
        self.backbone, self.base, self.layout = backbone, base, layout
        self._classifiers: dict[Checkpoint, Any] = {}

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        for name, tensor in weights:
            self.backbone.get_parameter(name).copy_(tensor)

    def weight(self, name: str) -> torch.Tensor:
        """Return a weight whole. If a group holds the model in parts, every member must ask."""
        weight: torch.Tensor = self.backbone.get_parameter(name).detach()
        return weight

    def load_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.load(self.layout.read_all(checkpoint, self.base))

    def with_head(self, head: Checkpoint | None) -> Any:
        """Return the backbone with `head` attached, or the model itself if it has its own head."""
        if head is None or self.layout.is_whole:
            return self.backbone
        if head not in self._classifiers:
            self._classifiers[head] = attach_head(self.backbone, head, self.layout)
        return self._classifiers[head]


class ResidentModel:
    """Loads the base once for each dtype, and keeps weights in memory for one dtype at a time."""

    def __init__(self, base: Checkpoint, layout: Layout, device: torch.device) -> None:
        self._base, self.layout, self.device = base, layout, device
        self._backbones: dict[torch.dtype, Any] = {}
        self._live: tuple[tuple[torch.dtype, frozenset[str]], LiveModel] | None = None

    def take(self, dtype: torch.dtype, without: frozenset[str] = frozenset()) -> LiveModel:
        """Return the frozen model in this dtype. Its merged weights are undefined until loaded.

        The weights named in `without` get no storage.
        """
        if self._live and self._live[0] == (dtype, without):
            self._live[1].backbone.requires_grad_(False).zero_grad()
            return self._live[1]
        self.release()
        if dtype not in self._backbones:
            log.debug("Loading %s in %s.", self._base, dtype)
            self._backbones[dtype] = self.layout.load(self._base, dtype)
            self._allocate(self._backbones[dtype], self.layout.shapes)
        self._allocate(self._backbones[dtype], without)
        self._live = (dtype, without), LiveModel(self._backbones[dtype], self._base, self.layout)
        return self._live[1]

    def release(self) -> None:
        """Free the merged weights, and keep the modules."""
        if self._live:
            self._allocate(self._live[1].backbone, self.layout.shapes)
            self._live = None

    def _allocate(self, backbone: Any, without: Iterable[str]) -> None:
        """Give the merged weights new storage, but for those named, and keep tied ones tied."""
        merged = dict.fromkeys(map(backbone.get_parameter, self.layout.shapes), self.device)
        merged |= dict.fromkeys(map(backbone.get_parameter, without), torch.device("meta"))
        placed = {
            old: torch.nn.Parameter(
                torch.empty(old.shape, dtype=old.dtype, device=merged[old])
                if old in merged
                else old.to(self.device),
                requires_grad=False,
            )
            for old in backbone.parameters()
        }
        for module in backbone.modules():
            for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                setattr(module, name, placed[old])
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(self.device))
