"""Which tensors a model has, the layer of each, and the role of each linear weight."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.checkpoints.names import Names
from raymerge.models.families.family import ModelFamily
from raymerge.models.layout.linear_map import LinearMap
from raymerge.storage.counts import count

Weights = Iterable[tuple[str, torch.Tensor]]


@dataclass(frozen=True)
class Layer:
    """A transformer layer or, with no index, all the tensors outside the layers."""

    index: int | None
    shapes: dict[str, tuple[int, ...]]
    matrices: dict[str, LinearMap]
    #: Its name in the live model.
    module: str = ""
    #: Tensors outside the job's `only` or its adapter, which no method, scale or polish touches.
    left_out: frozenset[str] = frozenset()
    #: Those of them that keep the base's values. The others take the experts' mean.
    frozen: frozenset[str] = frozenset()
    #: Of the tensors outside the layers, those that follow them, as the last norm does.
    after_layers: set[str] = field(default_factory=set)

    @property
    def name(self) -> str:
        return "rest" if self.index is None else f"layer-{self.index}"

    @property
    def solved(self) -> dict[str, LinearMap]:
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
    """The tensors that are merged: a language model, a backbone, or CLIP's vision tower."""

    family: ModelFamily
    architecture: str
    names: Names
    #: Of the merged model, to which every candidate is rounded.
    dtype: torch.dtype
    base_dtype: torch.dtype
    layers: tuple[Layer, ...]
    #: The tensors with a row for each token, and the merged model's number of rows.
    token_tables: dict[str, int]
    #: State that no expert has changed, or that isn't floats. The export takes the base's.
    buffers: tuple[str, ...] = ()
    #: Whether the output head is merged apart from embeddings that the base's config ties it to.
    unties: bool = False
    #: Buffers that an expert has changed, such as a router's bias. They are merged as weights are.
    moved_buffers: tuple[str, ...] = ()
    #: The tensors that the base holds in a wider type than its matrices.
    wide_dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    #: The tensors outside the language model, which a fine-tune on text may lack.
    towers: frozenset[str] = frozenset()

    @property
    def key(self) -> str:
        """The layout's name in store keys. It marks unfused experts, which 0.1.0 kept fused."""
        is_stacked = any(".gate_up_proj." in name for name in self.names.conversions.routed)
        return self.architecture + ", unstacked" * is_stacked

    def dtype_of(self, name: str) -> torch.dtype:
        return torch.promote_types(self.dtype, self.wide_dtypes.get(name, self.dtype))

    @property
    def generates(self) -> bool:
        return self.family.generates

    @property
    def is_whole(self) -> bool:
        """Whether the merged part includes its output head, unlike a backbone with task heads."""
        return self.family.generates or self.family.merges_head

    @property
    def sees_images(self) -> bool:
        return self.family.sees_images

    @property
    def read_itemsize(self) -> int:
        """The bytes read for each weight: the larger of the base's dtype and the export's."""
        return max(self.dtype.itemsize, self.base_dtype.itemsize)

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
    def last_matrix(self) -> str:
        """The name of the last MLP's output matrix."""
        return [
            name for name, matrix in self.layers[-2].matrices.items() if matrix.role == "mlp_out"
        ][-1]

    def load(self, base: Checkpoint, dtype: torch.dtype) -> Any:
        """Load a frozen model on the CPU. Fill it before use: the base's weights may be missing."""
        count("read", self.parameter_count * self.base_dtype.itemsize)
        return as_weights(self.family.load(base, dtype, self.unties), self.moved_buffers)

    def skeleton(self, base: Checkpoint) -> Any:
        """Build the model's modules, with no weights."""
        return as_weights(self.family.skeleton(base, self.unties), self.moved_buffers)

    def read_all(self, checkpoint: Checkpoint, base: Checkpoint) -> Weights:
        return ((name, self.read(checkpoint, name, base)) for name in self.shapes)

    def read(self, checkpoint: Checkpoint, name: str, base: Checkpoint) -> torch.Tensor:
        """Read a tensor with the merged vocabulary's rows, or the base's own if it is missing."""
        if checkpoint.shape_of(name, self.names) is None:
            checkpoint = base
        tensor = checkpoint.tensor(name, self.names)
        if name not in self.token_tables:
            return tensor
        table, edits = tensor[: (rows := self.token_tables[name])], base.edits
        if len(table) < rows:
            table = torch.cat([table, base.tensor(name, self.names)[len(table) : rows]])
            table = torch.cat([table, table.new_zeros(rows - len(table), *table.shape[1:])])
        is_aligned = len(tensor) >= rows and checkpoint not in edits.own_ids
        if edits.new_ids and not is_aligned:
            own, table = edits.own_ids.get(checkpoint, {}), table.clone()
            table[edits.new_ids] = self._prior(name, base).to(table.dtype)
            table[list(own)] = tensor[list(own.values())].to(table.dtype)
        return table

    def _prior(self, name: str, base: Checkpoint) -> torch.Tensor:
        """Return base rows for the new tokens: each one's mean over the experts that have it."""
        edits = base.edits
        if name not in edits.priors:
            places = {index: at for at, index in enumerate(edits.new_ids)}
            total, counts = (
                torch.zeros(len(places), *self.shapes[name][1:]),
                torch.zeros(len(places)),
            )
            for holder, own in edits.own_ids.items():
                if own:
                    at = [places[index] for index in own]
                    total[at] += holder.tensor(name, self.names)[list(own.values())]
                    counts[at] += 1
            edits.priors[name] = (total.movedim(0, -1) / counts).movedim(-1, 0).to(self.base_dtype)
        return edits.priors[name]


def as_weights(model: Any, buffers: Iterable[str]) -> Any:
    """Make these buffers frozen parameters, so that they are loaded and merged like the others."""
    for name in buffers:
        owner, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(owner), leaf, torch.nn.Parameter(model.get_buffer(name), False))
    return model


def is_optional(name: str) -> bool:
    """Whether fine-tunes are often saved without this tensor, which they don't train."""
    return name.startswith(("pooler.", "visual_projection.")) or name.endswith(".mask_token")
