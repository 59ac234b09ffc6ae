"""A text, or a pair of texts, with any number of labels."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from raymerge.config.tasks import TaskSpec
from raymerge.models.checkpoint import Checkpoint
from raymerge.models.heads import head_kind
from raymerge.tasks.data.labels import listed_class_indices
from raymerge.tasks.data.row import Row, fold_text, whole_number
from raymerge.tasks.data.tables import fold
from raymerge.tasks.example import Answer, Example, Prediction, as_list
from raymerge.tasks.kinds.text_classification import TextClassification
from raymerge.tasks.kinds.with_head import class_names
from raymerge.tasks.metrics.confusion import Confusion
from raymerge.tasks.outputs import Labels
from raymerge.tasks.proxy_scores import several_proxy_score
from raymerge.tasks.scorers.scorer import Scorer
from raymerge.tasks.task import Task

_FLAGS = {"0": False, "1": True, "false": False, "true": True}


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

    def classes_in(self, row: Row, spec: TaskSpec) -> Iterable[str]:
        column = spec.columns.label
        return map(fold_text, _listed(row, column, ())) if row.has(column) else ()

    def answers(self, rows: list[Row], spec: TaskSpec, head: Checkpoint) -> Sequence[Answer]:
        names, column = class_names(spec, head), spec.columns.label
        listed = [_listed(row, column, names) for row in rows]
        flags = [list(map(_flag, items)) for items in listed]
        if all(len(row) == len(names) and None not in row for row in flags):
            return [[index for index, flag in enumerate(row) if flag] for row in flags]
        return [
            sorted(set(listed_class_indices(row, items, column, names, str(head))))
            for row, items in zip(rows, listed, strict=True)
        ]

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


def _listed(row: Row, column: str, names: Collection[str]) -> list[str]:
    """Read a row's labels, which a table may part by commas, semicolons or bars."""
    if fold(column) in row.cells and (not row.has(column) or row.cell(column) == "[]"):
        return []
    items = row.texts(column)
    if isinstance(row.cell(column), str) and len(items) == 1 and items[0].strip() not in names:
        return [item for item in re.split("[,;|]", items[0]) if item.strip()]
    return items


def _flag(item: str) -> bool | None:
    return _FLAGS.get(item.lower() if (number := whole_number(item)) is None else str(number))


KIND = MultiLabel()
