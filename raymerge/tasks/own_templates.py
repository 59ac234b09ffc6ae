"""The chat templates of experts, and of the base, where they aren't the one that is exported."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from raymerge.models.checkpoints.adapter import Adapter
from raymerge.models.checkpoints.checkpoint import Checkpoint, load_tokenizer
from raymerge.tasks.example import Example, Tokens

# A template may spell the last two by name.
_PROMPTING = ("chat_template", "bos_token", "eos_token")


@dataclass(frozen=True)
class OwnTemplate:
    tokenizer: Any
    #: The merged vocabulary's id for each token that the checkpoint has added.
    merged_ids: Mapping[int, int]

    def tokens(self, own: Tokens) -> Tokens:
        return {"input_ids": self._merged(own["input_ids"])}

    def example(self, own: Example) -> Example:
        requests = [x._replace(ids=self._merged(x.ids)) for x in own.loglikelihood_requests]
        return replace(own, tokens=self.tokens(own.tokens), loglikelihood_requests=requests)

    def _merged(self, ids: list[int]) -> list[int]:
        return [self.merged_ids.get(index, index) for index in ids]


def own_template(
    checkpoint: Checkpoint, base: Checkpoint, exported: Any, is_named: bool
) -> OwnTemplate | None:
    """Return the template that a checkpoint was trained under, unless it is the `exported` one.

    One that has no tokenizer had its base's, unless the job's `tokenizer` `is_named`.
    """
    parent = checkpoint.base if isinstance(checkpoint, Adapter) else base
    holder = checkpoint if checkpoint.has_tokenizer() or is_named else parent
    if not holder.has_tokenizer():
        return None
    # Without the job's edits, which add tokens to another tokenizer's vocabulary.
    own = load_tokenizer(Checkpoint(holder.folder, trusted=holder.trusted))
    if not own.chat_template or all(getattr(own, x) == getattr(exported, x) for x in _PROMPTING):
        return None
    return OwnTemplate(own, {x: merged for merged, x in base.edits.own_ids.get(holder, {}).items()})
