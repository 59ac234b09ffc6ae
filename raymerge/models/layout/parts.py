"""Marking the tensors that lie outside the part of the model that a job merges."""

from dataclasses import replace

from raymerge.config.anchor import Only
from raymerge.errors import RaymergeError
from raymerge.models.layout.layers import Layer, Layout
from raymerge.models.layout.routed_experts import is_routed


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
        replace(layer, left_out=rest, frozen=rest if only.rest == "base" else frozenset())
        for layer in layout.layers
        for rest in [frozenset(name for name in layer.shapes if not is_merged(layer, name))]
    )
    return replace(layout, layers=layers)


def as_adapter(layout: Layout) -> Layout:
    """Return a layout that keeps at the base's value every tensor that LoRA can't change."""
    layers = tuple(
        replace(layer, left_out=layer.left_out | rest, frozen=layer.frozen | rest)
        for layer in layout.layers
        for rest in [frozenset(layer.shapes.keys() - adapted(layer))]
    )
    return replace(layout, layers=layers)


def adapted(layer: Layer) -> list[str]:
    """Name the matrices that an exported adapter changes."""
    return [name for name in layer.solved if not is_routed(name)]


def component_of(layer: Layer, name: str) -> str:
    """Name a tensor's component. A bias belongs with its matrix."""
    if layer.index is None:
        return "embeddings"
    matrix = layer.matrices.get(f"{name.rpartition('.')[0]}.weight")
    return matrix.role if matrix and matrix.role else "norms"
