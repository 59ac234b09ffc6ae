"""What a model is asked on some rows, and how its replies are graded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from raymerge.job_tasks import Split
from raymerge.tasks.example import Example, Reply
from raymerge.tasks.metrics import (
    Grades,
    answer_closeness,
    before_stop,
    class_closeness,
    reading_closeness,
    value_closeness,
)
from raymerge.tasks.task import Task

#: For each task, the indices of some of its rows.
RowSet = Mapping[str, Sequence[int]]
#: For each task, the reply to each row that was asked.
Replies = dict[str, list[Reply]]


@dataclass(frozen=True)
class Questionnaire:
    split: Split
    rows: RowSet
    #: By task, an answer for each row, whose likelihood a generator gives beside its own answer.
    shown: Mapping[str, Sequence[str]] = field(default_factory=dict)
    #: Nothing is chosen on test rows, so their class probabilities are kept only if asked for.
    with_probabilities: bool = False


@dataclass(frozen=True)
class Grader:
    tasks: Mapping[str, Task]
    with_closeness: bool
    #: By task and validation row, the reply of the task's expert, or of the base if it has none.
    references: Mapping[str, Mapping[int, Reply]] = field(default_factory=dict)

    def ask_rung(self, rungs: Sequence[RowSet], rung: int) -> Questionnaire:
        """A generator's closeness can cost a pass of its own, so the largest rung has none."""
        shown = {
            name: [self._good_answer(name, row) for row in rows]
            for name, rows in rungs[rung].items()
            if self.with_closeness and not self.tasks[name].head and rung < len(rungs) - 1
        }
        return Questionnaire("validation", rungs[rung], shown)

    def grade(self, asked: Questionnaire, replies: Replies) -> Grades:
        grades = Grades({})
        for name, indices in asked.rows.items():
            task, by_row = self.tasks[name], list(zip(indices, replies[name], strict=True))
            examples = [self._example(task, asked.split, row) for row in indices]
            grades.marks[name] = task.marker.marks(examples, [_cut(r, task) for _, r in by_row])
            is_smooth = self.with_closeness and task.head and asked.split == "validation"
            if is_smooth or name in asked.shown:
                grades.closeness[name] = [self._closeness(task, *pair) for pair in by_row]
        return grades

    def _example(self, task: Task, split: Split, row: int) -> Example:
        """With the expert's answer, if it needs one and has none."""
        example = task.examples[split][row]
        if example.answer is not None or not task.marker.compares:
            return example
        expert = _cut(self.references[task.name][row], task)
        return replace(example, answer=task.marker.stand_in(example, expert))

    def _good_answer(self, name: str, row: int) -> str:
        """The reference where only that text is right, and otherwise the expert's reply."""
        task = self.tasks[name]
        if task.marker.is_exact:
            return str(self._example(task, "validation", row).answer)
        return str(_cut(self.references[name][row], task).answer).rstrip()

    @cached_property
    def _spreads(self) -> dict[str, float]:
        return {
            name: float(np.std([float(reply.answer) for reply in replies.values()]))
            for name, replies in self.references.items()
            if self.tasks[name].spec.kind == "text-regression"
        }

    def _closeness(self, task: Task, row: int, reply: Reply) -> float:
        if not task.head and not reply.readings:
            return answer_closeness(reply.log_probabilities)
        expert = self.references[task.name][row]
        if task.name in self._spreads:
            return value_closeness(
                float(reply.answer), float(expert.answer), self._spreads[task.name]
            )
        if task.head:
            return class_closeness(reply.log_probabilities, expert.log_probabilities)
        return reading_closeness(task.examples["validation"][row], reply, expert)


def _cut(reply: Reply, task: Task) -> Reply:
    return replace(reply, answer=before_stop(reply.answer, task.stop))
