"""How far the teachers have moved each tensor, which sets the polish's full learning rates."""

from collections.abc import Callable, Mapping

import torch

from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.training.distillation_data import DistillationData
from raymerge.training.group import Group

ChangeSizes = Callable[[DistillationData, Group], Mapping[str, float]]


def change_sizes(data: DistillationData, group: Group) -> dict[str, float]:
    """Return the root mean square of the changes to each changed tensor, less the vocabulary."""
    layout, sizes = data.layout, {}

    def read(checkpoint: Checkpoint, name: str) -> torch.Tensor:
        return layout.read(checkpoint, name, data.base).to(data.settings.device).float()

    teachers = [each.teacher for each in data.calibration_sets]
    for layer in group.owned(layout.layers):
        fixed = {*layout.token_tables, *layout.moved_buffers, *layer.left_out}
        for name in layer.shapes.keys() - fixed:
            base = read(data.base, name)
            squares = {x: (read(x, name) - base).square().mean() for x in set(teachers)}
            if changed := [squares[teacher] for teacher in teachers if squares[teacher] > 0]:
                sizes[name] = float(torch.stack(changed).mean().sqrt())
    sizes = {name: size for theirs in group.gather(sizes) for name, size in theirs.items()}
    return {name: sizes[name] for name in layout.shapes if name in sizes}
