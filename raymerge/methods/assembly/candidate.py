"""The hyperparameters that name one merged model."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from raymerge.methods.assembly.solution import Correction
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.layout.layers import Layer, Layout
from raymerge.tasks.plan import Plan

if TYPE_CHECKING:
    from raymerge.methods.assembly.anchors import AnchorBuilder


@dataclass(frozen=True)
class Setting:
    """Names one tensor: the base's, plus `scale` times the corrected task vector of the anchor."""

    anchor: str
    anchor_scale: float
    scale: float = 1.0
    correction: Correction | None = None

    @property
    def is_anchor(self) -> bool:
        return self.scale == 1 and self.correction is None


class Params(ABC):
    """The hyperparameters of what a solver does to the anchor."""

    def setting(
        self, anchor: Setting, layout: Layout, layer: Layer, name: str, is_polished: bool
    ) -> Setting:
        """Return a tensor's setting, given the anchor's."""
        return anchor

    def task_vectors(self) -> "AnchorBuilder | None":
        """Return what merges the experts anew, if the shared anchor has no part in this model."""
        return None

    @abstractmethod
    def to_key(self) -> dict[str, Any]:
        """Return the fields that store keys hash."""

    @abstractmethod
    def to_recipe(self, plan: Plan, anchor: dict[str, Any]) -> dict[str, Any]:
        """Return the `method` of a job that makes this model from `anchor`."""


@dataclass(frozen=True)
class Candidate:
    """An anchor at a scale, and any change that a solver makes to it."""

    anchor: str
    anchor_scale: float
    change: Params | None = None
    #: Whether the change is made to the polished solution.
    is_polished: bool = False

    def setting(self, layout: Layout, layer: Layer, name: str) -> Setting:
        if name in layer.left_out:
            return Setting(self.anchor, 1.0)
        anchor = Setting(self.anchor, self.anchor_scale)
        if self.change is None or name in layout.token_tables:
            return anchor
        return self.change.setting(anchor, layout, layer, name, self.is_polished)

    def to_key(self) -> dict[str, Any]:
        change = self.change and self.change.to_key()
        return {"anchor": self.anchor, "anchor_scale": self.anchor_scale, "change": change}


Model = Candidate | Checkpoint
