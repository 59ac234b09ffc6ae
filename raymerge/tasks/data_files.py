"""Reading the rows of a JSON Lines, JSON, CSV, TSV or Parquet file, or of a hub data set."""

import ast
import csv
import io
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from raymerge.errors import RaymergeError
from raymerge.files import read_text
from raymerge.job_values import DataSource
from raymerge.tasks.hub_data import hub_records

Records = Iterator[tuple[str, Any]]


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
            (own for key, own in self.categories.items() if _fold(key) == _fold(column)), []
        )

    def has(self, column: str) -> bool:
        value = self.cell(column)
        return bool(value) if isinstance(value, dict | list) else self.get(column) is not None

    def structure(self, column: str) -> Any:
        """A cell that may be a list or an object. A table holds those as JSON, or as Python."""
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
        """A list of texts, or one text as a list. ARC's `{"text": […]}` is such a list too."""
        value = self.cell(column)
        value = value if isinstance(value, list) and value else self.structure(column)
        value = value.get("text", value) if isinstance(value, dict) else value
        items = value if isinstance(value, list) else [value]
        return [Row(self.place, {column: item}).get(column) or "" for item in items]

    def record(self) -> dict[str, Any]:
        """Each column under its own name, and under that name in lower case."""
        return {name: _with_numbers(value) for name, value in self.cells.items()}

    def cell(self, column: str) -> Any:
        return self.cells.get(column, self.cells.get(_fold(column)))

    def get(self, column: str) -> str | None:
        """The cell as text, or None if it is absent or blank."""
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
        if _fold(column) in self.cells:
            raise RaymergeError(f"{self.place}: '{column}' is empty. Fill it in or remove the row.")
        raise RaymergeError(
            f"{self.place}: no column '{column}' among {', '.join(self.cells):.200}. "
            "Rename the column, or name it under the task's `columns`."
        )


def read_rows(source: DataSource, key_column: str) -> list[Row]:
    """In a table, the header is the first line that has `key_column`."""
    records, categories = _records(source, key_column)
    rows = []
    for place, record in records:
        if not isinstance(record, dict):
            raise RaymergeError(f'{place}: a row must be an object, such as {{"text": "…"}}.')
        cells = {_fold(key): value for key, value in record.items()} | record
        rows.append(Row(place, cells, categories))
    if not rows:
        raise RaymergeError(f"{source} has no rows. Add some, or name another file.")
    return rows


def _records(source: DataSource, key_column: str) -> tuple[Records, dict[str, list[str]]]:
    if not isinstance(source, Path):
        records, categories = hub_records(source)
        return _numbered(source, records), categories
    if source.is_dir():
        raise RaymergeError(f"{source} is a folder, which only an image task reads. Name a file.")
    match source.suffix.lower():
        case ".jsonl" | ".ndjson" | ".json":
            return _json_records(source), {}
        case ".csv" | ".tsv":
            return _table_records(source, key_column), {}
        case ".parquet":
            return _parquet_records(source)
    raise RaymergeError(f"{source}: unknown file type. Use .jsonl, .json, .csv or .parquet.")


def _numbered(source: DataSource, records: Iterable[Any]) -> Records:
    return ((f"{source}, row {number}", own) for number, own in enumerate(records, start=1))


def _with_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_numbers, value))
    return json.loads(value) if isinstance(value, _Numeral) else value


def _fold(column: str) -> str:
    return column.strip().casefold().replace(" ", "_")


def _json_records(path: Path) -> Records:
    text = read_text(path)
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
        return json.loads(text, parse_float=_Numeral, parse_int=_Numeral)
    except json.JSONDecodeError as error:
        raise RaymergeError(
            f"{path}:{first_line + error.lineno - 1}: invalid JSON at column {error.colno} "
            f"({error.msg}). Write one object on each line, or one list of objects."
        ) from None
    except RecursionError:
        raise RaymergeError(f"{path}:{first_line}: nested too deeply. Use flat rows.") from None


def _table_records(path: Path, key_column: str) -> Records:
    text = read_text(path)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    start, delimiter, header = _find_header(text, path, key_column)
    body = io.StringIO("\n".join(text.split("\n")[start:]))
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            place = f"{path}:{start + reader.line_num}"
            if any(cell.strip() for cell in cells[len(header) :]):
                raise RaymergeError(f"{place}: more cells than headings. Quote the cell's text.")
            if any(cell.strip() for cell in cells):
                yield place, dict.fromkeys(header) | dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise RaymergeError(
            f"{path}:{start + reader.line_num}: {error}. "
            "Put the cell in quotes, and double each quote inside it."
        ) from None


def _find_header(text: str, path: Path, key_column: str) -> tuple[int, str, list[str]]:
    for number, line in enumerate(text.split("\n", 20)[:20], start=1):
        for delimiter in "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|":
            header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [_fold(cell) for cell in header if cell.strip()]
            if _fold(key_column) in names:
                if len(set(names)) < len(names):
                    raise RaymergeError(f"{path}:{number}: a heading is repeated. Rename one.")
                return number, delimiter, header
    raise RaymergeError(
        f"{path}: no header with a column '{key_column}'. "
        "Add one, or name the column under the task's `columns`."
    )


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
            column: own["names"]
            for column, own in features.items()
            if isinstance(own, dict) and own.get("_type") == "ClassLabel"
        }
    return _numbered(path, table.to_pylist()), categories
