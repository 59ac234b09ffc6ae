"""What assembly needs of one layer, as NumPy arrays, which Ray shares without a copy."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

import numpy as np

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class LayerArrays:
    """`base` has its stored type. Task vectors are float32, unless they are narrowed."""

    base: Arrays
    #: Task vectors before their scale, by anchor. What follows is for one, at `anchor_scale`.
    anchors: dict[str, Arrays]
    anchor_scale: float | None = None
    #: A solver's own arrays, under keys that no other layer has.
    solved: Mapping[Hashable, np.ndarray] = field(default_factory=dict)
    #: The anchor's own weights, where its task vector is narrowed and so wouldn't give them.
    finished: Arrays = field(default_factory=dict)
    #: The task vector of the polished model, for every tensor that the polish may train.
    polished: Arrays = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        named = self.base, self.finished, self.polished, *self.anchors.values()
        arrays = [*self.solved.values(), *(array for each in named for array in each.values())]
        return sum(array.nbytes for array in arrays)
