"""A classifier whose experts were tuned from its head and share it, as reward models do."""

from collections.abc import Sequence
from typing import Any

from raymerge.models.checkpoints.checkpoint import Checkpoint, padding_id
from raymerge.models.families.family import ModelFamily


class Scorer(ModelFamily):
    merges_head = True
    loader = "AutoModelForSequenceClassification"

    def suits(self, checkpoints: Sequence[Checkpoint]) -> bool:
        labels = list(map(head_labels, checkpoints))
        return len(labels) > 1 and all(each and each == labels[0] for each in labels)

    def _class_and_config(self, base: Checkpoint) -> tuple[Any, Any]:
        model_class, config = super()._class_and_config(base)
        config.pad_token_id = padding_id(config)
        return model_class, config


def head_labels(checkpoint: Checkpoint) -> list[str]:
    """Return a sequence classifier's labels, `["score"]` for one output, or [] for other models."""
    config = checkpoint.config
    if not "".join(config.architectures or []).endswith("ForSequenceClassification"):
        return []
    labels: Any = config.id2label
    return [labels[index] for index in sorted(labels)] if len(labels) > 1 else ["score"]


FAMILY = Scorer()
