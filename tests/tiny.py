"""Tiny models of any family, made from a config, and experts that differ from them at random."""

import copy

import torch
from transformers import AutoConfig

from tests.suites import save

_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_T5_SIZES = {"d_model": 32, "d_ff": 48, "d_kv": 16, "num_layers": 2, "num_heads": 2}
_OWN_SIZES = {
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16},
    "llama4_text": {"num_local_experts": 4, "head_dim": 16, "intermediate_size_mlp": 48},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 12},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "head_dim": 16,
        **{f"linear_{side}_head_dim": 8 for side in ("key", "value")},
        **{f"linear_num_{side}_heads": 2 for side in ("key", "value")},
    },
}


def text_config(family, **keys):
    tokens = {"vocab_size": 32, "pad_token_id": 0, "eos_token_id": 3, "bos_token_id": 2}
    if family == "t5":
        return AutoConfig.for_model(family, decoder_start_token_id=0, **_T5_SIZES | tokens | keys)
    sizes = {**_SIZES, "intermediate_size": 48, "num_key_value_heads": 2, "initializer_range": 0.2}
    return AutoConfig.for_model(family, **sizes | _OWN_SIZES.get(family, {}) | tokens | keys)


def vision_config(family, **keys):
    sizes = {**_SIZES, "intermediate_size": 48, "image_size": 16, "patch_size": 8}
    return AutoConfig.for_model(family, initializer_range=0.2, **sizes | keys)


def nudged(model, folder, *parts, size=0.03):
    expert = copy.deepcopy(model)
    for weight in expert.parameters():
        weight.data += size * torch.randn_like(weight)
    save(folder, expert, *parts)
    return expert.eval()
