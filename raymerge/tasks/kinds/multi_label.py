"""A text, or a pair of texts, with any number of labels."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from raymerge.config.tasks import TaskSpec
from raymerge.config.values import HubData
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.heads.task_heads import head_kind
from raymerge.tasks.data.label_sets import holds_flags, label_set, listed_labels
from raymerge.tasks.data.row import Row, fold_text
from raymerge.tasks.data.rows import Rows
from raymerge.tasks.example import Answer, Example, Prediction, as_list
from raymerge.tasks.kinds.text_classification import TextClassification
from raymerge.tasks.kinds.with_head import class_names
from raymerge.tasks.metrics.confusion import Confusion
from raymerge.tasks.outputs import Labels
from raymerge.tasks.proxy_scores import several_proxy_score
from raymerge.tasks.scorers.scorer import Scorer
from raymerge.tasks.task import Task

# The cell that tells, from a head's classes, whether the row's whole file has flags.
_HOLDS_FLAGS = " holds flags"


class _LabelScorer(Scorer):
    def __init__(self, metric: str, classes: int) -> None:
        self._metric, self._classes = metric, classes

    def statistic(self, example: Example, prediction: Prediction) -> Any:
        if self._metric == "accuracy":
            return int(example.answer == prediction.answer)
        return Confusion.of(as_list(example.answer), as_list(prediction.answer), self._classes)

    def identity(self) -> object:
        return "labels", self._metric


class MultiLabel(TextClassification):
    classifies = False
    outputs = Labels()
    columns_hint = "`text`, and `label` as a list"

    def suits_head(self, head: Checkpoint) -> bool:
        # A training loop of the user's own may have left the head's config unmarked.
        is_unmarked = head_kind(head) == "classes" and not head.config.problem_type
        return is_unmarked or head_kind(head) == "labels"

    def read_whole(self, source: Path | HubData, spec: TaskSpec) -> Rows:
        rows, column = super().read_whole(source, spec), spec.columns.label

        @cache
        def is_flags(names: tuple[str, ...]) -> bool:
            return holds_flags(filter(lambda row: row.has(column), rows.opening()), column, names)

        return rows.map(partial(Row.with_cells, cells={_HOLDS_FLAGS: is_flags}))

    def classes_in(self, row: Row, spec: TaskSpec) -> Iterable[str]:
        column = spec.columns.label
        return map(fold_text, listed_labels(row, column, ())) if row.has(column) else ()

    def answers(self, rows: list[Row], spec: TaskSpec, head: Checkpoint) -> Sequence[Answer]:
        names, column = class_names(spec, head), spec.columns.label
        is_flags = bool(rows) and rows[0].cells[_HOLDS_FLAGS](tuple(names))
        return [label_set(row, column, names, str(head), is_flags) for row in rows]

    def scorer(self, spec: TaskSpec, head: Checkpoint) -> Scorer:
        return _LabelScorer(spec.metric_name, len(class_names(spec, head)))

    def describe(self, task: Task, example: Example, answer: Answer) -> Any:
        names = class_names(task.spec, task.head)
        return [names[index] for index in as_list(answer)]

    def recalled(self, task: Task, example: Example, answer: Answer) -> list[tuple[str, bool]]:
        names = class_names(task.spec, task.head)
        return [(names[index], index in as_list(answer)) for index in as_list(example.answer)]

    def proxy_scorer(
        self, references: Collection[Prediction]
    ) -> Callable[[Example, Prediction, Prediction], float]:
        def score(_: Example, given: Prediction, expert: Prediction) -> float:
            pairs = zip(given.log_probabilities, expert.log_probabilities, strict=True)
            return several_proxy_score((math.exp(a) - math.exp(b)) ** 2 for a, b in pairs)

        return score


KIND = MultiLabel()
