"""Finding a model's layout by walking its modules."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from raymerge.errors import RaymergeError
from raymerge.models.checkpoint import Checkpoint
from raymerge.models.families import family_of
from raymerge.models.families.family import ModelFamily
from raymerge.models.layout import Layer, Layout, is_optional
from raymerge.models.linear_map import LinearMap, is_linear
from raymerge.models.names import Names, named_weights, saved_names, stacked_names

# A router's small changes move tokens between experts, which no linear solve foresees.
_ROUTER = r"(mlp|moe|ffn|feed_forward)\.(gate|router)(\.\w+)?$"
_MLP = r"mlp|ffn|feed_forward|moe|expert"


def find_layout(base: Checkpoint, generates: bool, others: Sequence[Checkpoint] = ()) -> Layout:
    """Find a layout with the widest type of these checkpoints, and any output head they untie."""

    def is_stored(name: str, names: Names, model: Any) -> bool:
        found = base.shape_of(name, names) is not None
        if not found and not is_optional(name):
            raise RaymergeError(
                f"{base} has no tensor {name}, which a {type(model).__name__} needs. "
                "Name the experts' base model, and check the tasks' `kind`."
            )
        return found

    def unties(names: Names) -> bool:
        return any(_has_own_head(each, names) for each in (base, *others))

    layout = _walk(base, family_of(base, generates, others), is_stored, unties)
    base_dtype = base.tensor(layout.names.probe, layout.names).dtype
    # Every matrix, since a trainer may widen only those that it trains.
    stored = (
        each.dtype_of(name, layout.names)
        for each in (base, *others)
        for layer in layout.layers[:-1]
        for name in layer.matrices
    )
    return replace(layout, dtype=_widest(base_dtype, stored), base_dtype=base_dtype)


def layout_from_config(base: Checkpoint, generates: bool, others: Sequence[Checkpoint]) -> Layout:
    """Find a layout from the configs alone, taking their word for the tensors and their type."""
    unties = any(not getattr(each.config, "tie_word_embeddings", True) for each in others)
    layout = _walk(base, family_of(base, generates, others), lambda *_: True, lambda _: unties)
    stated: list[Any] = [each.config.dtype for each in others]
    return replace(layout, dtype=_widest(layout.dtype, stated))


def with_dtype(layout: Layout, asked: str) -> Layout:
    """Apply the job's `export.dtype`."""
    known = {"auto": layout.dtype, "base": layout.base_dtype}
    return replace(layout, dtype=known.get(asked) or getattr(torch, asked))


def _widest(first: torch.dtype, others: Iterable[torch.dtype | None]) -> torch.dtype:
    # Merges are computed in float32, so a float64 expert has no more to give.
    capped = (torch.float32 if other == torch.float64 else other for other in others if other)
    return reduce(torch.promote_types, capped, first)


def _walk(
    base: Checkpoint,
    family: ModelFamily,
    is_stored: Callable[[str, Names, Any], bool],
    has_own_head: Callable[[Names], bool],
) -> Layout:
    model = family.skeleton(base)
    modules = family.layers(model, base)
    names = _names_of(model, family, modules)
    ties = bool(names.tied_to) and getattr(base.config, "tie_word_embeddings", False)
    if unties := ties and has_own_head(names):
        model = family.skeleton(base, unties=True)
    layers = [Layer(index, {}, {}, module) for index, module in enumerate(modules)]
    rest = Layer(None, {}, {})
    measured = set(family.measured_part(model).modules()) - {model.get_output_embeddings()}
    for name, parameter in named_weights(model):
        if not is_stored(name, names, model):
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
    parameters = dict(model.named_parameters(remove_duplicate=False))
    return Layout(
        family, type(model).__name__, names, model.dtype, model.dtype, (*layers, rest),
        _token_tables(model, family),
        tuple(name for name in model.state_dict() if name not in parameters), bool(unties),
    )  # fmt: skip


def _linear_map(model: Any, family: ModelFamily, name: str, base: Checkpoint) -> LinearMap:
    """Describe a layer's linear module. Beside one of unknown role, none shares its input."""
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


def _names_of(model: Any, family: ModelFamily, layers: list[str]) -> Names:
    inner = (x for layer in layers for x in model.get_submodule(layer).named_modules(prefix=layer))
    probe = next(f"{name}.weight" for name, module in inner if is_linear(module))
    tied_to = {}
    if family.generates:
        owners = {module: name for name, module in reversed(list(model.named_modules()))}
        head, table = owners[model.get_output_embeddings()], owners[model.get_input_embeddings()]
        tied_to[f"{head}.weight"] = f"{table}.weight"
    prefix = family.backbone_prefix(model)
    return Names(prefix, probe, saved_names(model), tied_to, stacked_names(model))


def _has_own_head(checkpoint: Checkpoint, names: Names) -> bool:
    ((head, table),) = names.tied_to.items()
    if not checkpoint.may_untie(head, names) or not checkpoint.shape_of(table, names):
        return False
    first, second = (checkpoint.tensor(name, names) for name in (head, table))
    return not torch.equal(first, second.to(first.dtype))


def _token_tables(model: Any, family: ModelFamily) -> dict[str, int]:
    if family.sees_images:
        return {}
    ends = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    tables = [table for end in ends for table in end.parameters()]
    return {
        name: len(parameter)
        for name, parameter in named_weights(model)
        if any(parameter is table for table in tables)
    }
