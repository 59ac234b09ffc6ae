"""Retrieval's rows: a query, its relevant documents, and others that only join the corpus."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from raymerge.config.tasks import Columns
from raymerge.config.values import HubData
from raymerge.errors import RaymergeError
from raymerge.tasks.data.files import read_rows
from raymerge.tasks.data.formats.literals import parse_literal
from raymerge.tasks.data.formats.tables import fold
from raymerge.tasks.data.row import Row, whole_number
from raymerge.tasks.data.rows import Rows

#: The cells in which a row lists its documents. No file's column has a leading space.
RELEVANT, IRRELEVANT = " relevant documents", " irrelevant documents"
_QUERIES = ("anchor", "question")
_POSITIVES = ("pos", "answer", "document", "passage", "documents", "passages", "docs")
# As sentence-transformers, FlagEmbedding, Tevatron and DPR name them.
_ENDING = r"s?(_(passage|ctx|context|doc|document|text)s?)?([_-]?\d+)?"
_POSITIVE = re.compile(rf"(?!pos$)pos(itive)?{_ENDING}")
_NEGATIVE = re.compile(rf"(hard[_-]?)?neg(ative)?{_ENDING}")
_JUDGEMENTS = (
    "labels", "relevance", "relevant", "is_relevant", "rel", "is_selected", "score", "scores",
)  # fmt: skip
# A higher number is a count of votes or a topic's index.
_HIGHEST_GRADE = 5
_VERDICTS = {
    **dict.fromkeys(("true", "yes", "relevant", "positive", "pos"), True),
    **dict.fromkeys(("false", "no", "irrelevant", "not_relevant", "negative", "neg"), False),
}


def read_pairs(source: Path | HubData, columns: Columns) -> Rows:
    """Read rows that have their documents under `RELEVANT` and `IRRELEVANT`."""
    aliases = {columns.query: _QUERIES, columns.positive: _POSITIVES}
    rows = read_rows(source, columns.query, *_QUERIES)
    rows = rows.map(partial(Row.with_aliases, aliases=aliases))
    form = _Form.of(opening := rows.opening(), columns)
    if form.judgement and max(_grades(opening, form.judgement), default=0) > 1:
        graded = (
            f"{source}: '{form.judgement}' is read as a grade, so only pairs above 0 are relevant. "
            "Rename the column if it is something else."
        )
        rows = replace(rows, notices=(*rows.notices, graded))
    return rows.map(form.with_documents)


@dataclass(frozen=True)
class _Form:
    positive: str
    #: The columns whose cells are lists, though a table holds them as text.
    listed: frozenset[str]
    #: The column that says whether a row's document is relevant.
    judgement: str | None

    @classmethod
    def of(cls, opening: Sequence[Row], columns: Columns) -> "_Form":
        names = {name for row in opening for name in row.cells}
        negatives = set(filter(_NEGATIVE.fullmatch, names))
        documents = {columns.positive, *filter(_POSITIVE.fullmatch, names), *negatives}
        listed = (x for x in documents if _mostly(map(_spells_a_list, _texts_in(opening, x))))
        # Beside a negative, a label is a teacher's margin.
        choices = () if negatives else (fold(columns.label), *_JUDGEMENTS)
        judgement = next((x for x in choices if _holds_judgements(opening, x)), None)
        return cls(columns.positive, frozenset(listed), judgement)

    def with_documents(self, row: Row) -> Row:
        others = [name for name in row.cells if name not in (self.positive, fold(self.positive))]
        # A column that the task names stands in place of the usual ones.
        positives = [x for x in others if _POSITIVE.fullmatch(x) and x not in row.used]
        positives = positives if self.positive == "positive" else []
        negatives = list(filter(_NEGATIVE.fullmatch, others))
        relevant = self._documents(row, [self.positive, *positives])
        irrelevant, used = self._documents(row, negatives), [*positives, *negatives]
        if not relevant:
            # A column that is missing or blank has a message of its own.
            row.structure(self.positive)
            raise RaymergeError(f"{row.place}: it has no document. Add one, or remove the row.")
        if self.judgement:
            judged = list(zip(relevant, _verdicts(row, self.judgement, len(relevant)), strict=True))
            relevant = [text for text, verdict in judged if verdict]
            irrelevant += [text for text, verdict in judged if not verdict]
            used.append(self.judgement)
        return row.with_cells({RELEVANT: relevant, IRRELEVANT: irrelevant}, used)

    def _documents(self, row: Row, columns: Iterable[str]) -> list[str]:
        texts = []
        for column in filter(row.has, columns):
            cell = row.cell(column)
            if column in self.listed and isinstance(cell, str):
                cell = parse_literal(cell)
            if column in self.listed and not isinstance(cell, list):
                raise RaymergeError(
                    f"{row.place}: '{column}' isn't a whole list, as in other rows. "
                    'Write ["…", "…"].'
                )
            texts += [_text(row, column, x) for x in (cell if isinstance(cell, list) else [cell])]
        return list(filter(None, texts))


def _text(row: Row, column: str, document: Any) -> str:
    if isinstance(document, dict) and "text" in document:
        return title_and_text(Row(row.place, document))
    return Row(row.place, {column: document}).get(column) or ""


def title_and_text(document: Row) -> str:
    return " ".join(filter(None, map(document.get, ("title", "text"))))


def _texts_in(rows: Iterable[Row], column: str) -> list[str]:
    return [cell for row in rows if isinstance(cell := row.cell(column), str) and cell.strip()]


def _spells_a_list(text: str) -> bool:
    listed = parse_literal(text)
    return isinstance(listed, list) and all(isinstance(item, str | dict) for item in listed)


def _mostly(facts: Iterable[bool]) -> bool:
    held = list(facts)
    return bool(held) and 2 * sum(held) >= len(held)


def _labels_in(rows: Iterable[Row], column: str) -> list[str]:
    cells = (row.structure(column) for row in rows if row.has(column))
    return [str(x) for cell in cells for x in (cell if isinstance(cell, list) else [cell])]


def _grades(rows: Iterable[Row], column: str) -> list[int]:
    return [whole_number(label.strip()) or 0 for label in _labels_in(rows, column)]


def _holds_judgements(rows: Sequence[Row], column: str) -> bool:
    """Whether a column has truths or grades, and not a teacher's scores or a topic's name."""
    is_read = _mostly(_verdict(label) is not None for label in _labels_in(rows, column))
    return is_read and max(_grades(rows, column)) <= _HIGHEST_GRADE


def _verdict(label: str) -> bool | None:
    """Whether a label means relevant, as any grade above 0 does, or None if it is no such label."""
    text = label.strip()
    if (grade := whole_number(text.removeprefix("-"))) is None:
        return _VERDICTS.get(fold(text))
    return grade > 0 and not text.startswith("-")


def _verdicts(row: Row, column: str, count: int) -> list[bool | None]:
    names, labels = row.class_names(column), _labels_in([row], column)
    # A data set may name its indices, and 0 may then be the relevant one.
    if names and None not in map(_verdict, names):
        labels = [dict(enumerate(names)).get(whole_number(x) or 0, x) for x in labels]
    verdicts = list(map(_verdict, labels))
    if None in verdicts or len(verdicts) not in (1, count):
        raise RaymergeError(
            f"{row.place}: '{column}' doesn't say of each document whether it is relevant, as it "
            "does in other rows. Write 1 or 0."
        )
    return verdicts * (count // len(verdicts))
