"""A checkpoint's image processor."""

from typing import Any

from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.checkpoint import Checkpoint


def has_image_processor(checkpoint: Checkpoint) -> bool:
    names = ("preprocessor_config.json", "processor_config.json")
    return any((checkpoint.files / name).is_file() for name in names)


def load_image_processor(checkpoint: Checkpoint) -> Any:
    """Load the Pillow processor, so that the pixels don't depend on torchvision's presence."""
    from transformers import AutoImageProcessor

    try:
        return AutoImageProcessor.from_pretrained(
            checkpoint.files, backend="pil", trust_remote_code=checkpoint.trusted
        )
    except (OSError, ValueError) as error:
        raise RaymergeError(
            f"the image processor in {checkpoint} can't be read ({error!s:.200}). Save it again."
        ) from None
