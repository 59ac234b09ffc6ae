"""The rows of a CSV, TSV or xlsx file, under the first line that names the wanted column."""

import csv
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, time
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

from raymerge.errors import RaymergeError
from raymerge.storage.text import inner_suffix, require_at_most, stated_for, text_lines
from raymerge.tasks.data.formats.quoting import quotes_are_text

#: Each row's place, and its cells by column or a function that parses them.
Records = Iterator[tuple[str, Any]]
#: Of a file that can't be read a line at a time.
MAX_WHOLE_BYTES = 10**9
LINES_ABOVE_THE_HEADER = 20
# Whether quotes are text is judged on this much of a file. No cell is longer.
_JUDGED_CHARACTERS = 8 * 10**6


def numbered(source: object, records: Iterable[Any]) -> Records:
    return ((f"{source}, row {number}", record) for number, record in enumerate(records, start=1))


@lru_cache(maxsize=1024)
def fold(column: str) -> str:
    return column.strip().casefold().replace(" ", "_")


def csv_records(path: Path, key_columns: Sequence[str], keeps_blanks: bool = False) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), _JUDGED_CHARACTERS))
    start, delimiter, header = _find_header(path, key_columns)
    body, opening, size = islice(text_lines(path), start, None), [], 0
    while size < _JUDGED_CHARACTERS and (line := next(body, "")):
        opening.append(line)
        size += len(line)
    if quoting := stated_for(path).get("quoting"):
        is_raw = quoting == "none"
    else:
        is_raw = delimiter == "\t" and quotes_are_text(path, "".join(opening), start, len(header))
    reader = csv.reader(
        chain(opening, body),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if is_raw else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
        strict=True,
    )
    try:
        lines = ((f"{path}:{start + reader.line_num}", cells) for cells in reader)
        yield from _under(header, lines, "Quote the cell's text.", keeps_blanks)
    except csv.Error as error:
        raise RaymergeError(
            f"{path}:{start + reader.line_num}: {error}. "
            "Put the cell in quotes, and double each quote inside it. If the file's quotes are all "
            "text, name it as {path: FILE, quoting: none}."
        ) from None


def workbook_records(path: Path, key_columns: Sequence[str], keeps_blanks: bool = False) -> Records:
    sheets = {
        name: found
        for name, lines in _sheets(path).items()
        if (found := _from_the_header(lines, key_columns))
    }
    if not sheets:
        raise _no_header(path, key_columns)
    if len(sheets) > 1:
        raise RaymergeError(
            f"{path}: the sheets {', '.join(sheets)} all have a column '{key_columns[0]}'. "
            "Give each a file of its own."
        )
    (((_, header), *lines),) = sheets.values()
    return _under(header, lines, "Give that column a heading.", keeps_blanks)


def _sheets(path: Path) -> dict[str, list[tuple[str, list[Any]]]]:
    """Read the visible sheets. A formula gives the value that was saved with it."""
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            require_at_most(MAX_WHOLE_BYTES, sum(x.file_size for x in archive.infolist()), path)
        # It warns of styles and extensions, which hold no rows.
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            sheets = {}
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                # Some programs state a wrong size, by which rows would be lost.
                sheet.reset_dimensions()
                if sheet.sheet_state == "visible":
                    sheets[sheet.title] = [
                        (f"{path}, sheet {sheet.title}, row {number}", list(map(_value, cells)))
                        for number, cells in enumerate(sheet.iter_rows(), start=1)
                    ]
            return sheets
    except RaymergeError:
        raise
    except Exception:  # zipfile, the XML parser and openpyxl each have errors of their own.
        raise RaymergeError(f"{path} isn't a whole xlsx file. Save it again.") from None


def _value(cell: Any) -> Any:
    """Return a cell as the sheet shows it, or None for a failed formula."""
    value = cell.value
    if value is None or cell.data_type == "e":
        return ""
    if isinstance(value, datetime) and value.time() == time():
        return value.date()
    if type(value) is int and set(cell.number_format) == {"0"}:
        return str(value).zfill(len(cell.number_format))
    if isinstance(value, str):
        return value.replace("_x000D_\n", "\n")
    return value


def _from_the_header(
    lines: list[tuple[str, list[Any]]], key_columns: Sequence[str]
) -> list[tuple[str, list[Any]]]:
    for index, (place, cells) in enumerate(islice(lines, LINES_ABOVE_THE_HEADER)):
        if _is_header(list(map(str, cells)), key_columns, place):
            return lines[index:]
    return []


def _under(
    header: Sequence[Any], lines: Iterable[tuple[str, list[Any]]], fix: str, keeps_blanks: bool
) -> Records:
    """Pair each line's cells with the headings. A blank line, if it is kept, has no cells."""
    names = list(map(str, header))
    for place, cells in lines:
        if any(str(cell).strip() for cell in cells[len(names) :]):
            raise RaymergeError(f"{place}: more cells than headings. {fix}")
        if any(str(cell).strip() for cell in cells):
            yield place, dict.fromkeys(names) | dict(zip(names, cells, strict=False))
        elif keeps_blanks:
            yield place, {}


def _find_header(path: Path, key_columns: Sequence[str]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(islice(text_lines(path), LINES_ABOVE_THE_HEADER), start=1):
        for delimiter in ",;\t|" if inner_suffix(path) == ".csv" else "\t,;|":
            cells = csv.reader([line.rstrip("\n")], delimiter=delimiter, skipinitialspace=True)
            if _is_header(header := next(cells, []), key_columns, f"{path}:{number}"):
                return number, delimiter, header
    raise _no_header(path, key_columns)


def _is_header(cells: Sequence[str], key_columns: Sequence[str], place: str) -> bool:
    names = [fold(cell) for cell in cells if cell.strip()]
    has_key = any(
        fold(x) in names for column in key_columns for x in (column, column.partition(".")[0])
    )
    if has_key and len(set(names)) < len(names):
        raise RaymergeError(f"{place}: a heading is repeated. Rename one.")
    return has_key


def _no_header(path: Path, key_columns: Sequence[str]) -> RaymergeError:
    return RaymergeError(
        f"{path}: no header with a column '{key_columns[0]}'. "
        "Add one, or name the column under the task's `columns`."
    )
