"""The mean of the rows' token probabilities, with the perplexity reported beside it."""

from collections.abc import Sequence
from statistics import geometric_mean

from raymerge.tasks.metrics.metric import Metric

# JSON has no infinity, which the perplexity of a broken model would be.
_MIN_PROBABILITY = 1e-30


class TokenProbability(Metric):
    def extras(self, row_scores: Sequence[float]) -> dict[str, float]:
        return {"perplexity": 1 / geometric_mean(max(p, _MIN_PROBABILITY) for p in row_scores)}
