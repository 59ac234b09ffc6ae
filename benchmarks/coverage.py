"""How often the 95% intervals of metrics that aren't means hold the true value, by simulation.

python -m benchmarks.coverage
"""

import argparse
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from raymerge.tasks.metrics.auroc import Auroc
from raymerge.tasks.metrics.confusion import Confusion, ConfusionMetric
from raymerge.tasks.metrics.correlation import Correlation
from raymerge.tasks.metrics.metric import Metric, padded_error

#: Given a generator and a count, the rows' statistics under a better model and a worse one.
Draw = Callable[[np.random.Generator, int], list[list[Any]]]
_POPULATION, _REACH = 100_000, 1.96


def _two_models(rng: np.random.Generator, signal: np.ndarray) -> list[np.ndarray]:
    """Add noise that the two models mostly share, as a merge and its expert do."""
    shared = signal + rng.normal(size=signal.shape)
    return [shared + size * rng.normal(size=signal.shape) for size in (0.3, 0.7)]


def classes(shares: Sequence[float], form: str) -> Draw:
    def draw(rng: np.random.Generator, count: int) -> list[list[Any]]:
        labels = rng.choice(len(shares), count, p=shares)
        found: list[list[Any]] = []
        for logits in _two_models(rng, 2.5 * np.eye(len(shares))[labels] + np.log(shares) / 2):
            pairs = zip(labels.tolist(), logits.argmax(axis=1).tolist(), strict=True)
            kept = [[[x] if form == "all" or x else [] for x in pair] for pair in pairs]
            rows = [Confusion.of(expected, predicted) for expected, predicted in kept]
            found.append(list(zip(labels, logits, strict=True)) if form == "logits" else rows)
        return found

    return draw


def sets(rng: np.random.Generator, count: int) -> list[list[Any]]:
    """Draw several items a row, whose errors go together, as a sentence's entities do."""
    labels = rng.random((count, 8)) < 0.2
    signal = (labels - 0.5) * rng.uniform(1, 5, (count, 1))
    return [
        [Confusion.of(np.flatnonzero(a).tolist(), np.flatnonzero(b).tolist()) for a, b in rows]
        for logits in _two_models(rng, signal)
        for rows in [zip(labels, logits > 0, strict=True)]
    ]


def numbers(rng: np.random.Generator, count: int) -> list[list[Any]]:
    labels = rng.integers(0, 6, count).astype(float)
    return [list(zip(labels, x, strict=True)) for x in _two_models(rng, labels)]


_RARE, _FIVE = (0.87, 0.13), (0.4, 0.3, 0.15, 0.1, 0.05)
CASES: dict[str, tuple[Metric, Draw]] = {
    "f1": (ConfusionMetric("f1"), classes(_RARE, "positive")),
    "macro-f1": (ConfusionMetric("macro-f1"), classes(_FIVE, "all")),
    "balanced-accuracy": (ConfusionMetric("balanced-accuracy"), classes(_FIVE, "all")),
    "mcc": (ConfusionMetric("mcc"), classes(_RARE, "all")),
    "auroc": (Auroc(), classes(_RARE, "logits")),
    "micro-f1": (ConfusionMetric("micro-f1"), sets),
    "pearson": (Correlation(by_rank=False), numbers),
    "spearman": (Correlation(by_rank=True), numbers),
}


def coverage(name: str, rows: int, repeats: int, population: int = _POPULATION) -> np.ndarray:
    """Return the shares of intervals that hold a model's score, and two models' difference."""
    (metric, draw), rng = CASES[name], np.random.default_rng(0)

    def scores(count: int) -> list[list[float]]:
        better, worse = map(metric.row_scores, draw(rng, count))
        return [worse, np.subtract(better, worse).tolist()]

    truths = list(map(fmean, scores(population)))
    held = [
        [
            abs(fmean(found) - truth) <= _REACH * padded_error(found)
            for found, truth in zip(scores(rows), truths, strict=True)
        ]
        for _ in range(repeats)
    ]
    return np.asarray(np.mean(held, axis=0))


def main() -> None:
    parser = argparse.ArgumentParser(description="Simulate the intervals of each metric.")
    parser.add_argument("--rows", type=int, nargs="+", default=[128, 512])
    parser.add_argument("--repeats", type=int, default=1000)
    options = parser.parse_args()
    for name in CASES:
        shares = (x for rows in options.rows for x in coverage(name, rows, options.repeats))
        print(f"| `{name}` | {' | '.join(f'{100 * share:.1f}' for share in shares)} |", flush=True)


if __name__ == "__main__":
    main()
