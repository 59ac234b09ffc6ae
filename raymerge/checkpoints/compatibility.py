"""Refusing checkpoints that would merge into a silently wrong model."""

import torch

from raymerge.checkpoints.layout import Layout, is_pooler
from raymerge.checkpoints.reading import Checkpoint, load_tokenizer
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
        found = other.tensors[key].shape if key else shape
        is_padded = name in layout.token_tables and found[0] > shape[0] and found[1:] == shape[1:]
        if is_padded:
            _require_only_padding(other, shape[0])
        elif found != shape:
            raise RaymergeError(
                f"{other}: {key} has shape {list(found)}, but the base's has {list(shape)}. {_FIX}"
            )


def extra_token_rows(other: Checkpoint, layout: Layout) -> int:
    keys = ((layout.key_in(other, name), rows) for name, rows in layout.token_tables.items())
    return max((other.tensors[key].shape[0] - rows for key, rows in keys if key), default=0)


def _require_only_padding(other: Checkpoint, rows: int) -> None:
    """Rows past the base's are left out of a merge, which is sound only if no text uses them."""
    if not other.has_tokenizer():
        raise RaymergeError(
            f"{other} has more rows of embeddings than the base's {rows}. Save its tokenizer "
            "beside it, to show that they are padding."
        )
    tokenizer = load_tokenizer(other)
    padding = {tokenizer.pad_token} - {tokenizer.eos_token, tokenizer.bos_token}
    added = {token for token, index in tokenizer.get_vocab().items() if index >= rows}
    if used := sorted(added - padding):
        raise RaymergeError(
            f"{other} adds the token {used[0]!r}, which the base has no row for. "
            "Leave this expert out, or use a base with its vocabulary."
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
