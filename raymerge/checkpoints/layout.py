"""Which tensors a model has, the layer of each, and the role of each linear weight."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from raymerge.checkpoints.families import Family, load_model
from raymerge.checkpoints.names import Names
from raymerge.checkpoints.reading import Checkpoint
from raymerge.job_values import Role


@dataclass(frozen=True)
class Matrix:
    """A linear weight. Those with one `source` read the same input, and share a Gram."""

    source: str
    role: Role | None
    transposed: bool
    #: Whether its inputs are a sequence-to-sequence model's answer, and not its prompt.
    reads_decoder: bool = False


@dataclass(frozen=True)
class Layer:
    """A transformer layer or, with no index, all the tensors outside the layers."""

    index: int | None
    shapes: dict[str, tuple[int, ...]]
    matrices: dict[str, Matrix]
    #: Its name in the live model.
    module: str = ""
    #: Tensors outside the job's `only`, which no method, scale or polish touches.
    left_out: frozenset[str] = frozenset()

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
    """The tensors that are merged: a language model, a backbone, or CLIP's vision tower."""

    family: Family
    architecture: str
    names: Names
    #: Of the merged model, to which every candidate is rounded.
    dtype: torch.dtype
    base_dtype: torch.dtype
    layers: tuple[Layer, ...]
    #: The tensors with a row for each token, and the base's number of rows.
    token_tables: dict[str, int]
    #: State that isn't trained, such as running statistics. The export takes the base's.
    buffers: tuple[str, ...] = ()
    #: Whether the output head is merged apart from embeddings that the base's config ties it to.
    unties: bool = False

    @property
    def generates(self) -> bool:
        return self.family in ("decoder", "seq2seq")

    @property
    def sees_images(self) -> bool:
        return self.family in ("vision", "clip")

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
        """The last MLP's output."""
        return [name for name, own in self.layers[-2].matrices.items() if own.role == "mlp_out"][-1]

    def load(self, base: Checkpoint, dtype: torch.dtype) -> Any:
        """A frozen live model. Load weights into it before use: the base's may not be there."""
        return load_model(base, self.family, dtype, self.unties)

    def read(self, checkpoint: Checkpoint, name: str, base: Checkpoint) -> torch.Tensor:
        """With the base's rows. A tensor that it never had (a pooler) is the base's."""
        if checkpoint.shape_of(name, self.names) is None:
            return base.tensor(name, self.names)
        tensor = checkpoint.tensor(name, self.names)
        if name not in self.token_tables:
            return tensor
        if len(tensor) < (rows := self.token_tables[name]):
            return torch.cat([tensor, base.tensor(name, self.names)[len(tensor) : rows]])
        return tensor[:rows]


def is_optional(name: str) -> bool:
    """Fine-tunes are often saved without these, since they don't use or don't train them."""
    return name.startswith(("pooler.", "visual_projection.")) or name.endswith(".mask_token")
