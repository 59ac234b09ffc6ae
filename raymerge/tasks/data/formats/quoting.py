"""Whether a table's double quotes enclose cells, as Excel writes them, or are plain text."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

from raymerge.errors import RaymergeError


def quotes_are_text(path: Path, body: str, start: int, delimiter: str, width: int) -> bool:
    """Tell the two apart in `body`, which follows `start` lines that end in `width` headings.

    Most TSV files are written with no quoting. Read with it, a quote that opens one row and a
    quote that ends a later one would make one cell of all the rows between them.
    """
    if '"' not in body:
        return False
    lines = [line.split(delimiter) for line in body.split("\n")]

    def is_row(cells: list[str]) -> bool:
        return len(cells) >= width and not "".join(cells[width:]).strip()

    are_all_rows = all(is_row(cells) for cells in lines if _has_text(cells))
    is_tabbed = delimiter == "\t"
    try:
        records = [
            (first, last, cells)
            for first, last, cells in _records(body, delimiter)
            if any('"' in cell for cell in lines[first])
        ]
    except csv.Error:
        return is_tabbed and are_all_rows
    for first, last, cells in records:
        spanned = list(filter(_has_text, lines[first:last]))
        if not all(map(is_row, spanned)) or (len(spanned) < 2 and len(cells) >= width):
            continue
        if is_tabbed:
            # No cell holds tabs just where the columns would put them, for line after line.
            if are_all_rows and (len(cells) != width or (width > 1 and len(spanned) > 2)):
                return True
        elif not (are_all_rows and width > 1 and len(spanned) > 1 and _is_terse(spanned)):
            continue
        raise RaymergeError(
            f"{path}:{start + first + 1}: the quote here may be text, or may open a cell that ends "
            f"on line {start + last}. Save the rows as JSON Lines or xlsx."
        )
    return is_tabbed and are_all_rows and _has_only_bare_quotes(lines)


def _records(body: str, delimiter: str) -> Iterator[tuple[int, int, list[str]]]:
    """Yield the bounds of the lines, and the cells, of each record as quoting reads it."""
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True, strict=True)
    first = 0
    for cells in reader:
        yield first, reader.line_num, cells
        first = reader.line_num


def _has_text(cells: list[str]) -> bool:
    return any(map(str.strip, cells))


def _is_terse(lines: list[list[str]]) -> bool:
    """Whether no delimiter is followed by a space or a line end, as a comma in prose is."""
    return all(cell[:1].strip() for cells in lines for cell in cells)


def _has_only_bare_quotes(lines: list[list[str]]) -> bool:
    """Whether a quote stands inside an unquoted cell, and none is doubled, as quoting would."""
    cells = [cell.strip() for line in lines for cell in line if '"' in cell]
    is_doubled = any(cell.startswith('"') and '""' in cell for cell in cells)
    return not is_doubled and any(not cell.startswith('"') for cell in cells)
