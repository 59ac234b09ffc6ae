"""Which tensors a model has, the layer of each, and the role of each linear weight."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import AutoModel, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from raymerge.checkpoints.reading import Checkpoint
from raymerge.errors import RaymergeError
from raymerge.job_values import Role

# Tried in order against the end of a module's name.
_ROLE_NAMES: dict[Role, str] = {
    "attention_in": r"[qkv]_proj|qkv_proj|query|key|value|[qkv]_lin|attn\.[qkv]|c_attn",
    "attention_out": r"o_proj|out_proj|out_lin|attention\.output\.dense|attn\.(o|c_proj)",
    "mlp_in": r"gate_proj|up_proj|gate_up_proj|intermediate\.dense|lin1|c_fc|fc1",
    "mlp_out": r"down_proj|output\.dense|lin2|mlp\.c_proj|fc2",
}


@dataclass(frozen=True)
class Matrix:
    """A linear weight. Those with one `source` read the same input, and share a Gram."""

    source: str
    role: Role | None
    transposed: bool


@dataclass(frozen=True)
class Layer:
    """A transformer layer or, with no index, all the tensors outside the layers."""

    index: int | None
    shapes: dict[str, tuple[int, ...]]
    matrices: dict[str, Matrix]

    @property
    def name(self) -> str:
        return "rest" if self.index is None else f"layer-{self.index}"

    @property
    def solved(self) -> dict[str, Matrix]:
        """The matrices that BMM solves for."""
        return {name: matrix for name, matrix in self.matrices.items() if matrix.role}

    def input_width(self, name: str) -> int:
        return self.shapes[name][0 if self.matrices[name].transposed else 1]

    def orient(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Turn a matrix from its stored form to (out, in), or back."""
        transposed = name in self.matrices and self.matrices[name].transposed
        return tensor.T.contiguous() if transposed else tensor


@dataclass(frozen=True)
class Layout:
    """The tensors that are merged: a whole language model, or a classifier's backbone."""

    generates: bool
    architecture: str
    prefix: str
    dtype: torch.dtype
    layers: tuple[Layer, ...]
    #: A generator's tensors with a row for each token, and the base's number of rows.
    token_tables: dict[str, int]

    @property
    def depth(self) -> int:
        return len(self.layers) - 1

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: shape for layer in self.layers for name, shape in layer.shapes.items()}

    @property
    def parameter_count(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def solved_count(self) -> int:
        return sum(math.prod(layer.shapes[name]) for layer in self.layers for name in layer.solved)

    @property
    def model_class(self) -> Any:
        return AutoModelForCausalLM if self.generates else AutoModel

    def key_in(self, checkpoint: Checkpoint, name: str) -> str | None:
        return _find_key(checkpoint, name, self.prefix)

    def read(self, checkpoint: Checkpoint, name: str, base: Checkpoint) -> torch.Tensor:
        """As stored, less rows of padding. A tensor that it never had (a pooler) is the base's."""
        if key := self.key_in(checkpoint, name):
            tensor = checkpoint.read(key)
            return tensor[: self.token_tables[name]] if name in self.token_tables else tensor
        return base.read(self.key_in(base, name) or name)


def is_pooler(name: str) -> bool:
    return name.startswith("pooler.")


def find_layout(base: Checkpoint, generates: bool) -> Layout:
    def is_stored(name: str, model: Any) -> bool:
        found = _find_key(base, name, f"{model.base_model_prefix}.")
        if found is None and not is_pooler(name):
            raise RaymergeError(
                f"{base} has no tensor {name}, which a {type(model).__name__} needs. "
                "Name the experts' base model, and check the tasks' `kind`."
            )
        return found is not None

    layout = _walk(base, generates, is_stored)
    first_matrix = layout.key_in(base, next(iter(layout.layers[0].matrices))) or ""
    return replace(layout, dtype=base.read(first_matrix).dtype)


def layout_from_config(base: Checkpoint, generates: bool) -> Layout:
    """Takes the config's word for the tensors and their type."""
    return _walk(base, generates, lambda *_: True)


def _walk(base: Checkpoint, generates: bool, is_stored: Callable[[str, Any], bool]) -> Layout:
    model = _skeleton(base, generates)
    stack, depth = _find_layer_stack(model, base)
    layers = [Layer(index, {}, {}) for index in (*range(depth), None)]
    for name, parameter in model.named_parameters():
        if not is_stored(name, model):
            continue
        in_stack = name.startswith(stack)
        layer = layers[int(name.removeprefix(stack).partition(".")[0]) if in_stack else -1]
        layer.shapes[name] = tuple(parameter.shape)
        owner, _, leaf = name.rpartition(".")
        module = model.get_submodule(owner)
        is_linear = leaf == "weight" and isinstance(module, torch.nn.Linear | Conv1D)
        if is_linear and module is not model.get_output_embeddings():
            role = _find_role(owner, base) if in_stack else None
            source = name
            if role in ("attention_in", "mlp_in"):
                source = f"{owner.rpartition('.')[0]}:{role}"
            layer.matrices[name] = Matrix(source, role, isinstance(module, Conv1D))
    prefix = f"{model.base_model_prefix}."
    ends = (model.get_input_embeddings(), model.get_output_embeddings()) if generates else ()
    tables = {
        name: len(parameter)
        for name, parameter in model.named_parameters()
        if any(parameter is own for end in ends for own in end.parameters())
    }
    return Layout(generates, type(model).__name__, prefix, model.dtype, tuple(layers), tables)


def parameters_of(generator: Checkpoint) -> int:
    """From its config, whatever its architecture."""
    return int(_skeleton(generator, generates=True).num_parameters())


def _skeleton(base: Checkpoint, generates: bool) -> Any:
    config = base.config
    auto_class: Any = AutoModelForCausalLM if generates else AutoModel
    if not config.is_encoder_decoder and type(config) in auto_class._model_mapping:
        with torch.device("meta"):
            return auto_class.from_config(config)
    raise RaymergeError(
        f"{base} is a {config.model_type} model. Use a text encoder for classification, "
        "or a decoder-only language model for generation."
    )


def _find_key(checkpoint: Checkpoint, name: str, prefix: str) -> str | None:
    spellings = (name, prefix + name, name.removeprefix(prefix))
    return next((key for key in spellings if key in checkpoint.tensors), None)


def _find_layer_stack(model: torch.nn.Module, base: Checkpoint) -> tuple[str, int]:
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.ModuleList) and len(module) == getattr(
            base.config, "num_hidden_layers", None
        ):
            return f"{name}.", len(module)
    raise RaymergeError(
        f"{base} has no list of transformer layers. Use a BERT- or Llama-like model."
    )


def _find_role(module_name: str, base: Checkpoint) -> Role:
    if "cross" not in module_name:
        for role, pattern in _ROLE_NAMES.items():
            if re.search(rf"\.({pattern})$", module_name):
                return role
    raise RaymergeError(
        f"{base}: the role of {module_name} is unknown. Use a BERT- or Llama-like model."
    )
