"""The hyperparameters that name one merged model."""

from dataclasses import dataclass

from raymerge.job import ROLES, Grid, Role


@dataclass(frozen=True)
class Solve:
    """BMM's outer level. `mix` is the share of activation Grams when both kinds are there."""

    ridge: Grid
    scale: Grid
    mix: float


@dataclass(frozen=True)
class Candidate:
    """With no `solve`, the anchor itself."""

    anchor_scale: float
    solve: Solve | None = None


def grid_value(grid: Grid, layer: int, depth: int, role: Role) -> float:
    """The grid has a row for each of its equal, consecutive blocks of layers."""
    return grid[layer * len(grid) // depth][ROLES.index(role)]
