"""Averages the experts' heads into one, for a base that has no such head."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from transformers import PretrainedConfig

from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.checkpoints.names import Names
from raymerge.models.checkpoints.weight_files import Shape
from raymerge.models.heads.task_heads import has_head, head_kind, labels_of


@dataclass(frozen=True, kw_only=True)
class MeanHead(Checkpoint):
    """The plain mean of heads, since without the base's there are no task vectors to merge."""

    heads: tuple[Checkpoint, ...]

    @cached_property
    def config(self) -> PretrainedConfig:
        return self.heads[-1].config

    def shape_of(self, name: str, names: Names) -> Shape | None:
        shapes = {head.shape_of(name, names) for head in self.heads}
        return shapes.pop() if len(shapes) == 1 else None

    def tensor(self, name: str, names: Names) -> torch.Tensor:
        tensors = [head.tensor(name, names) for head in self.heads]
        return torch.stack([each.float() for each in tensors]).mean(dim=0).to(tensors[-1].dtype)


def mean_head(experts: Sequence[Checkpoint]) -> MeanHead | None:
    """Return the mean of the experts' heads, or None unless they all predict the same things."""
    if not experts or not all(map(has_head, experts)):
        return None
    forms = {(head_kind(x), *(labels_of(x) if len(labels_of(x)) > 1 else ())) for x in experts}
    last = experts[-1]
    return (
        MeanHead(last.folder, None, last.trusted, heads=tuple(experts)) if len(forms) == 1 else None
    )
