"""Getting weights past those of vLLM's loaders that work at a start, and not in a reload."""

import re
from collections.abc import Iterable, Mapping
from functools import partial

import torch

from raymerge.models.layout.layers import Weights

_STACK = re.compile(r"\.experts\.(gate_up|down)_proj(_bias)?$")


def name_partial_loaders(parameters: Iterable[torch.Tensor]) -> None:
    """Give each loader a name, which a reload asks for and those of MiniMax's norms lack."""
    for parameter in parameters:
        if isinstance(loader := getattr(parameter, "weight_loader", None), partial):
            vars(loader).setdefault("__name__", loader.func.__name__)


def for_gpt_oss(weights: Weights, parameters: Mapping[str, torch.Tensor], rank: int) -> Weights:
    """Yield a stack an expert at a time, and write attention's sinks into `parameters`.

    Given either as it is stored, gpt-oss's loader copies it into a reload's empty placeholder.
    """
    for key, tensor in weights:
        module, _, leaf = key.rpartition(".")
        if leaf == "sinks":
            own = parameters[key.replace(".self_attn.", ".attn.")]
            own.data.copy_(tensor.split(len(own))[rank])
        elif _STACK.search(key):
            yield from ((f"{module}.{number}.{leaf}", x) for number, x in enumerate(tensor))
        else:
            yield key, tensor
