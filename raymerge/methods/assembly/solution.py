"""The interfaces by which a solver's results reach a candidate's weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np
import torch

from raymerge.config.method import Method
from raymerge.methods.assembly.layer_arrays import LayerArrays
from raymerge.methods.assembly.narrowing import narrowed
from raymerge.methods.assembly.transfer import as_array
from raymerge.methods.linalg.factor_cache import FactorCache
from raymerge.models.layout.layers import Layer
from raymerge.training.trained_parameters import Whiteners

Rows = slice | EllipsisType
#: Changes some rows of the anchor's scaled task vector in place, given which rows they are.
Update = Callable[[torch.Tensor, Rows], object]


@dataclass(frozen=True)
class LayerInputs:
    """One layer of the chosen anchor, from which a solution makes its own arrays."""

    layer: Layer
    #: The anchor's task vectors, before `anchor_scale`.
    anchor: Mapping[str, torch.Tensor]
    anchor_scale: float
    narrows: bool
    device: torch.device

    def packed(self, delta: torch.Tensor) -> np.ndarray:
        """Return a task vector as an array, which is float16 if the layers are narrowed."""
        return as_array(narrowed(delta.to(self.device)).cpu() if self.narrows else delta.cpu())


class Whitening(NamedTuple):
    #: What the store's key of the polish hashes for it.
    key: str
    whiteners: Whiteners


class Solution(ABC):
    """What a solver's stages have left in the store. It is sent to workers, so it is small."""

    @abstractmethod
    def arrays(self, inputs: LayerInputs) -> Mapping[Hashable, np.ndarray]:
        """Return what the solver adds to a shared layer."""

    @abstractmethod
    def key(self, others: list[str]) -> list[str]:
        """Return what tells these weights from another solution's, together with `others`."""

    def as_run(self, method: Method) -> Method:
        """Return the method with any option that only running it has settled, for a recipe."""
        return method

    def input_gram(self, layer: Layer, name: str, device: torch.device) -> torch.Tensor | None:
        """Return the second moment of a matrix's inputs, if the solver has measured it."""
        return None

    def whitening(self) -> Whitening | None:
        """Return what preconditions the polish's steps, or None to leave them to Adam."""
        return None


@dataclass(frozen=True)
class TensorLoader:
    """Brings the arrays of one tensor to the device, where they stay while there is room."""

    layer: Layer
    name: str
    arrays: LayerArrays
    #: Uploads an array, unless the device still has the one with that key.
    bring: Callable[[Hashable, np.ndarray], torch.Tensor]
    device: torch.device
    factors: FactorCache
    #: Lasts for one candidate, so that its tensors can share what they upload.
    memo: dict[Hashable, Any]

    def solved(self, *key: Hashable) -> torch.Tensor:
        return self.bring(("solved", key), self.arrays.solved[key])


class Correction(ABC):
    """What a solver does to one tensor. Equal corrections give equal tensors."""

    @abstractmethod
    def fetch(self, loader: TensorLoader) -> Callable[[], Update]:
        """Upload what is needed, and return a function that does the arithmetic on it.

        This runs on another thread, while the device computes the tensor before.
        """
