"""The polish's checkpoints, which any number of workers can write and any other number read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from raymerge.storage.store.artifacts import Artifact
from raymerge.training.group import Group
from raymerge.training.parallel import assign, laid_like, whole
from raymerge.training.schedule import Revisions


@dataclass(frozen=True)
class SavedStep:
    """The trained weights and the optimisers' state after a step, in a file for each worker."""

    artifact: Artifact
    step: int
    parts: int
    revisions: Revisions = ()

    @property
    def files(self) -> list[str]:
        return [f"step-{self.step}-part-{rank}-of-{self.parts}" for rank in range(self.parts)]


class TrainingState:
    def __init__(
        self, weights: Mapping[str, torch.Tensor], optimizers: Sequence[torch.optim.Optimizer]
    ) -> None:
        self._weights = weights
        #: By weight, the optimiser that steps it on this worker, and whether only on this one.
        self._stepping = {
            weight: (local, local is not optimizer)
            for optimizer in optimizers
            for local in [getattr(optimizer, "optim", optimizer)]
            for group in local.param_groups
            for weight in group["params"]
        }

    def save(self, saved: SavedStep, group: Group) -> None:
        held = {}
        for number, (name, weight) in enumerate(self._weights.items()):
            is_turn = number % group.size == group.rank
            parts = [(f"weight/{name}", weight, is_turn)]
            if weight in self._stepping:
                optimizer, is_alone = self._stepping[weight]
                state = sorted(optimizer.state.get(weight, {}).items())
                parts += [(f"{key}/{name}", value, is_turn or is_alone) for key, value in state]
            for key, tensor, is_ours in parts:
                gathered = whole(tensor)
                if is_ours:
                    held[key] = gathered.cpu()
        saved.artifact.write(file := saved.files[group.rank], held)
        saved.artifact.drop_copy(file)

    def restore(self, saved: SavedStep) -> None:
        for file in saved.files:
            for key in sorted(saved.artifact.names(file)):
                kind, _, name = key.partition("/")
                weight = self._weights[name]
                if kind == "weight":
                    assign(self._weights.__getitem__, [(name, saved.artifact.read(file, key))])
                elif weight in self._stepping:
                    value = laid_like(saved.artifact.read(file, key).clone(), weight)
                    self._stepping[weight][0].state[weight][kind] = value
