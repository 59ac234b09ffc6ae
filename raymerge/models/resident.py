"""The model that a worker loads once, and then fills with whatever weights a stage needs."""

import logging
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
        self._base, self._layout, self.device = base, layout, device
        self._backbones: dict[torch.dtype, Any] = {}
        self._live: tuple[torch.dtype, LiveModel] | None = None

    def take(self, dtype: torch.dtype) -> LiveModel:
        """Return the frozen model in this dtype. Its merged weights are undefined until loaded."""
        if self._live and self._live[0] == dtype:
            self._live[1].backbone.requires_grad_(False).zero_grad()
            return self._live[1]
        self.release()
        if dtype not in self._backbones:
            log.debug("Loading %s in %s.", self._base, dtype)
            self._backbones[dtype] = self._layout.load(self._base, dtype)
            self._allocate(self._backbones[dtype], torch.device("meta"))
        self._allocate(self._backbones[dtype], self.device)
        self._live = dtype, LiveModel(self._backbones[dtype], self._base, self._layout)
        return self._live[1]

    def release(self) -> None:
        """Free the merged weights, and keep the modules."""
        if self._live:
            self._allocate(self._live[1].backbone, torch.device("meta"))
            self._live = None

    def _allocate(self, backbone: Any, device: torch.device) -> None:
        """Give the merged weights new storage on `device`, keeping tied ones tied."""
        merged = set(map(backbone.get_parameter, self._layout.shapes))
        placed = {
            old: torch.nn.Parameter(
                torch.empty(old.shape, dtype=old.dtype, device=device)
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
