"""What assembly needs of one layer, as NumPy arrays, which Ray shares without a copy."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from raymerge.models.layout.layers import Layer

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class LayerArrays:
    """`base` has its stored type. Task vectors are float32, unless they are narrowed."""

    base: Arrays
    #: Task vectors before their scale, by anchor. What follows is for one, at `anchor_scale`.
    anchors: dict[str, Arrays]
    anchor_scale: float | None = None
    #: By kind of statistics, then by name.
    grams: dict[str, Arrays] = field(default_factory=dict)
    residuals: dict[str, Arrays] = field(default_factory=dict)
    #: The two-sided solution, and its response to each teacher's weight.
    solution: Arrays = field(default_factory=dict)
    responses: list[Arrays] = field(default_factory=list)
    #: Where these are given, `grams` has the eigenvectors, and the residuals are rotated.
    eigenvalues: Arrays = field(default_factory=dict)
    #: The anchor's own weights, where its task vector is narrowed and so wouldn't give them.
    finished: Arrays = field(default_factory=dict)
    #: The task vector of the polished solution, for every tensor that the polish may train.
    polished: Arrays = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for arrays in self._all() for array in arrays.values())

    def _all(self) -> Iterator[Arrays]:
        yield from (self.base, self.solution, self.eigenvalues, self.finished, self.polished)
        yield from self.responses
        for by_key in (self.anchors, self.grams, self.residuals):
            yield from by_key.values()


def gram_name(layer: Layer, name: str, kind: str) -> str:
    """Name a matrix's Gram. Matrices that read one input share an activation Gram."""
    return layer.matrices[name].source if kind == "activations" else name
