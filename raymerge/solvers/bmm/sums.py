"""BMM's stored sums, and the Grams and residuals that a shared layer takes from them."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from raymerge.methods.assembly.solution import LayerInputs, Solution
from raymerge.models.layout.layers import Layer
from raymerge.solvers.bmm import spectrum
from raymerge.storage.store.artifacts import Artifact


def gram_name(layer: Layer, name: str, kind: str) -> str:
    """Name a matrix's Gram. Matrices that read one input share an activation Gram."""
    return layer.matrices[name].source if kind == "activations" else name


@dataclass(frozen=True)
class StoredSums(Solution):
    #: By kind of statistics.
    artifacts: dict[str, Artifact]
    #: Whether each Gram is shared as its eigenvectors, and the residuals in their basis.
    decomposes: bool

    def key(self, others: list[str]) -> list[str]:
        return [*(x.key for x in self.artifacts.values()), *others, *["eigen"] * self.decomposes]

    def arrays(self, inputs: LayerInputs) -> dict[Hashable, np.ndarray]:
        """Return the Grams, and the residuals `R = Σ U_t G_t − U_a G`."""
        layer, device, found = inputs.layer, inputs.device, dict[Hashable, np.ndarray]()
        for kind, artifact in self.artifacts.items():
            read = partial(artifact.read, layer.name)
            for shared in dict.fromkeys(gram_name(layer, name, kind) for name in layer.solved):
                stored = read(f"gram/{shared}")
                gram = stored.to(device)
                if self.decomposes:
                    values, vectors = spectrum.decompose(gram)
                    found["eigenvalues", shared] = values.cpu().numpy()
                    stored = (vectors.half() if inputs.narrows else vectors).cpu()
                found["gram", kind, shared] = stored.numpy()
                for name in (x for x in layer.solved if gram_name(layer, x, kind) == shared):
                    cross, start = read(f"cross/{name}").to(device), inputs.anchor[name].to(device)
                    residual = torch.addmm(cross, start, gram, alpha=-inputs.anchor_scale)
                    found["residual", kind, name] = (
                        inputs.packed(spectrum.rotated(residual, values, vectors))
                        if self.decomposes
                        else residual.cpu().numpy()
                    )
        return found
