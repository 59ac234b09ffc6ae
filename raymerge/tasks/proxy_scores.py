"""Proxy scores: smooth measures, from 0 to 1, of how close a prediction is to the expert's."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean

import torch

from raymerge.tasks.example import Example, Prediction


def token_probability(log_likelihood: float, count: int) -> float:
    """Return the tokens' geometric mean probability, which is the inverse of the perplexity."""
    return 0.0 if math.isnan(log_likelihood) else math.exp(min(log_likelihood / max(count, 1), 0))


def class_proxy_score(given: Sequence[float], expert: Sequence[float]) -> float:
    """Return one less half the squared distance between two distributions, given as logs.

    `exp(−KL)` would forgive confident mistakes, and so reward a larger scale past its best.
    """
    distance = math.dist(list(map(math.exp, given)), list(map(math.exp, expert)))
    return _bounded(1 - distance**2 / 2)


def several_proxy_score(squared_distances: Iterable[float]) -> float:
    """Score a row that has several predictions, so that one that is far off counts in full."""
    return _bounded(math.exp(-sum(squared_distances)))


def value_proxy_score(given: float, expert: float, spread: float) -> float:
    """Compare two regressors' answers. `spread` is the standard deviation of the expert's."""
    return _bounded(math.exp(-(min(abs(given - expert) / (spread or 1), 30) ** 2) / 2))


def answer_proxy_score(token_log_probabilities: Sequence[float]) -> float:
    """Return the geometric mean probability of the expected answer's tokens."""
    return _bounded(math.exp(min(fmean(token_log_probabilities or [0.0]), 0)))


def loglikelihood_proxy_score(example: Example, given: Prediction, expert: Prediction) -> float:
    """Compare several continuations as classes, or score a single one by its likelihood."""
    requests = example.loglikelihood_requests
    if len(requests) == 1:
        return _bounded(token_probability(given.loglikelihoods[0][0], requests[0].scored))
    totals = [[total for total, _ in side.loglikelihoods] for side in (given, expert)]
    return class_proxy_score(*torch.tensor(totals).log_softmax(dim=1).tolist())


def _bounded(value: float) -> float:
    return 0.0 if math.isnan(value) else round(max(value, 0.0), 4)
