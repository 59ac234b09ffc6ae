"""Which hyperparameters the first rung's scores depend on. Every trial was scored on its rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from scipy import stats

from raymerge.searching.journal import Trial

MIN_TRIALS = 8
_CHANCE = 0.05


@dataclass(frozen=True)
class Influence:
    name: str
    #: Of the variance in the scores' ranks, less what a curve would explain by chance.
    share: float
    #: Whether chance is unlikely to give that much to any of the hyperparameters.
    is_clear: bool
    #: Each trial's value and score.
    points: list[tuple[float, float]]


def influences(trials: Sequence[Trial]) -> list[Influence]:
    """Rank the hyperparameters by their influence on the score.

    A parabola is fitted in each one alone, and to ranks, so that neither a log scale nor one ruined
    model decides the outcome.
    """
    scored = [trial for trial in trials if trial.rungs]
    scores = [fmean(map(fmean, trial.rungs[0].row_scores.values())) for trial in scored]
    if len(scored) < MIN_TRIALS or len(set(scores)) == 1:
        return []
    found, names = [], scored[0].point
    for name in names:
        values = [trial.point[name] for trial in scored]
        if degree := min(2, len(set(values)) - 1):
            share, chance = _explained(stats.rankdata(values), stats.rankdata(scores), degree)
            points = list(zip(values, scores, strict=True))
            found.append(Influence(name, share, chance * len(names) < _CHANCE, points))
    return sorted(found, key=lambda influence: -influence.share)


def _explained(x: np.ndarray, y: np.ndarray, degree: int) -> tuple[float, float]:
    """Return the adjusted R² and the F-test's p-value."""
    left = max(np.var(y - np.polynomial.Polynomial.fit(x, y, degree)(x)) / np.var(y), 1e-12)
    freedom = len(y) - degree - 1
    chance = stats.f.sf((1 - left) / degree / (left / freedom), degree, freedom)
    return max(0.0, float(1 - left * (len(y) - 1) / freedom)), float(chance)
