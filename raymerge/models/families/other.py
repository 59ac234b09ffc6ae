"""Any other model of transformers, such as Whisper, merged whole and with no data."""

import copy
import re
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.families.family import ModelFamily

# The heads that other families keep for each expert, merge, or have no use for.
_KNOWN_HEAD = re.compile(
    "For((Sequence|Token|Image)Classification|MultipleChoice|QuestionAnswering|MaskedLM"
    "|PreTraining|CausalLM|MaskedImageModeling)$"
)


class Other(ModelFamily):
    merges_head = True
    takes_rows = False

    def replaces(self, usual: ModelFamily, checkpoints: Sequence[Checkpoint]) -> bool:
        """Whether the base's `usual` family can't build it, or would drop its head."""
        if not (model_class := _class_of(base := checkpoints[0])):
            return False
        if usual.generates or not usual.can_build(base):
            return not usual.can_build(base)
        name = model_class.__name__
        is_shared = all(_class_of(each) is model_class for each in checkpoints)
        has_other_head = is_shared and "For" in name and not _KNOWN_HEAD.search(name)
        reads_text = model_class.main_input_name == "input_ids"
        return has_other_head or not (reads_text or usual.sees_images)

    def layers(self, model: Any, base: Checkpoint) -> list[str]:
        stacks: list[str] = []
        for name, module in model.named_modules():
            is_stack = isinstance(module, torch.nn.ModuleList | torch.nn.Sequential)
            is_outermost = not name.startswith(tuple(f"{stack}." for stack in stacks))
            if is_stack and is_outermost and any(x.dim() > 1 for x in module.parameters()):
                stacks.append(name)
        layers = [
            f"{stack}.{name}"
            for stack in stacks
            for name, layer in model.get_submodule(stack).named_children()
            if list(layer.parameters())
        ]
        return layers or super().layers(model, base)

    def _from_config(self, base: Checkpoint) -> Any:
        model_class, config = self._class_and_config(base)
        return model_class._from_config(config)

    def _class_and_config(self, base: Checkpoint) -> tuple[Any, Any]:
        return _class_of(base), copy.deepcopy(base.config)


def _class_of(checkpoint: Checkpoint) -> Any:
    return getattr(transformers, "".join(checkpoint.config.architectures or ["?"]), None)


FAMILY = Other()
