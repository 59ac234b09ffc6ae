"""From a classification task's files to tokens and classes."""

import random
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from raymerge.checkpoints.heads import labels_of
from raymerge.checkpoints.reading import Checkpoint
from raymerge.errors import RaymergeError, choices_hint
from raymerge.job_tasks import Columns, TaskSpec
from raymerge.tasks.data_files import Row, read_rows
from raymerge.tasks.example import Example, Tokens

_Item = TypeVar("_Item")


@dataclass
class Encoder:
    """Tokenizes rows for one base model. `notices` collects what the user should hear."""

    tokenizer: Any
    context: int
    notices: list[str] = field(default_factory=list)

    def unlabelled(self, path: Path, spec: TaskSpec, limit: int | None) -> list[Example]:
        """Rows whose labels, if they have any, are left unread."""
        rows = sample(read_rows(path, spec.columns.text), limit)
        return [
            Example(own, None) for own in self._texts(path, rows, spec.columns, spec.max_length)
        ]

    def examples(
        self, path: Path, spec: TaskSpec, head: Checkpoint, limit: int | None
    ) -> list[Example]:
        columns, labels = spec.columns, labels_of(head)
        rows = read_rows(path, columns.text)
        classes = [class_index(row, columns.label, labels, str(head)) for row in rows]
        tokens = self._texts(path, sample(rows, limit), columns, spec.max_length)
        return list(map(Example, tokens, sample(classes, limit)))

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


def sample(rows: list[_Item], limit: int | None) -> list[_Item]:
    """Not the first rows, since files are often sorted by label. The seed is fixed, so that
    searches with different seeds share their statistics."""
    if limit is None or len(rows) <= limit:
        return rows
    return [rows[index] for index in sorted(random.Random(0).sample(range(len(rows)), limit))]
