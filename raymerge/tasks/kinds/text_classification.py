"""A text, or a pair of texts, with one of several labels."""

from raymerge.models.checkpoint import Checkpoint
from raymerge.models.heads import labels_of
from raymerge.tasks.kinds.with_head import KindWithHead

_LABELS_SHOWN = 6


class TextClassification(KindWithHead):
    def key_hints(self, expert: Checkpoint) -> list[str]:
        labels = labels_of(expert)
        if labels[0] == "LABEL_0":
            when = "the names in order, unless labels are numbers from 0"
            return [f"classes: [first, second]   # {when}"]
        rest = f" and {len(labels) - _LABELS_SHOWN} more" if len(labels) > _LABELS_SHOWN else ""
        return [f"Its labels are {', '.join(labels[:_LABELS_SHOWN])}{rest}."]


KIND = TextClassification()
