"""Refusing checkpoints that would merge into a silently wrong model."""

import torch

from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.adapter import Adapter
from raymerge.models.checkpoints.checkpoint import Checkpoint, setting_of, text_config
from raymerge.models.heads.task_heads import head_names
from raymerge.models.layout.layers import Layout, is_optional

# Settings that change what the same weights compute.
_SETTINGS = (
    "model_type", "num_hidden_layers", "num_decoder_layers", "num_attention_heads",
    "num_key_value_heads", "head_dim", "hidden_act", "hidden_activation", "activation",
    "activation_function", "dense_act_fn", "sliding_window", "layer_types",
    "layer_norm_eps", "layer_norm_epsilon", "rms_norm_eps", "is_decoder", "do_layer_norm_before",
    "use_parallel_residual", "scale_attn_weights", "scale_attn_by_inverse_layer_idx",
    "scale_embedding", "scale_decoder_outputs", "relative_attention_max_distance",
    "attn_logit_softcapping", "final_logit_softcapping", "query_pre_attn_scalar", "alibi",
)  # fmt: skip
# Fine-tuning leaves the cosine near 1, and separate pre-training leaves it near 0.
_MIN_COSINE = 0.3
_FIX = "Use checkpoints that were tuned from the job's `base`."


def require_same_structure(other: Checkpoint, base: Checkpoint, layout: Layout) -> None:
    for setting in _SETTINGS:
        configs = map(layout.family.merged_config, (other, base))
        theirs, ours = (setting_of(config, setting) for config in configs)
        if theirs != ours:
            raise RaymergeError(
                f"{other}: config.json has {setting} = {theirs}, but the base has {ours}. {_FIX}"
            )
    is_text_only = all(other.shape_of(name, layout.names) is None for name in layout.towers)
    for name, shape in layout.shapes.items():
        found = other.shape_of(name, layout.names)
        if found is None and not is_optional(name) and not (is_text_only and name in layout.towers):
            raise RaymergeError(
                f"{other} lacks the base's tensor {layout.names.saved(name)}. If it was tuned from "
                "this base, it was saved in part or under keys that transformers doesn't load. "
                "Save it again with save_pretrained(save_original_format=False)."
            )
        if found is None or found == shape:
            continue
        if name not in layout.token_tables or found[1:] != shape[1:]:
            raise RaymergeError(
                f"{other}: {name} has shape {list(found)}, but the base's has {list(shape)}. {_FIX}"
            )
        if not other.has_tokenizer() and found != base.shape_of(name, layout.names):
            raise RaymergeError(
                f"{other}: {name} has {found[0]} rows to the base's {shape[0]}. Save its "
                "tokenizer beside it, to show which tokens those are."
            )
    for name in layout.buffers:
        is_held = all(side.shape_of(name, layout.names) is not None for side in (other, base))
        is_a_count = name.endswith("num_batches_tracked")
        if is_held and not is_a_count and not is_unchanged(other, base, layout, name):
            raise RaymergeError(
                f"{other}: {name} differs from the base's, and its whole numbers can't be merged. "
                "Leave this expert out."
            )
    if isinstance(other, Adapter):
        _require_all_applied(other, layout)


def require_same_rope(model: Checkpoint, base: Checkpoint) -> None:
    """Refuse to score a model whose RoPE settings differ from the job's, unless it is merged."""
    theirs, ours = (getattr(text_config(x.config), "rope_parameters", None) for x in (model, base))
    if theirs != ours and model not in base.edits.own_ids:
        raise RaymergeError(
            f"{model}: config.json has rope_parameters = {theirs}, but the job's models are run "
            f"with {ours}. Use the job that made it."
        )


def require_descendant(other: Checkpoint, base: Checkpoint, layout: Layout) -> None:
    require_same_structure(other, base, layout)
    name = layout.names.probe
    theirs, ours = (layout.read(side, name, base).float().flatten() for side in (other, base))
    cosine = float(torch.cosine_similarity(theirs, ours, dim=0))
    if cosine < _MIN_COSINE:
        raise RaymergeError(
            f"{other}: {name} is unrelated to the base's (cosine {cosine:.2f}). {_FIX}"
        )


def is_the_base(other: Checkpoint, base: Checkpoint, layout: Layout) -> bool:
    # From the last layer, which even a fine-tune that freezes the others has changed.
    layers = (*reversed(layout.layers[:-1]), layout.layers[-1])
    return all(is_unchanged(other, base, layout, n) for layer in layers for n in layer.shapes)


def is_unchanged(other: Checkpoint, base: Checkpoint, layout: Layout, name: str) -> bool:
    theirs, ours = (layout.read(side, name, base) for side in (other, base))
    return torch.equal(theirs.to(ours.dtype), ours.to(theirs.dtype).to(ours.dtype))


def _require_all_applied(adapter: Adapter, layout: Layout) -> None:
    known = [*layout.shapes, *layout.names.tied_to, *layout.buffers, *head_names(adapter, layout)]
    for read in (adapter.live_tensors, adapter.changes, adapter.row_sources):
        keys = read(layout.names)
        unused = keys.keys() - {layout.names.find(keys, name) for name in known}
        if unused := {key for key in unused if not key.startswith("text_model.")}:
            raise RaymergeError(
                f"{adapter} changes {min(unused)}, which a {layout.architecture} doesn't have. "
                "Check the job's `base` and the tasks' `kind`."
            )
