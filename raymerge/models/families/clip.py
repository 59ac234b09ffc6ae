"""CLIP, whose vision tower is merged and whose text tower makes the heads."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
import transformers

from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.families.family import ModelFamily


class Clip(ModelFamily):
    sees_images = True
    is_zero_shot = True
    loader = "CLIPModel"

    def matches(self, config: Any) -> bool:
        return bool(config.model_type == "clip")

    def can_build(self, base: Checkpoint) -> bool:
        return True

    def merged_config(self, checkpoint: Checkpoint) -> Any:
        # A fine-tune is often saved as the tower alone.
        return getattr(checkpoint.config, "vision_config", checkpoint.config)

    def measured_part(self, model: Any) -> Any:
        return model

    def backbone_prefix(self, model: Any) -> str:
        return "vision_model."

    def exported_architecture(self, merged: str) -> str:
        return self.loader

    def unmerged_tensors(self, base: Checkpoint) -> Iterable[tuple[str, torch.Tensor]]:
        text = [key for key in base.tensors if key.startswith(("text_", "logit_scale"))]
        return ((key, base.read(key)) for key in text if not key.endswith("position_ids"))

    def _from_config(self, base: Checkpoint) -> Any:
        model_class, config = self._class_and_config(base)
        return model_class(config)

    def _class_and_config(self, base: Checkpoint) -> tuple[Any, Any]:
        config = copy.deepcopy(self.merged_config(base))
        config.projection_dim = base.config.projection_dim
        return transformers.CLIPVisionModelWithProjection, config


FAMILY = Clip()
