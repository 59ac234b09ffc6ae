"""The area under the ROC curve, of rows whose statistic is (class, log-probabilities)."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from raymerge.tasks.metrics.correlation import weight_below
from raymerge.tasks.metrics.metric import WholeSetMetric, around


class Auroc(WholeSetMetric):
    """The mean over the rows' classes of each against the rest, with DeLong's influences."""

    @property
    def needs_probabilities(self) -> bool:
        return True

    def row_scores(self, statistics: Sequence[Any]) -> list[float]:
        labels, logs = (np.array(part) for part in zip(*statistics, strict=True))
        if len(classes := np.unique(labels)) < 2 or np.isnan(logs).any():
            return [0.5] * len(labels)
        areas, influences = [], np.zeros(len(labels))
        for index in classes:
            # The odds tell apart the probabilities that were rounded to 1.
            odds = logs[:, index] - np.logaddexp.reduce(np.delete(logs, index, axis=1), axis=1)
            positive, negative = (side / side.sum() for side in (labels == index, labels != index))
            beaten, beating = weight_below(odds, negative), weight_below(-odds, positive)
            areas.append(area := float(positive @ beaten))
            influences += len(labels) * (positive * (beaten - area) + negative * (beating - area))
            influences += sum(_padding(odds, side > 0, area) for side in (positive, negative))
        return around(float(np.mean(areas)), influences / len(classes))

    def correctness(self, statistics: Sequence[Any]) -> list[float]:
        return [float(np.argmax(logs) == label) for label, logs in statistics]


def _padding(odds: np.ndarray, is_member: np.ndarray, area: float) -> np.ndarray:
    """Return influences with the spread of one more of these rows, ranked at chance.

    A high area's error comes from the few rows that are ranked badly, which a sample often lacks.
    The signs alternate along the ranking, so that they cancel between models that rank alike.
    """
    signs, count = np.zeros(len(odds)), int(is_member.sum())
    signs[is_member] = (-1) ** odds[is_member].argsort(kind="stable").argsort()
    return np.asarray(len(odds) * signs * np.sqrt((area - 0.5) ** 2 + 1 / 12) / count**1.5)
