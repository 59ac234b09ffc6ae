"""Marking the tensors that lie outside the part of the model that a job merges."""

from dataclasses import replace

from raymerge.config.anchor import Only
from raymerge.errors import RaymergeError
from raymerge.models.layout import Layer, Layout


def restricted(layout: Layout, only: Only) -> Layout:
    for index in only.layers or ():
        if not -layout.depth <= index < layout.depth:
            raise RaymergeError(f"there is no layer {index}. Use 0 to {layout.depth - 1}.")
    chosen = {index % layout.depth for index in only.layers or range(layout.depth)}

    def is_merged(layer: Layer, name: str) -> bool:
        if only.components is None:
            return layer.index in chosen or not only.layers
        component = component_of(layer, name)
        is_asked = component in only.components or component.partition("_")[0] in only.components
        return is_asked and (layer.index is None or layer.index in chosen)

    layers = tuple(
        replace(layer, left_out=frozenset(n for n in layer.shapes if not is_merged(layer, n)))
        for layer in layout.layers
    )
    return replace(layout, layers=layers)


def component_of(layer: Layer, name: str) -> str:
    """Name a tensor's component. A bias belongs with its matrix."""
    if layer.index is None:
        return "embeddings"
    matrix = layer.matrices.get(f"{name.rpartition('.')[0]}.weight")
    return matrix.role if matrix and matrix.role else "norms"
