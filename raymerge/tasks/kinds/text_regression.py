"""A text, or a pair of texts, with a number. Its score is a correlation."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, ClassVar

import numpy as np

from raymerge.config.tasks import TaskSpec
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.heads.task_heads import head_kind
from raymerge.tasks.data.row import Row
from raymerge.tasks.example import Answer, Example, Prediction, as_number
from raymerge.tasks.kinds.with_head import KindWithHead
from raymerge.tasks.metrics.correlation import Correlation
from raymerge.tasks.outputs import Outputs, Values
from raymerge.tasks.proxy_scores import value_proxy_score
from raymerge.tasks.scorers.scorer import Scorer


class _Pairs(Scorer):
    def __init__(self, by_rank: bool) -> None:
        self._by_rank = by_rank

    def statistic(self, example: Example, prediction: Prediction) -> Any:
        return example.answer, prediction.answer

    def identity(self) -> object:
        return self._by_rank


class TextRegression(KindWithHead):
    outputs: ClassVar[Outputs] = Values()

    def suits_head(self, head: Checkpoint) -> bool:
        return head_kind(head) == "value"

    def answers(self, rows: list[Row], spec: TaskSpec, head: Checkpoint) -> Sequence[Answer]:
        return [row.number(spec.columns.label) for row in rows]

    def scorer(self, spec: TaskSpec, head: Checkpoint) -> Scorer:
        return _Pairs(self.metric(spec).by_rank)

    def metric(self, spec: TaskSpec) -> Correlation:
        return Correlation(by_rank=spec.correlation == "spearman")

    def metric_name(self, spec: TaskSpec) -> str:
        return "spearman" if self.metric(spec).by_rank else "pearson"

    def proxy_scorer(
        self, references: Collection[Prediction]
    ) -> Callable[[Example, Prediction, Prediction], float]:
        spread = float(np.std([as_number(prediction.answer) for prediction in references]))
        return lambda _, given, expert: value_proxy_score(
            as_number(given.answer), as_number(expert.answer), spread
        )


KIND = TextRegression()
