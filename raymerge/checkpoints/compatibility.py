"""Refusing checkpoints that would merge into a silently wrong model."""

import torch

from raymerge.checkpoints.layout import Layout, is_pooler
from raymerge.checkpoints.reading import Checkpoint
from raymerge.errors import RaymergeError

# Settings that change what the same weights compute.
_SETTINGS = (
    "model_type",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "hidden_act",
    "activation_function",
    "rope_parameters",
)
# Fine-tuning leaves the cosine near 1, and separate pre-training leaves it near 0.
_LEAST_COSINE = 0.3
_FIX = "Use checkpoints that were tuned from the job's `base`."


def require_same_structure(other: Checkpoint, base: Checkpoint, layout: Layout) -> None:
    for setting in (*_SETTINGS, *(["tie_word_embeddings"] if layout.generates else [])):
        theirs, ours = (getattr(side.config, setting, None) for side in (other, base))
        if theirs != ours:
            raise RaymergeError(
                f"{other}: config.json has {setting} = {theirs}, but the base has {ours}. {_FIX}"
            )
    for name, shape in layout.shapes.items():
        key = layout.key_in(other, name)
        if key is None and not is_pooler(name):
            raise RaymergeError(f"{other} lacks the base's tensor {name}. {_FIX}")
        if key is not None and other.tensors[key].shape != shape:
            raise RaymergeError(
                f"{other}: {key} has shape {list(other.tensors[key].shape)}, "
                f"but the base's has {list(shape)}. {_FIX}"
            )


def require_descendant(other: Checkpoint, base: Checkpoint, layout: Layout) -> None:
    require_same_structure(other, base, layout)
    name = next(iter(layout.layers[0].matrices))
    theirs, ours = (layout.read(side, name, base).float().flatten() for side in (other, base))
    cosine = float(torch.cosine_similarity(theirs, ours, dim=0))
    if cosine < _LEAST_COSINE:
        raise RaymergeError(
            f"{other}: {name} is unrelated to the base's (cosine {cosine:.2f}). {_FIX}"
        )


def require_same_vocabulary(
    other: Checkpoint, theirs: dict[str, int], ours: dict[str, int]
) -> None:
    tokens = {index: token for token, index in theirs.items()}
    for token, index in ours.items():
        if tokens.get(index, token) != token:
            raise RaymergeError(
                f"{other}: its tokenizer gives id {index} to {tokens[index]!r}, "
                f"but the base's gives it to {token!r}. {_FIX}"
            )
