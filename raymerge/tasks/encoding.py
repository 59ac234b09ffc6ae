"""From the files of a task with a head to the model's inputs and the right answers."""

import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from raymerge.errors import RaymergeError, choices_hint
from raymerge.job_tasks import Columns, TaskSpec
from raymerge.job_values import DataSource
from raymerge.tasks.data_files import Row, read_rows, whole_number
from raymerge.tasks.example import Answer, Example, Tokens
from raymerge.tasks.images import Darkroom, read_image_rows
from raymerge.tasks.regression import target

_Item = TypeVar("_Item")


class Encoder(ABC):
    @abstractmethod
    def read(self, source: DataSource, spec: TaskSpec) -> list[Row]: ...

    @abstractmethod
    def encode(self, source: DataSource, rows: list[Row], spec: TaskSpec) -> list[Tokens]: ...

    def unlabelled(self, source: DataSource, spec: TaskSpec, limit: int | None) -> list[Example]:
        """Rows whose labels, if they have any, are left unread."""
        rows = sample(self.read(source, spec), limit)
        return [Example(own, None) for own in self.encode(source, rows, spec)]

    def examples(
        self, source: DataSource, spec: TaskSpec, labels: list[str], owner: str, limit: int | None
    ) -> list[Example]:
        rows, column = self.read(source, spec), spec.columns.label
        answers: Sequence[Answer]
        if spec.kind == "text-regression":
            answers = [target(row, column) for row in rows]
        else:
            answers = class_indices(rows, column, labels, owner)
        inputs = self.encode(source, sample(rows, limit), spec)
        return list(map(Example, inputs, sample(list(answers), limit)))


@dataclass
class TextEncoder(Encoder):
    """Tokenizes rows for one base model. `notices` collects what the user should hear."""

    tokenizer: Any
    context: int
    notices: list[str] = field(default_factory=list)

    def read(self, source: DataSource, spec: TaskSpec) -> list[Row]:
        return read_rows(source, spec.columns.text)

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

    def read(self, source: DataSource, spec: TaskSpec) -> list[Row]:
        return read_image_rows(source, spec.columns.image, spec.columns.label)

    def encode(self, source: DataSource, rows: list[Row], spec: TaskSpec) -> list[Tokens]:
        return [{"picture": own} for own in self.darkroom.develop(source, rows, spec.columns.image)]


def class_indices(rows: Sequence[Row], column: str, labels: list[str], owner: str) -> list[int]:
    """A data set that names its indices may order the classes otherwise than the head does."""
    names, folded = rows[0].class_names(column), [label.strip().casefold() for label in labels]
    is_unique = len(set(folded)) == len(folded)
    if not names or not is_unique or any(name.strip().casefold() not in folded for name in names):
        return [class_index(row, column, labels, owner) for row in rows]
    places = [folded.index(name.strip().casefold()) for name in names]
    numerals = [str(index) for index in range(len(names))]
    return [places[class_index(row, column, numerals, "its data set")] for row in rows]


def class_index(row: Row, column: str, labels: list[str], owner: str) -> int:
    """Read a label as a name, then as a name in another case, then as an index."""
    text = row.require(column).strip()
    if text in labels:
        return labels.index(text)
    if (number := whole_number(text)) is not None:
        text = str(number)
    folded = [label.strip().casefold() for label in labels]
    if folded.count(text.casefold()) == 1:
        return folded.index(text.casefold())
    # Where the names are themselves numbers, an index would shift the labels in silence.
    if number is not None and number < len(labels) and not any(map(str.isdecimal, labels)):
        return number
    if isinstance(flag := row.cell(column), bool) and len(labels) == 2:
        return int(flag)
    hint = choices_hint(text, labels)
    if labels[0] == "LABEL_0":
        hint = "Those have no names: list them in order, as the task's `classes`."
    raise RaymergeError(
        f"{row.place}: the label '{text:.60}' isn't in the id2label of {owner}. {hint}"
    )


def sample(rows: list[_Item], limit: int | None) -> list[_Item]:
    """Not the first rows, since files are often sorted by label. The seed is fixed, so that
    searches with different seeds share their statistics."""
    if limit is None or len(rows) <= limit:
        return rows
    return [rows[index] for index in sorted(random.Random(0).sample(range(len(rows)), limit))]
