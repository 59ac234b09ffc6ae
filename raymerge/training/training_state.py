"""The polish's checkpoints, which any number of workers can write and any other number read."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import torch

from raymerge.storage.store.artifacts import Artifact
from raymerge.training.group import Group
from raymerge.training.held_out import BestStep
from raymerge.training.parallel import assign, laid_like, whole
from raymerge.training.schedule import Revisions
from raymerge.training.step_size import StepSize


@dataclass(frozen=True)
class History:
    """What the polish has learnt from its losses so far."""

    #: None if the rates are fixed.
    size: StepSize | None = None
    #: None unless the held-out rows choose the step.
    best: BestStep | None = None
    #: The number of workers that saved the best step.
    best_parts: int = 0

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        best = record["best"] and BestStep(**record["best"])
        return cls(StepSize(**record["size"]), best, record["best_parts"])

    def to_record(self) -> dict[str, Any]:
        return asdict(self)

    def saved_best(self, artifact: Artifact) -> "SavedStep":
        """Return the best step's checkpoint, which has no files if that is the start."""
        return SavedStep(artifact, self.best.step if self.best else 0, self.best_parts)


@dataclass(frozen=True)
class SavedStep:
    """The trained weights and the optimisers' state after a step, in a file for each worker."""

    artifact: Artifact
    step: int
    parts: int
    revisions: Revisions = ()
    history: History = field(default_factory=History)

    @property
    def files(self) -> list[str]:
        return [f"step-{self.step}-part-{rank}-of-{self.parts}" for rank in range(self.parts)]

    @property
    def needed_files(self) -> set[str]:
        return {*self.files, *self.history.saved_best(self.artifact).files}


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

    def restore(self, saved: SavedStep, group: Group) -> None:
        for file in saved.files:
            for key in sorted(saved.artifact.names(file)):
                kind, _, name = key.partition("/")
                weight = self._weights[name]
                if kind == "weight":
                    assign(self._weights.__getitem__, [(name, saved.artifact.read(file, key))])
                elif weight in self._stepping:
                    value = laid_like(saved.artifact.read(file, key).clone(), weight)
                    self._stepping[weight][0].state[weight][kind] = value
        # Once every member has read them, since a node's members share its copies.
        group.gather(None)
        for file in saved.files:
            saved.artifact.drop_copy(file)
