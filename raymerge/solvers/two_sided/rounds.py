"""The rounds of two-sided BMM: their rows, their steps, and what the store keeps of them.

A round measures moments near the present model, solves with them, and steps toward the solution.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from raymerge.config.values import ROLES, Grid, grid_value
from raymerge.models.layout.layers import Layer
from raymerge.storage.store.artifacts import Artifact, Store
from raymerge.training.distillation_data import DistillationData
from raymerge.training.held_out import held_out_rows

ROUND_ROWS = 128
#: The steps at which the held-out divergence is measured.
PROBED_STEPS = (0.0, 0.4, 0.8)
# Later steps of conjugate gradients mostly fit the noise in moments from so few rows.
SOLVER_STEPS = 4
#: The share of the held-out divergence that a round must remove for another to follow.
MIN_GAIN = 0.1


@dataclass(frozen=True)
class Iterate:
    """The merged task vector: the scaled anchor, or what the round with this `path` reached."""

    anchor: Artifact
    anchor_scale: float
    path: Artifact | None = None
    step: float = 0.0

    def anchor_delta(self, layer: Layer, name: str) -> torch.Tensor:
        scale = 1.0 if name in layer.left_out else self.anchor_scale
        return scale * self.anchor.read(layer.name, name)

    def delta(self, layer: Layer, name: str) -> torch.Tensor:
        if self.path is None or name not in layer.matrices:
            return self.anchor_delta(layer, name)
        read = partial(self.path.read, layer.name)
        if f"reached/{name}" in self.path.names(layer.name):
            return read(f"reached/{name}")
        # Release 0.1.0 stored both ends of the step.
        return read(f"start/{name}").lerp(read(f"solution/{name}"), self.step)

    def responses(self, layer: Layer) -> list[dict[str, torch.Tensor]]:
        """Read a layer's responses by calibration set and weight, if the round stored any."""
        if self.path is None or not layer.matrices:
            return []
        found: list[dict[str, torch.Tensor]] = []
        for key in sorted(self.path.names(layer.name)):
            if key.startswith("response/"):
                _, index, name = key.split("/")
                found += [{} for _ in range(len(found), int(index) + 1)]
                found[int(index)][name] = self.path.read(layer.name, key)
        return found


@dataclass(frozen=True)
class Round:
    distillation: DistillationData
    number: int
    is_last: bool
    #: None for dense moments.
    rank: int | None
    ridge: Grid
    #: Whether to add, for each teacher, the direction in which more weight on it would lead.
    with_responses: bool
    moment_artifacts: list[Artifact]
    path: Artifact
    response_rank: int | None = None

    @property
    def layers(self) -> list[Layer]:
        return [layer for layer in self.distillation.layout.layers if layer.matrices]

    @property
    def stored_moments(self) -> list[Artifact]:
        """The next round's probes come from compact moments, and the polish reads the last."""
        return self.moment_artifacts if self.rank or self.is_last else []

    @property
    def artifacts(self) -> list[Artifact]:
        return [*self.moment_artifacts, self.path]

    def is_stored(self) -> bool:
        wanted = (self.path, *self.stored_moments)
        return all(artifact.has(layer.name) for artifact in wanted for layer in self.layers)

    def ridge_of(self, layer: Layer, name: str) -> float:
        """Return a matrix's ridge in units of the mean eigenvalue of one `F ⊗ G`.

        A pooler takes the last matrix's.
        """
        if name in layer.left_out:
            return math.inf
        depth, role = self.distillation.layout.depth, layer.matrices[name].role or ROLES[-1]
        index = depth - 1 if layer.index is None else layer.index
        return grid_value(self.ridge, index, depth, role) / math.prod(layer.shapes[name])


def plan_rounds(
    distillation: DistillationData,
    store: Store,
    start: Iterate,
    count: int,
    rank: int | None,
    ridge: Grid,
    with_responses: bool,
    stops_early: bool = False,
    response_rank: int | None = None,
) -> list[Round]:
    inputs = (
        distillation.key,
        start.anchor.key,
        start.anchor_scale,
        count,
        rank,
        ridge,
        with_responses,
        *[MIN_GAIN] * (stops_early and count > 1),
        *[response_rank] * bool(response_rank and with_responses),
    )
    rounds: list[Round] = []
    for number in range(count):
        moments = [
            store.artifact("two-sided-moments", inputs, number, index)
            for index in range(len(distillation.calibration_sets))
        ]
        is_last, path = number == count - 1, store.artifact("solutions", inputs, number)
        responds = with_responses and is_last
        forms = rank, ridge, responds, moments, path, response_rank
        rounds.append(Round(distillation, number, is_last, *forms))
    return rounds


def round_rows(count: int, number: int) -> list[int]:
    """List a round's rows, which are fresh while there are any, so that errors average out."""
    usable = held_out_rows(count).start or 1
    return [(number * ROUND_ROWS + row) % usable for row in range(min(ROUND_ROWS, usable))]


def best_step(divergences: Sequence[float]) -> float:
    """Return the minimum of the parabola through the probed steps, between 0 and 1."""
    at_start, middle, far = divergences
    bend = at_start - 2 * middle + far
    if not math.isfinite(bend) or bend <= 0:
        return min(zip(divergences, PROBED_STEPS, strict=True))[1]
    minimum = PROBED_STEPS[1] * (1 + (at_start - far) / (2 * bend))
    return round(min(max(minimum, 0.0), 1.0), 2)


def gain_at(step: float, divergences: Sequence[float]) -> float:
    """Return the share of the divergence that a step removes, by the same parabola."""
    if not all(map(math.isfinite, divergences)) or divergences[0] <= 0:
        return 0.0
    return 1 - float(np.polyval(np.polyfit(PROBED_STEPS, divergences, 2), step)) / divergences[0]
