"""From a task's files to tokens and expected answers."""

import random
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from raymerge.checkpoints.heads import labels_of
from raymerge.checkpoints.reading import Checkpoint
from raymerge.errors import RaymergeError, choices_hint
from raymerge.job import Columns, TaskSpec
from raymerge.tasks.data_files import Row, read_rows
from raymerge.tasks.task import Example, Tokens

_Item = TypeVar("_Item")


@dataclass
class Encoder:
    """Tokenizes rows for one base model. `notices` collects what the user should hear."""

    tokenizer: Any
    context: int
    generates: bool
    notices: list[str] = field(default_factory=list)

    def calibration(self, path: Path, spec: TaskSpec | None, limit: int) -> list[Tokens]:
        columns = spec.columns if spec else Columns()
        rows = _sample(self._read(path, columns), limit)
        if not self.generates:
            return self._texts(path, rows, columns, spec.max_length if spec else None)
        texts = [_join(row.require(columns.prompt), row.get(columns.answer)) for row in rows]
        return self._prompts(rows, texts, room=0)

    def unlabelled(self, path: Path, spec: TaskSpec, limit: int | None) -> list[Example]:
        """Rows whose labels and answers, if they have any, are left unread."""
        rows = _sample(self._read(path, spec.columns), limit)
        if self.generates:
            prompts = [row.require(spec.columns.prompt) for row in rows]
            tokens = self._prompts(rows, prompts, room=spec.max_new_tokens)
        else:
            tokens = self._texts(path, rows, spec.columns, spec.max_length)
        return [Example(own, None) for own in tokens]

    def lesson_rows(self, path: Path, spec: TaskSpec, limit: int) -> list[Example]:
        """Calibration rows, with a generator's answers apart from its prompts."""
        if not self.generates:
            return self.unlabelled(path, spec, limit)
        rows = _sample(self._read(path, spec.columns), limit)
        prompts = [row.require(spec.columns.prompt) for row in rows]
        answers = [row.get(spec.columns.answer) for row in rows]
        self._prompts(rows, list(map(_join, prompts, answers)), room=0)
        return [
            Example(tokens, answer and answer.strip())
            for tokens, answer in zip(self._prompts(rows, prompts, room=0), answers, strict=True)
        ]

    def examples(
        self, path: Path, spec: TaskSpec, head: Checkpoint | None, limit: int | None
    ) -> list[Example]:
        columns = spec.columns
        rows = self._read(path, columns)
        if head is None:
            rows = _sample(rows, limit)
            prompts = [row.require(columns.prompt) for row in rows]
            tokens = self._prompts(rows, prompts, room=spec.max_new_tokens)
            answers = [row.require(columns.answer).strip() for row in rows]
            self._notice_long_answers(path, answers, spec.max_new_tokens)
            return list(map(Example, tokens, answers))
        labels = labels_of(head)
        classes = [class_index(row, columns.label, labels, str(head)) for row in rows]
        tokens = self._texts(path, _sample(rows, limit), columns, spec.max_length)
        return list(map(Example, tokens, _sample(classes, limit)))

    def _read(self, path: Path, columns: Columns) -> list[Row]:
        return read_rows(path, columns.prompt if self.generates else columns.text)

    def _texts(
        self, path: Path, rows: list[Row], columns: Columns, max_length: int | None
    ) -> list[Tokens]:
        limit = min(max_length or self.context, self.context)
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
            self.notices.append(f"{path}: {cut} of {len(rows)} rows are cut to {limit} tokens.")
        return encoded

    def _prompts(self, rows: list[Row], texts: list[str], room: int) -> list[Tokens]:
        encoded = self.tokenizer(texts, verbose=False)["input_ids"]
        for row, ids in zip(rows, encoded, strict=True):
            if len(ids) + room > self.context:
                raise RaymergeError(
                    f"{row.place}: {len(ids)} tokens and {room} new ones exceed the model's "
                    f"{self.context}. Shorten the row, or lower `max_new_tokens`."
                )
        return [{"input_ids": ids} for ids in encoded]

    def _notice_long_answers(self, path: Path, answers: list[str], limit: int) -> None:
        encoded = self.tokenizer(answers, add_special_tokens=False, verbose=False)["input_ids"]
        if count := sum(len(ids) > limit for ids in encoded):
            self.notices.append(
                f"{path}: {count} answers are longer than max_new_tokens ({limit}), "
                "so no model can match them."
            )


def class_index(row: Row, column: str, labels: list[str], owner: str) -> int:
    """Read a label as a name, then as a name in another case, then as an index."""
    text = row.require(column).strip()
    if text in labels:
        return labels.index(text)
    if whole := re.fullmatch(r"(\d{1,9})(\.0*)?", text):
        text = str(int(whole[1]))
    folded = [label.strip().casefold() for label in labels]
    if folded.count(text.casefold()) == 1:
        return folded.index(text.casefold())
    # Where the names are themselves numbers, an index would shift the labels in silence.
    if whole and int(text) < len(labels) and not any(label.isdecimal() for label in labels):
        return int(text)
    raise RaymergeError(
        f"{row.place}: the label '{text:.60}' isn't in the id2label of {owner}. "
        f"{choices_hint(text, labels)}"
    )


def _join(prompt: str, answer: str | None) -> str:
    if answer is None:
        return prompt
    return prompt + ("" if prompt[-1].isspace() else " ") + answer.strip()


def _sample(rows: list[_Item], limit: int | None) -> list[_Item]:
    """Not the first rows, since files are often sorted by label. The seed is fixed, so that
    searches with different seeds share their statistics."""
    if limit is None or len(rows) <= limit:
        return rows
    return [rows[index] for index in sorted(random.Random(0).sample(range(len(rows)), limit))]
