"""What the user wants to be high: one number from the row scores of all tasks."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean, pvariance
from typing import Any

from raymerge.config.job import Job
from raymerge.evaluation.row_metrics import LENGTH, RowMetrics
from raymerge.tasks.kinds import kind_of
from raymerge.tasks.metrics.metric import RowScores
from raymerge.tasks.task import task_shares

Scores = dict[str, float]

# A classifier's proxy score predicts its mean on new rows better than its row scores do.
# It knows nothing of floors or of which task is worst, so those leave more to the row scores.
_PROXY_SHARE, _PROXY_SHARE_OF_A_CLASSIFIERS_MEAN = 0.5, 0.9
# Steeper than any task's share of a mean, so that no gain elsewhere pays for a broken floor.
_FLOOR_SLOPE = 2.0
# A ratio to a reference that scores next to nothing would swamp the other tasks.
_MIN_REFERENCE = 0.05
_NUDGE = 1e-6


class Objective:
    """`references` are the validation row scores of each task's expert, or else of the base.

    They are in the order of the rungs, as are the row scores that the methods here are given.
    """

    def __init__(self, job: Job, references: RowScores | None = None) -> None:
        self._tasks, self.name = job.tasks, job.objective.name
        self.metrics = {task.name: kind_of(task).metric(task) for task in job.tasks}
        self._references = references or {}
        self._reference_scores = {name: fmean(rows) for name, rows in self._references.items()}
        self._floors = {
            task.name: floor * self._reference_scores[task.name]
            for task in job.tasks
            if task.name in self._references and (floor := job.floor_of(task))
        }
        is_mean = self.name != "worst" and not self._floors
        classifies = all(kind_of(task).classifies for task in job.tasks)
        #: How much of what steers the search is the proxy score.
        self.proxy_share = (
            _PROXY_SHARE_OF_A_CLASSIFIERS_MEAN if is_mean and classifies else _PROXY_SHARE
        )

    def shares(self, names: Iterable[str]) -> Scores:
        present = set(names)
        return task_shares([task for task in self._tasks if task.name in present])

    def mean(self, row_scores: RowScores) -> float:
        return sum(
            share * fmean(row_scores[name]) for name, share in self.shares(row_scores).items()
        )

    def value(self, row_scores: RowScores, skipped: Mapping[str, int] | None = None) -> float:
        """Return the objective, less a penalty for broken floors. `skipped` rows precede these."""
        return self._value(self._estimates(row_scores, skipped or {}))

    def standing(self, row_metrics: RowMetrics, skipped: Mapping[str, int] | None = None) -> float:
        """Return what ranks models on a few rows. It compares only models on the same rows."""
        value = self.value(row_metrics.row_scores, skipped)
        if not row_metrics.proxy_score:
            return value
        return value + self.proxy_share * (self.proxy_score(row_metrics) - value)

    def proxy_score(self, row_metrics: RowMetrics) -> float:
        charge = self._charge({name: fmean(x) for name, x in row_metrics.row_scores.items()})
        if self.name == "worst":
            return charge + min(map(fmean, row_metrics.proxy_score.values()), default=0.0)
        return charge + self.mean(row_metrics.proxy_score)

    def broken_floors(self, row_scores: RowScores) -> list[str]:
        scores = self._estimates(row_scores, {})
        return [name for name, floor in self._floors.items() if scores[name] < floor - 1e-9]

    def lagging(self, row_scores: RowScores) -> list[str]:
        """List the tasks under their floors or, with none, the one that `worst` is held to."""
        if (broken := self.broken_floors(row_scores)) or self.name != "worst":
            return broken
        slopes = self.slopes(row_scores)
        return [max(self.shares(row_scores), key=slopes.__getitem__)]

    def slopes(self, row_scores: RowScores) -> Scores:
        """Return how far the objective moves with each task's score."""
        scores = self._estimates(row_scores, {})
        value = self._value(scores)
        return {
            name: (value - self._value(scores | {name: score - _NUDGE})) / _NUDGE
            for name, score in scores.items()
        }

    def paired_error(self, first: RowScores, second: RowScores) -> float:
        """Return the standard error of the difference between two models' objectives."""
        slopes = self.slopes(first), self.slopes(second)
        variance = 0.0
        for name, row_scores in first.items():
            differences = [a - b for a, b in zip(row_scores, second[name], strict=True)]
            slope = max(each[name] for each in slopes)
            variance += slope**2 * pvariance(differences) / len(differences)
        return math.sqrt(variance)

    def summary(self, row_scores: RowScores) -> dict[str, Any]:
        """Return one split's entry in result.json."""
        if not row_scores:
            return {}
        names = self.shares(row_scores)
        extras: dict[str, Scores] = defaultdict(dict)
        for name in names:
            for figure, value in self.metrics[name].extras(row_scores[name]).items():
                extras[figure][name] = value
        return {
            **extras,
            "mean": self.mean(row_scores),
            "tasks": {name: fmean(row_scores[name]) for name in names},
            "rows": {name: len(row_scores[name]) for name in names},
        }

    def _estimates(self, row_scores: RowScores, skipped: Mapping[str, int]) -> Scores:
        """Estimate each task's score on all rows, by its difference from the reference on these."""
        scores = {name: fmean(rows) for name, rows in row_scores.items()}
        for name in scores.keys() & self._references.keys():
            start = skipped.get(name, 0)
            same_rows = self._references[name][start : start + len(row_scores[name])]
            scores[name] += self._reference_scores[name] - fmean(same_rows)
        return scores

    def _charge(self, scores: Scores) -> float:
        return sum(share * scores.get(x + LENGTH, 0) for x, share in self.shares(scores).items())

    def _value(self, scores: Scores) -> float:
        charge, scores = self._charge(scores), {name: scores[name] for name in self.shares(scores)}
        shortfall = sum(max(0, self._floors.get(name, -1) - scores[name]) for name in scores)
        if self.name in ("normalised", "worst"):
            scores = {
                name: score / max(self._reference_scores[name], _MIN_REFERENCE)
                for name, score in scores.items()
            }
        if self.name == "worst":
            value = min(scores.values())
        else:
            value = sum(share * scores[name] for name, share in self.shares(scores).items())
        return value + charge - _FLOOR_SLOPE * shortfall
