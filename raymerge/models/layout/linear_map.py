"""A model's linear weights: what each one does, and which input it reads."""

from dataclasses import dataclass

import torch
from transformers.pytorch_utils import Conv1D

from raymerge.config.values import Role

# Tried in order against the end of a module's name.
DEFAULT_ROLES: dict[Role, str] = {
    "attention_in": r"[qkv]_proj|qkv_proj|query|key|value|[qkv]_lin|(attn|\w*Attention)\.[qkv]"
    r"|c_attn|query_key_value|Wqkv",
    "attention_out": r"o_proj|out_proj|out_lin|attention\.output\.dense|attn\.(o|c_proj|Wo)"
    r"|\w*Attention\.o|\w*(attention|attn)\.dense",
    "mlp_in": r"gate_proj|up_proj|gate_up_proj|intermediate\.dense|lin1|c_fc|fc1|fc_in"
    r"|[wW]i(_[01])?|dense_h_to_4h",
    "mlp_out": r"down_proj|output\.dense|lin2|mlp\.c_proj|fc2|fc_out|[wW]o|dense_4h_to_h",
}


@dataclass(frozen=True)
class LinearMap:
    """A linear layer's weight. Weights with the same `source` share an input and a Gram matrix."""

    source: str
    role: Role | None
    transposed: bool
    #: Whether its inputs are a sequence-to-sequence model's answer, and not its prompt.
    reads_decoder: bool = False


def is_linear(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Linear | Conv1D)
