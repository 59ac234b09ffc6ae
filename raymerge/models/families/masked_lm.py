"""An encoder whose experts were all trained on masked tokens, and so share that head."""

from collections.abc import Sequence

from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.families.family import ModelFamily


class MaskedLm(ModelFamily):
    loader = "AutoModelForMaskedLM"

    def suits(self, checkpoints: Sequence[Checkpoint]) -> bool:
        names = ("".join(each.config.architectures or []) for each in checkpoints)
        return len(checkpoints) > 1 and all(name.endswith("ForMaskedLM") for name in names)


FAMILY = MaskedLm()
