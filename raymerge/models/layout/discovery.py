"""Finding a model's layout by walking its modules."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.checkpoints.conversions import Conversions
from raymerge.models.checkpoints.names import Names, named_weights
from raymerge.models.checkpoints.weight_files import Shape
from raymerge.models.families import family_of
from raymerge.models.families.family import ModelFamily
from raymerge.models.layout.layers import Layer, Layout, as_weights, is_optional
from raymerge.models.layout.linear_map import LinearMap, is_linear
from raymerge.models.layout.routed_experts import unfuse_experts

# A router's small changes move tokens between experts, which no linear solve foresees.
_ROUTER = r"(mlp|moe|ffn|feed_forward)\.(gate|router)(\.\w+)?$"
_MLP = r"mlp|ffn|feed_forward|moe|expert"


def find_layout(
    base: Checkpoint, generates: bool, others: Sequence[Checkpoint] = (), shares_head: bool = False
) -> Layout:
    """Find the layout, with the checkpoints' widest dtype and an untied head if any has one."""
    family = family_of(base, generates, others, shares_head)
    model, names = _model_and_names(base, family)
    unties = _is_tied(base, names) and any(_has_own_head(each, names) for each in (base, *others))
    model = family.skeleton(base, unties=True) if unties else model
    moved = tuple(
        x for x in _buffers(model) if any(_moves(each, base, x, names) for each in others)
    )
    layout = _walk(base, family, as_weights(model, moved), names, partial(_is_stored, base, names))
    dtypes = {name: dtype for name in layout.shapes if (dtype := base.dtype_of(name, names))}
    base_dtype = dtypes[names.probe]
    wide = {name: x for name, x in dtypes.items() if x.itemsize > base_dtype.itemsize}
    # Every matrix, since a trainer may widen only those that it trains.
    stored = (
        each.dtype_of(name, names)
        for each in (base, *others)
        for layer in layout.layers[:-1]
        for name in layer.matrices.keys() - wide.keys()
    )
    return replace(
        layout, dtype=_widest(base_dtype, stored), base_dtype=base_dtype, unties=unties,
        moved_buffers=moved, wide_dtypes=wide,
    )  # fmt: skip


def layout_from_config(
    base: Checkpoint, generates: bool, others: Sequence[Checkpoint], shares_head: bool
) -> Layout:
    """Find the layout from the configs alone, without checking them against any weights."""
    family = family_of(base, generates, others, shares_head)
    model, names = _model_and_names(base, family)
    are_tied = all(getattr(each.config, "tie_word_embeddings", True) for each in others)
    unties = _is_tied(base, names) and not are_tied
    model = family.skeleton(base, unties=True) if unties else model
    layout = _walk(base, family, model, names, lambda *_: True)
    stated: list[Any] = [each.config.dtype for each in others]
    return replace(layout, dtype=_widest(layout.dtype, stated), unties=unties)


def with_dtype(layout: Layout, asked: str) -> Layout:
    """Apply the job's `export.dtype`."""
    known = {"auto": layout.dtype, "base": layout.base_dtype}
    return replace(layout, dtype=known.get(asked) or getattr(torch, asked))


def _widest(first: torch.dtype, others: Iterable[torch.dtype | None]) -> torch.dtype:
    # Merges are computed in float32, so a float64 expert has no more to give.
    capped = (torch.float32 if other == torch.float64 else other for other in others if other)
    return reduce(torch.promote_types, capped, first)


def _is_stored(base: Checkpoint, names: Names, name: str, shape: Shape, is_table: bool) -> bool:
    """Return whether the base has this tensor, and refuse a base that can't do without it."""
    found, needing = base.shape_of(name, names), f"a {names.conversions.architecture}"
    if found is None and not is_optional(name):
        raise RaymergeError(
            f"{base} has no tensor {names.saved(name)}, which {needing} needs. Either it was saved "
            "in part, or it is another kind of model than the tasks' `kind` asks for."
        )
    # The merged vocabulary may have more rows than the base's.
    if found is not None and found[is_table:] != shape[is_table:]:
        raise RaymergeError(
            f"{base}: {names.saved(name)} has shape {list(found)}, but its config.json asks for "
            f"{list(shape)}. Give it the config that it was saved with."
        )
    return found is not None


def _moves(expert: Checkpoint, base: Checkpoint, buffer: str, names: Names) -> bool:
    """Whether an expert has changed a buffer of floats by more than its type's rounding."""
    shape = base.shape_of(buffer, names)
    if not base.dtype_of(buffer, names) or expert.shape_of(buffer, names) != shape:
        return False
    theirs, ours = (each.tensor(buffer, names) for each in (expert, base))
    return not torch.equal(theirs.to(ours.dtype), ours.to(theirs.dtype).to(ours.dtype))


