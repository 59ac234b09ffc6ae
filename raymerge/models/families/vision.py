"""A vision transformer under trained heads, such as ViT or DINOv2."""

from typing import Any

from raymerge.models.families.family import ModelFamily


class Vision(ModelFamily):
    sees_images = True
    classifier = "AutoModelForImageClassification"

    def matches(self, config: Any) -> bool:
        return hasattr(config, "patch_size")


FAMILY = Vision()
