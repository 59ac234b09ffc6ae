"""What a model is asked on some rows, and how its replies are graded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from raymerge.job import Split
from raymerge.tasks.metrics import (
    Grades,
    answer_closeness,
    class_closeness,
    cut_at_stop,
    exact_match,
)
from raymerge.tasks.task import Answer, Reply, Task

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


@dataclass(frozen=True)
class Grader:
    tasks: Mapping[str, Task]
    with_closeness: bool
    #: By task and validation row, the reply of the task's expert, or of the base if it has none.
    references: Mapping[str, Mapping[int, Reply]] = field(default_factory=dict)

    def ask_rung(self, rungs: Sequence[RowSet], rung: int) -> Questionnaire:
        """A generator's closeness costs a pass of its own, so the largest rung has none."""
        shown = {
            name: [str(self._expected(name, "validation", row)) for row in rows]
            for name, rows in rungs[rung].items()
            if self.with_closeness and not self.tasks[name].head and rung < len(rungs) - 1
        }
        return Questionnaire("validation", rungs[rung], shown)

    def grade(self, asked: Questionnaire, replies: Replies) -> Grades:
        grades = Grades({})
        for name, indices in asked.rows.items():
            task, by_row = self.tasks[name], list(zip(indices, replies[name], strict=True))
            grades.marks[name] = [
                exact_match(reply.answer, self._expected(name, asked.split, row), task.stop)
                for row, reply in by_row
            ]
            if name in asked.shown:
                grades.closeness[name] = [answer_closeness(r.log_probabilities) for _, r in by_row]
            elif self.with_closeness and task.head and asked.split == "validation":
                expert = self.references[name]
                grades.closeness[name] = [
                    class_closeness(reply.log_probabilities, expert[row].log_probabilities)
                    for row, reply in by_row
                ]
        return grades

    def _expected(self, name: str, split: Split, row: int) -> Answer:
        task = self.tasks[name]
        label = task.examples[split][row].answer
        return cut_at_stop(self.references[name][row].answer, task.stop) if label is None else label
