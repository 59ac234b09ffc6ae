"""What a model is asked on some rows, and how its predictions are graded."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from statistics import fmean
from typing import Any, TypeVar

from raymerge.config.tasks import Split
from raymerge.evaluation.row_metrics import LENGTH, RowMetrics
from raymerge.tasks.example import Answer, Example, Prediction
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
    #: For a task that scores agreement, it is the teacher's tokens, and nothing is written.
    shown: Mapping[str, Sequence[Answer]] = field(default_factory=dict)
    #: Nothing is chosen on test rows, so their class probabilities are kept only if asked for.
    with_probabilities: bool = False
    #: Whether these are an early rung's rows, whose scores no result reports.
    is_screening: bool = False
    #: The checkpoint whose own chat template the rows take, in place of the export's.
    prompted_as: Hashable = None

    def examples(self, task: Task) -> list[Example]:
        rows = task.examples[self.split]
        return [rows[row].prompted_as(self.prompted_as) for row in self.rows[task.name]]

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
    length_penalty: float | None = None

    def ask(self, split: Split, rows: RowSet) -> EvalRequest:
        """Return a request that has the teachers' replies, once known, where agreement counts."""
        shown = {
            name: [self.references[name][row].answer for row in indices]
            for name, indices in rows.items()
            if (task := self.tasks[name]).stands_for and task.kind.generates and self.references
        }
        return EvalRequest(split, rows, shown)

    def ask_rung(self, rungs: Sequence[RowSet], rung: int) -> EvalRequest:
        """Return a rung's request. A generator's last rung skips the proxy score's extra pass."""
        asked, is_screening = self.ask("validation", rungs[rung]), rung < len(rungs) - 1
        shown = {
            name: asked.shown.get(name) or [self._good_answer(name, row) for row in rows]
            for name, rows in rungs[rung].items()
            if self.with_proxy_score and self.tasks[name].kind.generates and is_screening
        }
        return replace(asked, shown={**asked.shown, **shown}, is_screening=is_screening)

    def grade(self, asked: EvalRequest, predictions: Predictions) -> RowMetrics:
        graded = RowMetrics({})
        for name, rows in asked.rows.items():
            task, given = self.tasks[name], predictions[name]
            if task.stands_for:
                graded.row_scores[name] = self._agreement(task, rows, given)
                # On the same rungs as the other tasks' proxy scores, or it would outweigh them.
                if self.with_proxy_score and (asked.is_screening or not task.kind.generates):
                    graded.proxy_score[name] = graded.row_scores[name]
                continue
            examples = [self.example(task, asked.split, row) for row in rows]
            graded.row_scores[name] = _row_scores(task.metric.row_scores, task, examples, given)
            if self.length_penalty and task.kind.generates:
                lengths = (fmean(x.length for x in each.samples) for each in given)
                costs = [-self.length_penalty * length / 1000 for length in lengths]
                graded.row_scores[name + LENGTH] = costs
            is_free = not task.kind.generates and asked.split == "validation"
            if (self.with_proxy_score and is_free) or name in asked.shown:
                experts = (self.references[name][row] for row in rows)
                scores = map(self._proxy_scorer(name), examples, given, experts)
                graded.proxy_score[name] = list(scores)
        return graded

    def correctness(
        self, name: str, split: Split, predictions: Mapping[int, Prediction]
    ) -> list[float]:
        """Say from 0 to 1 how right each of these rows' predictions is."""
        task = self.tasks[name]
        examples = [self.example(task, split, row) for row in predictions]
        return _row_scores(task.metric.correctness, task, examples, list(predictions.values()))

    def example(self, task: Task, split: Split, row: int) -> Example:
        """Return a row, with the expert's answer if it needs one and has none."""
        example = task.examples[split][row]
        if example.answer is not None or not task.scorer.compares:
            return example
        expert = _cut(self.references[task.name][row], task)
        return replace(example, answer=task.scorer.stand_in(example, expert))

    def _agreement(self, task: Task, rows: Sequence[int], given: list[Prediction]) -> list[float]:
        teacher, examples = self.references[task.name], task.examples["validation"]
        scores = (
            task.outputs.agreement(examples[row].tokens, prediction, teacher[row], teacher.values())
            for row, prediction in zip(rows, given, strict=True)
        )
        # Stored log-probabilities have four decimals, so the last place is noise.
        return [0.0 if math.isnan(score) else round(score, 3) for score in scores]

    def _good_answer(self, name: str, row: int) -> str:
        """Return the reference where only that text is right, and otherwise the expert's answer."""
        task, expert = self.tasks[name], self.references[name][row]
        if task.scorer.is_exact and not expert.reasoning:
            return str(self.example(task, "validation", row).answer)
        return whole_reply(expert, task.stop)

    def _proxy_scorer(self, name: str) -> Callable[[Example, Prediction, Prediction], float]:
        return self.tasks[name].kind.proxy_scorer(self.references[name].values())


def joined(parts: Iterable[Mapping[str, Sequence[Item]]]) -> dict[str, list[Item]]:
    """Put together, task by task, the rows or the predictions of several parts."""
    whole: dict[str, list[Item]] = {}
    for part in parts:
        for name, items in part.items():
            whole.setdefault(name, []).extend(items)
    return whole


def by_row(asked: EvalRequest, predictions: Predictions) -> dict[str, dict[int, Prediction]]:
    return {x: dict(zip(rows, predictions[x], strict=True)) for x, rows in asked.rows.items()}


def restricted(
    asked: EvalRequest, predictions: Predictions, rows: RowSet
) -> tuple[EvalRequest, Predictions]:
    """Return a request and its predictions on only these of its rows."""
    known = by_row(asked, predictions)
    kept = {name: [known[name][row] for row in rows[name]] for name in known}
    return replace(asked, rows={name: rows[name] for name in known}), kept


def whole_reply(prediction: Prediction, stop: Sequence[str]) -> str:
    return f"{prediction.reasoning}{before_stop(prediction.answer, stop)}".rstrip()


def _row_scores(
    scores_of: Callable[[Sequence[Any]], list[float]],
    task: Task,
    examples: Sequence[Example],
    predictions: Sequence[Prediction],
) -> list[float]:
    """Return each row's score, which is the mean over its samples."""
    pairs = zip(examples, predictions, strict=True)
    asked = [(example, _cut(x, task)) for example, given in pairs for x in given.samples]
    scores = iter(scores_of(task.scorer.statistics(*zip(*asked, strict=True))))
    return [
        fmean(islice(scores, len(x.samples))) if x.others else next(scores) for x in predictions
    ]


def _cut(prediction: Prediction, task: Task) -> Prediction:
    return replace(prediction, answer=before_stop(prediction.answer, task.stop))
