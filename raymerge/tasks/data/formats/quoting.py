"""Tells whether a TSV file's double quotes enclose cells, as Excel's do, or are plain text."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

from raymerge.errors import RaymergeError


def quotes_are_text(path: Path, body: str, start: int, width: int) -> bool:
    """Return whether quotes are text in `body`, the rows below a header on line `start`.

    Most TSV files are written with no quoting. Read with it, a quote that opens one row and a
    quote that ends a later one would make one cell of all the rows between them.
    """
    if '"' not in body:
        return False
    lines = [line.split("\t") for line in body.split("\n")]

    def is_row(cells: list[str]) -> bool:
        return len(cells) >= width and not "".join(cells[width:]).strip()

    are_all_rows = all(is_row(cells) for cells in lines if _has_text(cells))
    try:
        records = [
            (first, last, cells)
            for first, last, cells in _records(body)
            if any('"' in cell for cell in lines[first])
        ]
    except csv.Error:
        return are_all_rows
    for first, last, cells in records:
        spanned = list(filter(_has_text, lines[first:last]))
        if not all(map(is_row, spanned)) or (len(spanned) < 2 and len(cells) >= width):
            continue
        # No cell holds tabs just where the columns would put them, for line after line.
        if are_all_rows and (len(cells) != width or (width > 1 and len(spanned) > 2)):
            return True
        raise RaymergeError(
            f"{path}:{start + first + 1}: the quote here may be text, or may open a cell that ends "
            f"on line {start + last}. Name the file as {{path: FILE, quoting: none}} if it is "
            "text, or else with `quoting: standard`."
        )
    return are_all_rows and _has_only_bare_quotes(lines)


def _records(body: str) -> Iterator[tuple[int, int, list[str]]]:
    """Yield each record's first line, end line and cells, reading quotes as Excel does."""
    reader = csv.reader(io.StringIO(body), delimiter="\t", skipinitialspace=True, strict=True)
    first = 0
    for cells in reader:
        yield first, reader.line_num, cells
        first = reader.line_num


def _has_text(cells: list[str]) -> bool:
    return any(map(str.strip, cells))


def _has_only_bare_quotes(lines: list[list[str]]) -> bool:
    """Return whether some unquoted cell has a quote, and no quoted cell has a doubled one."""
    cells = [cell.strip() for line in lines for cell in line if '"' in cell]
    is_doubled = any(cell.startswith('"') and '""' in cell for cell in cells)
    return not is_doubled and any(not cell.startswith('"') for cell in cells)
