"""One row of a data file, and reading its cells however they were typed."""

import json
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from raymerge.errors import RaymergeError
from raymerge.tasks.data.formats.literals import parse_literal
from raymerge.tasks.data.formats.tables import fold

_ABSENT = object()


class Conversation(str):
    """A prompt of several turns. As text it is their transcript."""

    messages: list[dict[str, Any]]
    tools: list[Any] | None


class Numeral(str):
    """A JSON number, as it was typed."""


class Struct(dict[str, Any]):
    """An object from Arrow, which has a null for each key that only its column's others have."""


class ReorderedNames(list[str]):
    """The names of a shard's class indices, where an earlier shard has them in another order."""


@dataclass(frozen=True)
class Row:
    place: str
    cells: Mapping[str, Any]
    #: For each column of class indices, their names, where the data set gives them.
    categories: Mapping[str, list[str]] = field(default_factory=dict)
    #: The columns that a reader has made other cells from, in lower case.
    used: frozenset[str] = frozenset()

    def with_cells(self, cells: Mapping[str, Any], used: Iterable[str] = ()) -> Self:
        """Return the row with these cells, which were made from the `used` columns."""
        return replace(self, cells={**self.cells, **cells}, used=self.used.union(map(fold, used)))

    def without_padding(self, column: str) -> Self:
        """Return the row without the nulls that Arrow has added to the objects in a cell."""
        return self.with_cells({column: _without_padding(self.cell(column))})

    def with_aliases(self, aliases: Mapping[str, tuple[str, ...]]) -> Self:
        """Return the row with each column that it lacks taken from the first alias that it has."""
        found = {
            column: alias
            for column, names in aliases.items()
            if not self.holds(column)
            for alias in names[::-1]
            if alias in self.cells
        }
        cells = {column: self.cells[alias] for column, alias in found.items()}
        names = {column: self.class_names(alias) for column, alias in found.items()}
        row = self.with_cells(cells, found.values())
        return replace(row, categories={**self.categories, **names})

    def class_names(self, column: str) -> list[str]:
        return next(
            (names for key, names in self.categories.items() if fold(key) == fold(column)), []
        )

    def has(self, column: str) -> bool:
        value = self.cell(column)
        return bool(value) if isinstance(value, dict | list) else self.get(column) is not None

    def structure(self, column: str) -> Any:
        """Read a cell that may be a list or an object, which a table holds as JSON or Python."""
        value = self.cell(column)
        if isinstance(value, dict | list) and value:
            return _with_numbers(value)
        if value == []:
            raise RaymergeError(f"{self.place}: '{column}' is empty. Fill it in or remove the row.")
        text = self.require(column)
        return text if (parsed := parse_literal(text)) is None else parsed

    def texts(self, column: str) -> list[str]:
        """Read a cell as a list of texts. One text counts, and so does ARC's `{"text": […]}`."""
        value = self.cell(column)
        value = value if isinstance(value, list) and value else self.structure(column)
        value = value.get("text", value) if isinstance(value, dict) else value
        items = value if isinstance(value, list) else [value]
        return [Row(self.place, {column: item}).get(column) or "" for item in items]

    def record(self) -> dict[str, Any]:
        """Return each column under its own name, and under that name in lower case."""
        return {name: _with_numbers(value) for name, value in self.cells.items()}

    def holds(self, column: str) -> bool:
        """Whether the row has this column, even if it is blank."""
        return _lookup(self.cells, column) is not _ABSENT

    def cell(self, column: str) -> Any:
        """Return a column's value. Dots lead into objects and lists, as in `answers.text.0`."""
        return None if (value := _lookup(self.cells, column)) is _ABSENT else value

    def get(self, column: str) -> str | None:
        """Return a cell as text, or None if it is absent or blank."""
        value = self.cell(column)
        if isinstance(value, Conversation):
            return value
        if isinstance(value, dict | list | bytes):
            raise RaymergeError(f"{self.place}: '{column}' isn't text. Give one string or number.")
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return None
        # A lone surrogate, half of an emoji that was cut in two, would crash the tokenizer.
        text = str(value).encode("utf-8", "replace").decode("utf-8")
        return text if text.strip() else None

    def require(self, column: str) -> str:
        if (text := self.get(column)) is not None:
            return text
        if self.holds(column):
            raise RaymergeError(f"{self.place}: '{column}' is empty. Fill it in or remove the row.")
        # A reader's own cells begin with a space, and an index column may have no name.
        named = ((key, cell) for key, cell in self.cells.items() if key[:1].strip())
        names = ", ".join(name for key, cell in named for name in _fields(key, cell))
        raise RaymergeError(
            f"{self.place}: no column '{column}' among {names:.300}. "
            "Rename the column, or name it under the task's `columns`."
        )

    def number(self, column: str) -> float:
        text = (
            unicodedata.normalize("NFKC", self.require(column))
            .strip()
            .replace("\N{MINUS SIGN}", "-")
        )
        # A decimal comma, unless it could as well part thousands.
        has_comma = re.fullmatch(r"[-+]?(0,\d+|\d+,(\d{1,2}|\d{4,}))", text)
        try:
            value = float(text.replace(",", ".") if has_comma else text)
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise RaymergeError(
                f"{self.place}: '{text:.60}' isn't a number. Write one, such as 3.5."
            )
        return value


def _lookup(holder: Any, path: str) -> Any:
    holder = parse_literal(holder) if isinstance(holder, str) else holder
    if isinstance(holder, list):
        holder = {str(index): item for index, item in enumerate(holder)}
    if not isinstance(holder, Mapping):
        return _ABSENT
    # A name with a dot in it comes before a path, so a flattened table reads alike.
    if (value := holder.get(path, holder.get(fold(path), _ABSENT))) is not _ABSENT:
        return value
    outer, dot, inner = path.partition(".")
    return _lookup(holder.get(outer, holder.get(fold(outer))), inner) if dot else _ABSENT


def _fields(name: str, value: Any) -> list[str]:
    if name.startswith(" "):
        # It is a reader's own cell.
        return []
    return [f"{name}.{key}" for key in value] if isinstance(value, dict) and value else [name]


def whole_number(text: str) -> int | None:
    """Parse a number from 0 up, however a spreadsheet wrote it: `1`, `1.00` or `1e+00`."""
    is_numeral = re.fullmatch(r"\d{1,9}(\.\d*)?([eE]\+?0*\d)?", text)
    return int(float(text)) if is_numeral and float(text).is_integer() else None


def text_key(row: Row, column: str) -> str:
    is_text = not isinstance(row.cell(column), dict | list)
    text = row.require(column) if is_text else json.dumps(row.cell(column), default=str)
    return fold_text(text)


def fold_text(text: str) -> str:
    """Return the text in a form that ignores letter case and spaces."""
    return " ".join(text.casefold().split())


def _without_padding(value: Any) -> Any:
    if isinstance(value, Struct):
        return {key: _without_padding(item) for key, item in value.items() if item is not None}
    return list(map(_without_padding, value)) if isinstance(value, list) else value


def _with_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_numbers, value))
    return json.loads(value) if isinstance(value, Numeral) else value
