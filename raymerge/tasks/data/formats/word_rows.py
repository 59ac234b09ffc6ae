"""Gathering into sentences the rows of a table that has a word in each."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from raymerge.errors import RaymergeError
from raymerge.tasks.data.formats.conll import counts_up, is_restart
from raymerge.tasks.data.formats.tables import Records
from raymerge.tasks.data.row import Row

_ID = re.compile(
    r"(sent(ence)?|doc(ument)?|par(agraph)?|utterance|tweet|text|example|seq(uence)?|word|token)?"
    r"[_.-]?(id|idx|index|no|nr|num|number|#)|sent(ence)?|doc(ument)?|sid|position"
)
_LIST = re.compile(r"""\[\s*(['"]|\d|$)|\[.+\]$""")


class WordColumns(NamedTuple):
    word: str
    tag: str | None


def is_id(column: str) -> bool:
    return bool(_ID.fullmatch(column))


def has_a_word_a_row(opening: Sequence[Row], columns: WordColumns) -> bool:
    """Whether a table's first rows each hold one word. A blank line is a row with no cells."""
    rows = [row for row in opening if row.cells]
    # A word may have a space in it, or look like a list, but its tag has neither.
    several = sum(
        _lists_several(row, columns.tag if columns.tag and row.cell(columns.tag) else columns.word)
        for row in rows
    )
    if several:
        return 4 * several < len(rows) and _Breaks.of(opening).exist
    return len(rows) > 1


def sentence_records(
    rows: Iterator[Row], opening: Sequence[Row], given: WordColumns, words: str, tags: str
) -> Records:
    """Join words into sentences, ending one at a blank line, a new id or a restarted counter."""
    breaks = _Breaks.of(opening)
    if not breaks.exist:
        raise RaymergeError(
            f"{opening[0].place}: each row has one word, and nothing shows where a sentence ends. "
            "Put a blank line between sentences, or add a column `sentence_id`."
        )
    for sentence in breaks.sentences(rows):
        record = {k: x for k, x in sentence[0].cells.items() if k not in given and not is_id(k)}
        record[words] = [row.require(given.word).strip() for row in sentence]
        if given.tag and any(row.has(given.tag) for row in sentence):
            record[tags] = [row.require(given.tag) for row in sentence]
        yield sentence[0].place, record


class _Breaks(NamedTuple):
    """The signs by which a table with a word in each row marks the end of a sentence."""

    blank_lines: bool
    ids: list[str]
    counters: list[str]

    @classmethod
    def of(cls, opening: Sequence[Row]) -> "_Breaks":
        rows = [row for row in opening if row.cells]
        ids, counters = [], []
        for column in filter(is_id, rows[0].cells):
            pairs = list(pairwise(_text(row.cells.get(column)) for row in rows))
            repeats = any(a and b in (a, "") for a, b in pairs)
            if counts_up(pairs) and not (repeats and column.startswith("s")):
                counters += [column] if any(is_restart(*pair) for pair in pairs) else []
            elif repeats:
                ids.append(column)
        runs = sum(is_full for is_full, _ in groupby(bool(row.cells) for row in opening))
        # Some programs write a blank line after every row, and a sentence's own id says more.
        blank_lines = 1 < runs < len(rows) and not any(column.startswith("s") for column in ids)
        return cls(blank_lines, ids, counters)

    @property
    def exist(self) -> bool:
        return any(self)

    def sentences(self, rows: Iterator[Row]) -> Iterator[list[Row]]:
        sentence, above = list[Row](), dict[str, str]()
        for row in rows:
            # An id may stand only beside its sentence's first word.
            here = {k: x for k in (*self.ids, *self.counters) if (x := _text(row.cells.get(k)))}
            is_new = any(
                x != above.get(k) if k in self.ids else is_restart(above.get(k, ""), x)
                for k, x in here.items()
            )
            if sentence and (is_new or (self.blank_lines and not row.cells)):
                yield sentence
                sentence = []
            above |= here
            sentence += [row] if row.cells else []
        if sentence:
            yield sentence


def _lists_several(row: Row, column: str) -> bool:
    cell = row.cell(column)
    return (
        isinstance(cell, list) or len((text := _text(cell)).split()) > 1 or bool(_LIST.match(text))
    )


def _text(cell: Any) -> str:
    return "" if cell is None or cell != cell else str(cell).strip()
