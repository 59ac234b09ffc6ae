"""A text, or a pair of texts, with one of several labels."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, ClassVar

from raymerge.config.tasks import KINDS, TaskSpec
from raymerge.errors import RaymergeError, choices_hint
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.heads.task_heads import head_kind, labels_of
from raymerge.tasks.data.labels import class_indices, true_class
from raymerge.tasks.data.row import Row, fold_text, whole_number
from raymerge.tasks.example import Answer, Example, Prediction
from raymerge.tasks.kinds.with_head import KindWithHead, class_names
from raymerge.tasks.metrics.auroc import Auroc
from raymerge.tasks.metrics.confusion import Confusion, ConfusionMetric
from raymerge.tasks.metrics.metric import Metric
from raymerge.tasks.outputs import Classes, Outputs
from raymerge.tasks.proxy_scores import class_proxy_score
from raymerge.tasks.scorers.scorer import Scorer
from raymerge.tasks.task import Task

_LABELS_SHOWN = 6


class _ClassScorer(Scorer):
    def __init__(self, metric: str, positive: int | None) -> None:
        self._metric, self._positive = metric, positive

    def statistic(self, example: Example, prediction: Prediction) -> Any:
        if self._metric == "auroc":
            return example.answer, prediction.log_probabilities
        sides = example.answer, prediction.answer
        expected, predicted = ([x] if self._positive in (None, x) else [] for x in sides)
        return Confusion.of(expected, predicted)

    def identity(self) -> object:
        return self._metric, self._positive


class TextClassification(KindWithHead):
    classifies = True
    outputs: ClassVar[Outputs] = Classes()

    def suits_head(self, head: Checkpoint) -> bool:
        return head_kind(head) == "classes"

    def settled(
        self, spec: TaskSpec, head: Checkpoint, has_template: Callable[[], bool]
    ) -> TaskSpec:
        if self.name != "text-classification" or head_kind(head) != "labels":
            return spec
        several = spec.model_copy(update={"kind": "multi-label"})
        if spec.metric not in (None, *KINDS[several.kind].metrics):
            metrics = ", ".join(KINDS[several.kind].metrics)
            raise RaymergeError(f"{head} has a multi-label head. Set `metric` to one of {metrics}.")
        return several

    def key_hints(self, expert: Checkpoint) -> list[str]:
        labels = labels_of(expert)
        first, *others = KINDS[self.name].metrics
        metric = f"metric: {first}   # or {', '.join(others)}"
        if labels[0] == "LABEL_0":
            when = "the names in order, unless labels are numbers from 0"
            return [f"classes: [first, second]   # {when}", metric]
        rest = f" and {len(labels) - _LABELS_SHOWN} more" if len(labels) > _LABELS_SHOWN else ""
        return [f"Its labels are {', '.join(labels[:_LABELS_SHOWN])}{rest}.", metric]

    def classes_in(self, row: Row, spec: TaskSpec) -> Iterable[str]:
        is_plain = not isinstance(row.cell(spec.columns.label), dict | list | bytes)
        label = fold_text(row.get(spec.columns.label) or "") if is_plain else ""
        return [label if (number := whole_number(label)) is None else str(number)] if label else []

    def answers(self, rows: list[Row], spec: TaskSpec, head: Checkpoint) -> Sequence[Answer]:
        return class_indices(rows, spec.columns.label, class_names(spec, head), str(head))

    def scorer(self, spec: TaskSpec, head: Checkpoint) -> Scorer:
        if spec.metric_name == "accuracy":
            return Scorer()
        positive = _positive(spec, class_names(spec, head)) if spec.metric == "f1" else None
        return _ClassScorer(spec.metric_name, positive)

    def metric(self, spec: TaskSpec) -> Metric:
        plain: dict[str, Metric] = {"accuracy": Metric(), "auroc": Auroc()}
        return plain.get(spec.metric_name) or ConfusionMetric(spec.metric_name)

    def describe(self, task: Task, example: Example, answer: Answer) -> Any:
        names = class_names(task.spec, task.head)
        return names[answer] if isinstance(answer, int) and answer >= 0 else None

    def recalled(self, task: Task, example: Example, answer: Answer) -> list[tuple[str, bool]]:
        assert example.answer is not None
        return [(self.describe(task, example, example.answer), answer == example.answer)]

    def proxy_scorer(
        self, references: Collection[Prediction]
    ) -> Callable[[Example, Prediction, Prediction], float]:
        return lambda _, given, expert: class_proxy_score(
            given.log_probabilities, expert.log_probabilities
        )


def _positive(spec: TaskSpec, names: list[str]) -> int:
    """Return the class whose F1 is meant: the job's, the one that means yes, or the second."""
    folded = list(map(fold_text, names))
    if spec.positive and fold_text(spec.positive) not in folded:
        hint = choices_hint(spec.positive, names)
        raise RaymergeError(f"`positive`: there is no class '{spec.positive}'. {hint}")
    if spec.positive:
        return folded.index(fold_text(spec.positive))
    if len(names) > 2:
        raise RaymergeError(
            f"`f1` is of one class, and there are {len(names)}. Name it as `positive`, or use "
            "`metric: macro-f1`."
        )
    return 1 if (index := true_class(folded)) is None else index


KIND = TextClassification()
