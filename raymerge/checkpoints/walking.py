"""Finding a model's layout by walking its modules."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from raymerge.checkpoints.families import Family, family_of, skeleton
from raymerge.checkpoints.layout import Layer, Layout, Matrix, is_optional
from raymerge.checkpoints.names import Names, saved_names
from raymerge.checkpoints.reading import Checkpoint
from raymerge.errors import RaymergeError
from raymerge.job_values import Role

# Tried in order against the end of a module's name.
_ROLE_NAMES: dict[Role, str] = {
    "attention_in": r"[qkv]_proj|qkv_proj|query|key|value|[qkv]_lin|(attn|\w*Attention)\.[qkv]"
    r"|c_attn|query_key_value|Wqkv",
    "attention_out": r"o_proj|out_proj|out_lin|attention\.output\.dense|attn\.(o|c_proj|Wo)"
    r"|\w*Attention\.o|\w*(attention|attn)\.dense",
    "mlp_in": r"gate_proj|up_proj|gate_up_proj|intermediate\.dense|lin1|c_fc|fc1|fc_in"
    r"|[wW]i(_[01])?|dense_h_to_4h",
    "mlp_out": r"down_proj|output\.dense|lin2|mlp\.c_proj|fc2|fc_out|[wW]o|dense_4h_to_h",
}
_CROSS_ATTENTION = re.compile(r"EncDecAttention|encoder_attn")
_SUPPORTED = "docs/models.md lists the models that can be merged."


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

    layout = _walk(base, family_of(base, generates), is_stored, unties)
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
    """Takes the configs' word for the tensors and their type."""
    unties = any(not getattr(each.config, "tie_word_embeddings", True) for each in others)
    layout = _walk(base, family_of(base, generates), lambda *_: True, lambda _: unties)
    stated: list[Any] = [each.config.dtype for each in others]
    return replace(layout, dtype=_widest(layout.dtype, stated))


def with_dtype(layout: Layout, asked: str) -> Layout:
    """Apply the job's `export.dtype`."""
    known = {"auto": layout.dtype, "base": layout.base_dtype}
    return replace(layout, dtype=known.get(asked) or getattr(torch, asked))


def _widest(first: torch.dtype, others: Iterable[torch.dtype | None]) -> torch.dtype:
    # Merges are computed in float32, so a float64 expert has no more to give.
    capped = (torch.float32 if own == torch.float64 else own for own in others if own)
    return reduce(torch.promote_types, capped, first)


def _walk(
    base: Checkpoint,
    family: Family,
    is_stored: Callable[[str, Names, Any], bool],
    has_own_head: Callable[[Names], bool],
) -> Layout:
    model = skeleton(base, family)
    modules = _find_layers(model, base, family)
    names = _names_of(model, family, modules[0])
    ties = bool(names.tied_to) and getattr(base.config, "tie_word_embeddings", False)
    if unties := ties and has_own_head(names):
        model = skeleton(base, family, unties=True)
    layers = [Layer(index, {}, {}, module) for index, module in enumerate(modules)]
    rest = Layer(None, {}, {})
    for name, parameter in model.named_parameters():
        if not is_stored(name, names, model):
            continue
        layer = next((own for own in layers if name.startswith(f"{own.module}.")), rest)
        layer.shapes[name] = tuple(parameter.shape)
        owner, _, leaf = name.rpartition(".")
        module = model.get_submodule(owner)
        if _is_linear(module) and leaf == "weight" and module is not model.get_output_embeddings():
            role = None if layer is rest else _find_role(owner, base)
            layer.matrices[name] = _matrix(owner, module, role, family)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    return Layout(
        family, type(model).__name__, names, model.dtype, model.dtype, (*layers, rest),
        _token_tables(model, family),
        tuple(name for name in model.state_dict() if name not in parameters), bool(unties),
    )  # fmt: skip


def _matrix(owner: str, module: torch.nn.Module, role: Role | None, family: Family) -> Matrix:
    parent, _, leaf = owner.rpartition(".")
    is_cross = bool(_CROSS_ATTENTION.search(owner)) and role == "attention_in"
    # In cross-attention the keys and values read the prompt, and the queries the answer.
    is_query = leaf in ("q", "q_proj")
    shares_input = role in ("attention_in", "mlp_in") and not (is_cross and is_query)
    in_decoder = family == "seq2seq" and "decoder" in owner.split(".")
    return Matrix(
        f"{parent}:{role}" if shares_input else f"{owner}.weight",
        role,
        isinstance(module, Conv1D),
        in_decoder and (is_query or not is_cross),
    )


def _names_of(model: Any, family: Family, first_layer: str) -> Names:
    inner = model.get_submodule(first_layer).named_modules(prefix=first_layer)
    probe = next(f"{name}.weight" for name, module in inner if _is_linear(module))
    tied_to = {}
    if family in ("decoder", "seq2seq"):
        owners = {module: name for name, module in reversed(list(model.named_modules()))}
        head, table = owners[model.get_output_embeddings()], owners[model.get_input_embeddings()]
        tied_to[f"{head}.weight"] = f"{table}.weight"
    prefix = "vision_model" if model.base_model_prefix == "clip" else model.base_model_prefix
    return Names(f"{prefix}.", probe, saved_names(model), tied_to)


def _has_own_head(checkpoint: Checkpoint, names: Names) -> bool:
    ((head, table),) = names.tied_to.items()
    if not checkpoint.may_untie(head, names) or not checkpoint.shape_of(table, names):
        return False
    first, second = (checkpoint.tensor(name, names) for name in (head, table))
    return not torch.equal(first, second.to(first.dtype))


def _token_tables(model: Any, family: Family) -> dict[str, int]:
    if family in ("vision", "clip"):
        return {}
    ends = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    tables = [own for end in ends for own in end.parameters()]
    return {
        name: len(parameter)
        for name, parameter in model.named_parameters()
        if any(parameter is own for own in tables)
    }


def _find_layers(model: Any, base: Checkpoint, family: Family) -> list[str]:
    """The layers' modules in the order that they run, an encoder's before its decoder's."""
    depth = getattr(base.merged_config, "num_hidden_layers", None)
    stacks: dict[str, int] = {}
    for name, module in model.named_modules():
        is_outermost = not any(name.startswith(f"{stack}.") for stack in stacks)
        is_stack = isinstance(module, torch.nn.ModuleList) and is_outermost
        fits = is_stack and (family == "seq2seq" or (len(module) == depth and not stacks))
        if fits and any(map(_is_linear, module[0].modules())):
            stacks[name] = len(module)
    if not stacks:
        raise RaymergeError(
            f"{base}: a {type(model).__name__} has no list of transformer layers. {_SUPPORTED}"
        )
    return [f"{stack}.{index}" for stack, count in stacks.items() for index in range(count)]


def _is_linear(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Linear | Conv1D)


def _find_role(module_name: str, base: Checkpoint) -> Role:
    # A routed expert sees only some of the tokens, and so no Gram of all of them fits it.
    if not re.search(r"cross|\.experts\.", module_name):
        for role, pattern in _ROLE_NAMES.items():
            if re.search(rf"\.({pattern})$", module_name):
                return role
    raise RaymergeError(f"{base}: the role of {module_name} is unknown. {_SUPPORTED}")
