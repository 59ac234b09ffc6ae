"""Reading the rows of a file, a folder or pattern of files, or a data set."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from operator import ne
from pathlib import Path
from typing import Any

from raymerge.config.values import HubData
from raymerge.errors import RaymergeError
from raymerge.storage.text import encoding_of, inner_suffix, stated_for, with_stated
from raymerge.tasks.data.formats.arrow_rows import Categories, arrow_records, parquet_records
from raymerge.tasks.data.formats.conll import CONLL_SUFFIXES, conll_records
from raymerge.tasks.data.formats.hub import dataset_records, is_saved_dataset, load_dataset
from raymerge.tasks.data.formats.json_rows import json_records
from raymerge.tasks.data.formats.tables import Records, csv_records, fold, workbook_records
from raymerge.tasks.data.row import ReorderedNames, Row
from raymerge.tasks.data.rows import Rows, Unread
from raymerge.tasks.data.shards import shards_of
from raymerge.tasks.data.unused import unused_files

#: Given a file, and the columns of which a header has one.
Reader = Callable[[Path, Sequence[str]], tuple[Records, Categories]]
READERS: dict[str, Reader] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), lambda path, _: (json_records(path), {})),
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), lambda *given: (csv_records(*given), {})),
    **dict.fromkeys(CONLL_SUFFIXES, lambda path, _: (conll_records(path), {})),
    ".xlsx": lambda *given: (workbook_records(*given), {}),
    ".parquet": lambda path, _: parquet_records(path),
    ".arrow": lambda path, _: arrow_records(path),
}
#: A smaller source is held, and all its rows are checked.
HELD_BYTES = 8 * 10**6
_COMPRESSION_RATIO = 5
_BINARY = (".xlsx", ".parquet", ".arrow")


def read_rows(
    source: Path | HubData, *key_columns: str, readers: Mapping[str, Reader] = READERS
) -> Rows:
    """Read a source's rows. In a table, the header is the first line that has a key column."""
    parts: list[Callable[[], tuple[Records, Categories]]]
    shards: list[Path] = []
    skipped: list[str] = []
    if isinstance(source, HubData) or is_saved_dataset(source):
        dataset = load_dataset(source)
        parts = [partial(dataset_records, source, dataset)]
        size, content = dataset.data.nbytes, [dataset._fingerprint]
    else:
        shards, skipped = shards_of(source, readers)
        shards = [with_stated(path, stated_for(source)) for path in shards]
        parts = [partial(_reader(path, readers), path, key_columns) for path in shards]
        size = sum(map(_rough_size, shards))
        content = [(path, path.stat().st_ctime_ns) for path in shards]

    def each() -> Iterator[Unread]:
        first: Categories = {}
        for part in parts:
            records, categories = part()
            for column, names in categories.items():
                if any(map(ne, names, first.setdefault(fold(column), names))):
                    categories[column] = ReorderedNames(names)
            yield from (partial(_row, place, record, categories) for place, record in records)

    notices = (*unused_files(source, skipped), *_guessed_encodings(source, shards))
    rows = Rows(each, (*content, *key_columns, *stated_for(source).items()), notices)
    if not (rows := Rows.of(iter(rows), rows.notices) if size <= HELD_BYTES else rows):
        raise RaymergeError(f"{source} has no rows. Add some, or name another file.")
    return rows


def _guessed_encodings(source: Path | HubData, shards: Iterable[Path]) -> list[str]:
    """Return a notice if an encoding other than Unicode was detected, since it may be wrong."""
    found = {encoding_of(path) for path in shards if inner_suffix(path) not in _BINARY}
    guessed = sorted(name for name in found if not name.lower().startswith("utf"))
    if not guessed or "encoding" in stated_for(source):
        return []
    return [
        f"{source} isn't UTF-8, and is read as {' and '.join(guessed)}, which is a guess. "
        f"To confirm or correct it, name the file as {{path: FILE, encoding: {guessed[0]}}}."
    ]


def _reader(path: Path, readers: Mapping[str, Reader]) -> Reader:
    suffix = inner_suffix(path)
    if suffix in _BINARY and suffix != path.suffix.lower():
        raise RaymergeError(
            f"{path}: a {suffix} file can't be read while it is packed. Unpack this one."
        )
    if suffix not in readers:
        raise RaymergeError(
            f"{path}: unknown file type. Use .jsonl, .csv, .tsv, .xlsx or .parquet."
        )
    return readers[suffix]


def _rough_size(path: Path) -> int:
    suffix = path.suffix.lower()
    if suffix == ".xlsx":
        # It is read whole for every pass.
        return 0
    is_packed = suffix == ".parquet" or suffix != inner_suffix(path)
    return path.stat().st_size * (_COMPRESSION_RATIO if is_packed else 1)


def _row(place: str, record: Any, categories: Categories) -> Row:
    record = record() if callable(record) else record
    if not isinstance(record, dict):
        raise RaymergeError(f'{place}: a row must be an object, such as {{"text": "…"}}.')
    return Row(place, {fold(key): value for key, value in record.items()} | record, categories)
