"""An encoder and a decoder that generate together, such as T5."""

import re
from dataclasses import replace
from typing import Any

import torch

from raymerge.config.values import Role
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.families.family import ModelFamily
from raymerge.models.layout.linear_map import LinearMap

_CROSS_ATTENTION = re.compile(r"EncDecAttention|encoder_attn")


class Seq2Seq(ModelFamily):
    generates = True
    is_seq2seq = True
    loader = "AutoModelForSeq2SeqLM"

    def matches(self, config: Any) -> bool:
        return bool(config.is_encoder_decoder)

    def linear_map(self, name: str, module: torch.nn.Module, role: Role | None) -> LinearMap:
        found = super().linear_map(name, module, role)
        if not _CROSS_ATTENTION.search(name) or role != "attention_in":
            return replace(found, reads_decoder="decoder" in name.split("."))
        # In cross-attention the keys and values read the prompt, and the queries the answer.
        if name.endswith((".q", ".q_proj")):
            return replace(found, source=f"{name}.weight", reads_decoder=True)
        return found

    def _is_next_stack(self, base: Checkpoint, length: int, found: int) -> bool:
        return True


FAMILY = Seq2Seq()
