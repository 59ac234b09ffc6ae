"""The hyperparameters that name one merged model."""

from dataclasses import dataclass

from raymerge.job_values import Grid


@dataclass(frozen=True)
class Solve:
    """BMM's outer level. `mix` is the share of activation Grams when both kinds are there."""

    ridge: Grid
    scale: Grid
    mix: float


@dataclass(frozen=True)
class Draw(Solve):
    """That solve, with the last MLP output matrix drawn from its posterior."""

    beta: float
    seed: int


@dataclass(frozen=True)
class Blend:
    """Near the two-sided solution `U`: `scale·(U_a + reach·(U − U_a) + Σ emphasis_t·D_t)`."""

    scale: Grid
    reach: Grid
    #: One for each lesson.
    emphasis: tuple[float, ...]


@dataclass(frozen=True)
class Candidate:
    """With no `change`, the anchor itself."""

    anchor: str
    anchor_scale: float
    change: Solve | Blend | None = None
