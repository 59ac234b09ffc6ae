"""Naming the columns and files that a reader leaves unused, unless they are harmless."""

import re
from collections.abc import Collection, Iterable, Sequence

from raymerge.tasks.data.formats.tables import fold
from raymerge.tasks.data.row import Row

# What data sets commonly say about a row, and no model is shown.
_HARMLESS = re.compile(
    r"|#|no\.?|unnamed:.*|__index_level_\d+__|(.*[_.-])?(id|ids|idx|index|uid|uuid|guid|url)|key"
    r"|(q|p|s|doc|row)_?(id|no|num|number)|split|subset|source|(data_)?source|dataset|file(_?name)?"
    r"|date|time(stamp)?|(created|updated)_(at|utc)|lang(uage)?s?|licen[cs]e|meta(data)?"
    r"|category|domain|genre|label_(text|name)s?|(pos|chunk)(_tags?)?|attention_mask"
)
_NAMES_SHOWN = 8


def unused_columns(source: object, rows: Iterable[Row], read: Collection[str]) -> list[str]:
    """Return a notice of the columns that hold something in these rows, and that nothing reads."""
    settled = {fold(name) for column in read for name in (column, column.partition(".")[0])}
    unused: list[str] = []
    for row in rows:
        for name in row.cells:
            if (column := fold(name)) in settled or column in row.used:
                continue
            # A reader's own cells have a leading space, and no folded twin as a file's do.
            if column not in row.cells or _HARMLESS.fullmatch(column):
                settled.add(column)
            elif _holds_something(row, name):
                settled.add(column)
                unused.append(f"'{column}'")
    if not unused:
        return []
    return [
        f"{source}: {_listed('column', sorted(unused))} used. If the task needs such a column, "
        "name it under `columns`, or join it to one that is used."
    ]


def unused_files(folder: object, names: Sequence[str]) -> list[str]:
    """Return a notice of these files of a folder, which weren't read."""
    if not names:
        return []
    return [
        f"{folder}: {_listed('file', names)} read. If such a file holds rows, rename it or save it "
        "as the others are."
    ]


def _holds_something(row: Row, column: str) -> bool:
    if isinstance(cell := row.cell(column), str | float | list | dict | None):
        return row.has(column) and cell not in ("[]", "{}")
    return True


def _listed(noun: str, names: Sequence[str]) -> str:
    rest = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    shown = ", ".join(names[:_NAMES_SHOWN]) + rest
    return f"the {noun}s {shown} aren't" if names[1:] else f"the {noun} {shown} isn't"