def _buffers(model: Any) -> tuple[str, ...]:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    return tuple(name for name in model.state_dict() if name not in parameters)


def _is_tied(base: Checkpoint, names: Names) -> bool:
    return bool(names.tied_to and getattr(base.config, "tie_word_embeddings", False))


def _walk(
    base: Checkpoint,
    family: ModelFamily,
    model: Any,
    names: Names,
    is_stored: Callable[[str, Shape, bool], bool],
) -> Layout:
    modules, tables = family.layers(model, base), _token_tables(model, family)
    layers = [Layer(index, {}, {}, module) for index, module in enumerate(modules)]
    rest = Layer(None, {}, {})
    measured = set(family.measured_part(model).modules()) - {model.get_output_embeddings()}
    for name, parameter in named_weights(model):
        if not is_stored(name, tuple(parameter.shape), name in tables):
            continue
        layer = next((layer for layer in layers if name.startswith(f"{layer.module}.")), rest)
        layer.shapes[name] = tuple(parameter.shape)
        # OPT declares its last norm before its layers.
        if layer is rest and (any(each.shapes for each in layers) or "final_" in name):
            rest.after_layers.add(name)
        owner, _, leaf = name.rpartition(".")
        module = model.get_submodule(owner)
        is_matrix = is_linear(module) and leaf == "weight" and module in measured
        if is_matrix and not re.search(_ROUTER, owner):
            layer.matrices[name] = (
                family.linear_map(owner, module, None)
                if layer is rest
                else _linear_map(model, family, owner, base)
            )
    text = tuple(family.text_prefixes(model).values())
    towers = frozenset(name for name in rest.shapes if text and not name.startswith(text))
    return Layout(
        family, type(model).__name__, names, model.dtype, model.dtype, (*layers, rest), tables,
        _buffers(model), towers=towers,
    )  # fmt: skip


def _linear_map(model: Any, family: ModelFamily, name: str, base: Checkpoint) -> LinearMap:
    """Describe a linear module. If a sibling's role is unknown, no input is taken as shared."""
    module, parent = model.get_submodule(name), name.rpartition(".")[0]
    children = model.get_submodule(parent).named_children()
    siblings = (f"{parent}.{child}" for child, each in children if is_linear(each))
    role = family.role_of(name)
    if role and all(family.role_of(x) or re.search(_ROUTER, x) for x in siblings):
        return family.linear_map(name, module, role)
    outputs = module.weight.shape[isinstance(module, Conv1D)]
    writes = outputs == getattr(family.merged_config(base), "hidden_size", None)
    guessed: Any = f"{'mlp' if re.search(_MLP, name) else 'attention'}_{'out' if writes else 'in'}"
    return replace(family.linear_map(name, module, role or guessed), source=f"{name}.weight")


def _model_and_names(base: Checkpoint, family: ModelFamily) -> tuple[Any, Names]:
    model = family.fused_skeleton(base)
    conversions = Conversions.of(model, family.backbone_prefix(model), family.text_prefixes(model))
    layers = family.layers(unfuse_experts(model), base)
    inner = (x for layer in layers for x in model.get_submodule(layer).named_modules(prefix=layer))
    weighted = [(f"{name}.weight", x) for name, x in inner if hasattr(x, "weight")]
    # A convolutional network has no linear module.
    linear = (name for name, module in weighted if is_linear(module))
    probe = next(linear, None) or next(name for name, x in weighted if x.weight.dim() > 1)
    tied_to = {}
    if family.generates:
        owners = {module: name for name, module in reversed(list(model.named_modules()))}
        head, table = owners[model.get_output_embeddings()], owners[model.get_input_embeddings()]
        tied_to[f"{head}.weight"] = f"{table}.weight"
    return model, Names(probe, conversions, tied_to)


def _has_own_head(checkpoint: Checkpoint, names: Names) -> bool:
    ((head, table),) = names.tied_to.items()
    if not checkpoint.may_untie(head, names) or not checkpoint.shape_of(table, names):
        return False
    first, second = (checkpoint.tensor(name, names) for name in (head, table))
    return not torch.equal(first, second.to(first.dtype))


def _token_tables(model: Any, family: ModelFamily) -> dict[str, int]:
    if family.sees_images or not family.takes_rows:
        return {}
    ends = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    tables = [table for end in ends for table in end.parameters()]
    return {
        name: len(parameter)
        for name, parameter in named_weights(model)
        if any(parameter is table for table in tables)
    }
