"""Reading the rows of a JSON Lines, JSON, CSV, TSV, xlsx or Parquet file, or of a hub data set."""

import ast
import json
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raymerge.config.values import DataPart, DataSource, HubData
from raymerge.errors import RaymergeError
from raymerge.storage.files import read_text
from raymerge.tasks.data.hub import hub_records
from raymerge.tasks.data.splitting import rows_in
from raymerge.tasks.data.tables import MAX_TEXT_BYTES, Records, csv_records, fold, workbook_records

_MAX_LEVELS = 100


class _Numeral(str):
    """A JSON number, as it was typed."""


@dataclass(frozen=True)
class Row:
    place: str
    cells: Mapping[str, Any]
    #: For each column of class indices, their names, where the data set gives them.
    categories: Mapping[str, list[str]] = field(default_factory=dict)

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
        if text.lstrip().startswith(("[", "{")):
            for parse in (json.loads, ast.literal_eval):
                with suppress(ValueError, SyntaxError, RecursionError):
                    return parse(text.strip())
        return text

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

    def cell(self, column: str) -> Any:
        return self.cells.get(column, self.cells.get(fold(column)))

    def get(self, column: str) -> str | None:
        """Return a cell as text, or None if it is absent or blank."""
        value = self.cell(column)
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
        if fold(column) in self.cells:
            raise RaymergeError(f"{self.place}: '{column}' is empty. Fill it in or remove the row.")
        raise RaymergeError(
            f"{self.place}: no column '{column}' among {', '.join(self.cells):.200}. "
            "Rename the column, or name it under the task's `columns`."
        )


def whole_number(text: str) -> int | None:
    """Parse a number from 0 up, however a spreadsheet wrote it: `1`, `1.00` or `1e+00`."""
    is_numeral = re.fullmatch(r"\d{1,9}(\.\d*)?([eE]\+?0*\d)?", text)
    return int(float(text)) if is_numeral and float(text).is_integer() else None


def read_rows(source: DataSource, key_column: str) -> list[Row]:
    """Read a source's rows. In a table, the header is the first line that has `key_column`."""
    if isinstance(source, DataPart):
        rows = read_rows(source.whole, key_column)
        return rows_in(source, rows, [text_key(row, key_column) for row in rows])
    records, categories = _records(source, key_column)
    rows = []
    for place, record in records:
        if not isinstance(record, dict):
            raise RaymergeError(f'{place}: a row must be an object, such as {{"text": "…"}}.')
        cells = {fold(key): value for key, value in record.items()} | record
        rows.append(Row(place, cells, categories))
    if not rows:
        raise RaymergeError(f"{source} has no rows. Add some, or name another file.")
    return rows


def text_key(row: Row, column: str) -> str:
    is_text = not isinstance(row.cell(column), dict | list)
    text = row.require(column) if is_text else json.dumps(row.cell(column), default=str)
    return fold_text(text)


def fold_text(text: str) -> str:
    """Return the text in a form that ignores letter case and spaces."""
    return " ".join(text.casefold().split())


def _records(source: Path | HubData, key_column: str) -> tuple[Records, dict[str, list[str]]]:
    if not isinstance(source, Path):
        records, categories = hub_records(source)
        return _numbered(source, records), categories
    if source.is_dir():
        raise RaymergeError(f"{source} is a folder, which only an image task reads. Name a file.")
    match source.suffix.lower():
        case ".jsonl" | ".ndjson" | ".json":
            return _json_records(source), {}
        case ".csv" | ".tsv" | ".tab" | ".txt":
            return csv_records(source, key_column), {}
        case ".xlsx":
            return workbook_records(source, key_column), {}
        case ".parquet":
            return _parquet_records(source)
    raise RaymergeError(f"{source}: unknown file type. Use .jsonl, .csv, .tsv, .xlsx or .parquet.")


def _numbered(source: DataSource, records: Iterable[Any]) -> Records:
    return ((f"{source}, row {number}", record) for number, record in enumerate(records, start=1))


def _with_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_numbers, value))
    return json.loads(value) if isinstance(value, _Numeral) else value


def _json_records(path: Path) -> Records:
    text = read_text(path, MAX_TEXT_BYTES)
    if text.lstrip().startswith("["):
        yield from _numbered(path, _parse_json(text, path, first_line=1))
        return
    # Not splitlines(), which would also split at separators that JSON allows inside strings.
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            yield f"{path}:{number}", _parse_json(line.lstrip("\ufeff"), path, number)


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        # Numbers stay as they were typed, so that the answer 1.50 doesn't become 1.5.
        content = json.loads(text, parse_float=_Numeral, parse_int=_Numeral)
        if text.count("[") + text.count("{") <= _MAX_LEVELS or _is_shallow(content):
            return content
    except json.JSONDecodeError as error:
        raise RaymergeError(
            f"{path}:{first_line + error.lineno - 1}: invalid JSON at column {error.colno} "
            f"({error.msg}). Write one object on each line, or one list of objects."
        ) from None
    except RecursionError:
        pass
    raise RaymergeError(f"{path}:{first_line}: nested over {_MAX_LEVELS} deep. Use flat rows.")


def _is_shallow(content: Any) -> bool:
    level = [content] if isinstance(content, dict | list) else []
    for _ in range(_MAX_LEVELS):
        held = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in held for item in items if isinstance(item, dict | list)]
    return not level


def _parquet_records(path: Path) -> tuple[Records, dict[str, list[str]]]:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.read_table(path)
    except (OSError, pyarrow.ArrowException):
        raise RaymergeError(f"{path} isn't a whole Parquet file. Export it again.") from None
    categories = {}
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(table.schema.metadata[b"huggingface"])["info"]["features"]
        categories = {
            column: feature["names"]
            for column, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
        }
    return _numbered(path, table.to_pylist()), categories
