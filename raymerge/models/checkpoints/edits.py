"""What the merged model takes from its experts besides weights: settings, tokens and end tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from raymerge.models.checkpoints.checkpoint import Checkpoint


@dataclass(frozen=True, eq=False)
class Edits:
    """Changes to the base's config and vocabulary, so that models are scored as exported."""

    #: New values of the language model's config.
    settings: Mapping[str, Any] = field(default_factory=dict)
    #: The keywords of each `AddedToken` that is appended to the tokenizer.
    added_tokens: tuple[Mapping[str, Any], ...] = ()
    end_tokens: tuple[int, ...] = ()
    #: For each merged checkpoint and the base, its own id of each new token that it has.
    own_ids: Mapping["Checkpoint", Mapping[int, int]] = field(default_factory=dict)
    #: A language model's added tokens that the base has rows for, such as a chat template's.
    control_ids: tuple[int, ...] = ()
    #: By table, the rows that stand in for the base's. They are made when first read.
    priors: dict[str, torch.Tensor] = field(default_factory=dict)

    @cached_property
    def new_ids(self) -> list[int]:
        return sorted({merged for own in self.own_ids.values() for merged in own})

    def key(self, fingerprint: Any) -> list[object]:
        """Return the edits that belong in a store key. A longer context alone changes no output."""
        holders = [(fingerprint(x), sorted(own.items())) for x, own in self.own_ids.items() if own]
        changes = holders or self.settings.keys() - {"max_position_embeddings"}
        return [self.settings, holders] if changes else []
