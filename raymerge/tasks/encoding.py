"""From the files of a task with a head to the model's inputs and the right answers."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from raymerge.job_tasks import Columns, TaskSpec
from raymerge.job_values import DataSource
from raymerge.tasks.data_files import Row
from raymerge.tasks.example import Answer, Example, Tokens
from raymerge.tasks.images import Darkroom
from raymerge.tasks.labels import class_indices
from raymerge.tasks.questions import task_rows
from raymerge.tasks.regression import target

_Item = TypeVar("_Item")


#: Gives the indices of the rows to use.
Choose = Callable[[list[Row]], list[int]]


class Encoder(ABC):
    @abstractmethod
    def encode(self, source: DataSource, rows: list[Row], spec: TaskSpec) -> list[Tokens]: ...

    def unlabelled(self, source: DataSource, spec: TaskSpec, choose: Choose) -> list[Example]:
        """Rows whose labels, if they have any, are left unread."""
        rows = task_rows(source, spec)
        inputs = self.encode(source, [rows[index] for index in choose(rows)], spec)
        return [Example(own, None) for own in inputs]

    def examples(
        self, source: DataSource, spec: TaskSpec, labels: list[str], owner: str, choose: Choose
    ) -> list[Example]:
        rows, column = task_rows(source, spec), spec.columns.label
        answers: Sequence[Answer]
        if spec.kind == "text-regression":
            answers = [target(row, column) for row in rows]
        else:
            answers = class_indices(rows, column, labels, owner)
        if not (chosen := choose(rows)):
            return []
        inputs = self.encode(source, [rows[index] for index in chosen], spec)
        return list(map(Example, inputs, (answers[index] for index in chosen)))


@dataclass
class TextEncoder(Encoder):
    """Tokenizes rows for one base model. `notices` collects what the user should hear."""

    tokenizer: Any
    context: int
    notices: list[str] = field(default_factory=list)

    def encode(self, source: DataSource, rows: list[Row], spec: TaskSpec) -> list[Tokens]:
        columns, limit = spec.columns, min(spec.max_length or self.context, self.context)
        pair_is_named = columns.text_pair != Columns().text_pair
        encoded, cut = [], 0
        for row in rows:
            pair = row.require(columns.text_pair) if pair_is_named else row.get(columns.text_pair)
            texts = (row.require(columns.text), pair)
            tokens = self.tokenizer(*texts, return_attention_mask=False, verbose=False)
            if len(tokens["input_ids"]) > limit:
                cut += 1
                tokens = self.tokenizer(
                    *texts, return_attention_mask=False, truncation=True, max_length=limit
                )
            encoded.append(dict(tokens))
        if cut:
            self.notices.append(f"{source}: {cut} of {len(rows)} rows are cut to {limit} tokens.")
        return encoded


@dataclass
class ImageEncoder(Encoder):
    darkroom: Darkroom

    def encode(self, source: DataSource, rows: list[Row], spec: TaskSpec) -> list[Tokens]:
        return [{"picture": own} for own in self.darkroom.develop(source, rows, spec.columns.image)]


def sample(rows: list[_Item], limit: int | None) -> list[_Item]:
    """Not the first rows, since files are often sorted by label. The seed is fixed, so that
    searches with different seeds share their statistics."""
    if limit is None or len(rows) <= limit:
        return rows
    return [rows[index] for index in sorted(random.Random(0).sample(range(len(rows)), limit))]
