"""Each row's score, which users count, and its smoother proxy score."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from raymerge.tasks.metrics.metric import RowScores

#: Journals record it, since proxy scores of two definitions can't be ranked together.
PROXY_SCORE_VERSION = 2
#: After a task's name, the key of the objective's charges for its replies' lengths.
LENGTH = "/length"


@dataclass(frozen=True)
class RowMetrics:
    row_scores: RowScores
    #: From 0 to 1. It moves before an answer flips, so a few rows rank models better by it.
    #: Where it is missing for the later rungs, it covers the first rows of `row_scores`.
    proxy_score: RowScores = field(default_factory=dict)

    def to_record(self) -> dict[str, RowScores]:
        """Return the fields under the journal's keys."""
        return {"marks": self.row_scores, "closeness": self.proxy_score}


def join_row_scores(parts: Iterable[RowScores]) -> RowScores:
    joined: RowScores = {}
    for part in parts:
        for task, row_scores in part.items():
            joined.setdefault(task, []).extend(row_scores)
    return joined


def join_row_metrics(parts: Sequence[RowMetrics]) -> RowMetrics:
    return RowMetrics(
        join_row_scores(part.row_scores for part in parts),
        join_row_scores(part.proxy_score for part in parts),
    )


def of_tasks(row_scores: RowScores) -> RowScores:
    return {name: scores for name, scores in row_scores.items() if not name.endswith(LENGTH)}


def row_count(row_scores: RowScores) -> int:
    return sum(map(len, of_tasks(row_scores).values()))
