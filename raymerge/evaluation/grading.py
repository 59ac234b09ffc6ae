"""What a model is asked on some rows, and how its predictions are graded."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from raymerge.config.tasks import Split
from raymerge.evaluation.row_metrics import RowMetrics
from raymerge.tasks.example import Example, Prediction
from raymerge.tasks.scorers.scorer import before_stop
from raymerge.tasks.task import Task

Item = TypeVar("Item")
#: For each task, the indices of some of its rows.
RowSet = Mapping[str, Sequence[int]]
#: For each task, the prediction for each row that was asked.
Predictions = dict[str, list[Prediction]]
#: Enough to keep a GPU's batches full for most of the time that they take.
PART_ROWS = 1024


@dataclass(frozen=True)
class EvalRequest:
    split: Split
    rows: RowSet
    #: By task, an answer for each row, whose likelihood a generator gives beside its own answer.
    shown: Mapping[str, Sequence[str]] = field(default_factory=dict)
    #: Nothing is chosen on test rows, so their class probabilities are kept only if asked for.
    with_probabilities: bool = False

    def parts(self) -> list["EvalRequest"]:
        """Divide the rows among calls to an engine, alike for any number of workers."""
        parts: list[dict[str, slice]] = []
        room = 0
        for name, rows in self.rows.items():
            size = math.ceil(len(rows) / math.ceil(len(rows) / PART_ROWS))
            for start in range(0, len(rows), size):
                if (taken := min(size, len(rows) - start)) > room:
                    parts.append({})
                    room = PART_ROWS
                parts[-1][name], room = slice(start, start + taken), room - taken
        return [
            replace(
                self,
                rows={name: self.rows[name][span] for name, span in part.items()},
                shown={x: self.shown[x][span] for x, span in part.items() if x in self.shown},
            )
            for part in parts
        ]


@dataclass(frozen=True)
class ScoreRequest:
    #: A checkpoint, or a candidate that the worker assembles.
    model: Any
    asked: EvalRequest


@dataclass(frozen=True)
class Grader:
    tasks: Mapping[str, Task]
    with_proxy_score: bool
    #: By task and validation row, the prediction of the task's expert, or else of the base.
    references: Mapping[str, Mapping[int, Prediction]] = field(default_factory=dict)

    def ask_rung(self, rungs: Sequence[RowSet], rung: int) -> EvalRequest:
        """Return a rung's request. A generator's last rung skips the proxy score's extra pass."""
        shown = {
            name: [self._good_answer(name, row) for row in rows]
            for name, rows in rungs[rung].items()
            if self.with_proxy_score and self.tasks[name].kind.generates and rung < len(rungs) - 1
        }
        return EvalRequest("validation", rungs[rung], shown)

    def grade(self, asked: EvalRequest, predictions: Predictions) -> RowMetrics:
        graded = RowMetrics({})
        for name, rows in asked.rows.items():
            task, given = self.tasks[name], predictions[name]
            examples = [self._example(task, asked.split, row) for row in rows]
            statistics = task.scorer.statistics(examples, [_cut(each, task) for each in given])
            graded.row_scores[name] = task.metric.row_scores(statistics)
            is_free = not task.kind.generates and asked.split == "validation"
            if (self.with_proxy_score and is_free) or name in asked.shown:
                experts = (self.references[name][row] for row in rows)
                scores = map(self._proxy_scorer(name), examples, given, experts)
                graded.proxy_score[name] = list(scores)
        return graded

    def _example(self, task: Task, split: Split, row: int) -> Example:
        """Return a row, with the expert's answer if it needs one and has none."""
        example = task.examples[split][row]
        if example.answer is not None or not task.scorer.compares:
            return example
        expert = _cut(self.references[task.name][row], task)
        return replace(example, answer=task.scorer.stand_in(example, expert))

    def _good_answer(self, name: str, row: int) -> str:
        """Return the reference where only that text is right, and otherwise the expert's answer."""
        task = self.tasks[name]
        if task.scorer.is_exact:
            return str(self._example(task, "validation", row).answer)
        return str(_cut(self.references[name][row], task).answer).rstrip()

    def _proxy_scorer(self, name: str) -> Callable[[Example, Prediction, Prediction], float]:
        return self.tasks[name].kind.proxy_scorer(self.references[name].values())


def joined(parts: Iterable[Mapping[str, Sequence[Item]]]) -> dict[str, list[Item]]:
    """Put together, task by task, the rows or the predictions of several parts."""
    whole: dict[str, list[Item]] = {}
    for part in parts:
        for name, items in part.items():
            whole.setdefault(name, []).extend(items)
    return whole


def _cut(prediction: Prediction, task: Task) -> Prediction:
    return replace(prediction, answer=before_stop(prediction.answer, task.stop))
