"""The hyperparameters that name one merged model."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.layout.layers import Layer, Layout
from raymerge.tasks.plan import Plan

if TYPE_CHECKING:
    from raymerge.methods.assembly.anchors import AnchorBuilder


@dataclass(frozen=True)
class Setting:
    """All that decides one tensor's value."""

    anchor: str
    anchor_scale: float
    ridge: float = math.inf
    scale: float = 1.0
    mix: float = 0.0
    reach: float = 0.0
    emphasis: tuple[float, ...] = ()
    #: The posterior's precision, and the seed of a draw from it.
    draw: tuple[float, int] | None = None
    #: Whether the polished model takes the solution's place.
    is_polished: bool = False

    @property
    def is_anchor(self) -> bool:
        is_solved = math.isfinite(self.ridge) or self.reach or any(self.emphasis)
        return self.scale == 1 and not is_solved


class Params(ABC):
    """What a solver does to the anchor."""

    #: Whether the weights depend on the rounds' solution, and not on BMM's sums.
    uses_rounds: ClassVar[bool] = False

    def setting(self, anchor: Setting, layout: Layout, layer: Layer, name: str) -> Setting:
        """Return a linear weight's setting, given the anchor's."""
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
        if name not in layer.matrices:
            return replace(anchor, reach=1.0, is_polished=True) if self.is_polished else anchor
        return self.change.setting(
            replace(anchor, is_polished=self.is_polished), layout, layer, name
        )

    def to_key(self) -> dict[str, Any]:
        change = self.change and self.change.to_key()
        return {"anchor": self.anchor, "anchor_scale": self.anchor_scale, "change": change}


Model = Candidate | Checkpoint
