"""The rows of a Parquet or Arrow file, or of a `datasets` table, a batch at a time."""

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from raymerge.errors import RaymergeError
from raymerge.tasks.data.formats.tables import Records, numbered
from raymerge.tasks.data.row import Struct

#: For each column of class indices, their names.
Categories = dict[str, list[str]]
BATCH_ROWS = 256


def parquet_records(path: Path) -> tuple[Records, Categories]:
    import pyarrow
    import pyarrow.parquet

    damaged = RaymergeError(f"{path} isn't a whole Parquet file. Export it again.")

    def batches() -> Iterator[Any]:
        try:
            yield from file.iter_batches(BATCH_ROWS, use_threads=False)
        except (OSError, pyarrow.ArrowException):
            raise damaged from None

    try:
        file = pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
    except (OSError, pyarrow.ArrowException):
        raise damaged from None
    return batch_records(path, batches()), _described_categories(file.schema_arrow)


def arrow_records(path: Path) -> tuple[Records, Categories]:
    """Read Arrow's stream format, which `datasets` writes, or its file format."""
    import pyarrow

    damaged = RaymergeError(f"{path} isn't a whole Arrow file. Export it again.")
    try:
        mapped = pyarrow.memory_map(str(path))
        is_file = mapped.read_at(6, 0) == b"ARROW1"
        table = (pyarrow.ipc.open_file if is_file else pyarrow.ipc.open_stream)(mapped).read_all()
    except (OSError, pyarrow.ArrowException):
        raise damaged from None
    return batch_records(path, table.to_batches(BATCH_ROWS)), _described_categories(table.schema)


def _described_categories(schema: Any) -> Categories:
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        return categories_of(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    return {}


def categories_of(features: dict[str, Any]) -> Categories:
    """Return the class names of each `ClassLabel` column, or list of them, in `features`."""
    found: Categories = {}
    for column, feature in features.items():
        feature = feature[0] if isinstance(feature, list) else feature
        if "_type" not in feature:
            found |= categories_of({f"{column}.{key}": inner for key, inner in feature.items()})
            continue
        feature = feature.get("feature", feature)
        if feature.get("_type") == "ClassLabel":
            found[column] = feature["names"]
    return found


def batch_records(source: object, batches: Iterable[Any], views: Collection[str] = ()) -> Records:
    """Yield rows, converting a batch only if one is read. `views` columns stay Arrow values."""

    def columns_of(batch: Any) -> dict[str, Any]:
        return {x: batch[x] if x in views else _cells(batch[x]) for x in batch.column_names}

    def record(columns: Any, index: int) -> dict[str, Any]:
        return {name: cells[index] for name, cells in columns().items()}

    def unread() -> Iterator[Any]:
        for batch in batches:
            columns = cache(partial(columns_of, batch))
            yield from (partial(record, columns, index) for index in range(len(batch)))

    return numbered(source, unread())


def _cells(column: Any) -> list[Any]:
    cells: list[Any] = column.to_pylist()
    has_objects = any(x in str(column.type) for x in ("struct<", "map<", ": extension<arrow.json"))
    return [_nested(cell, column.type) for cell in cells] if has_objects else cells


def _nested(value: Any, kind: Any) -> Any:
    """Return a nested value with its structs marked, its maps as objects, and its JSON parsed."""
    import pyarrow

    if value is None:
        return None
    if pyarrow.types.is_struct(kind):
        return Struct((x.name, _nested(value[x.name], x.type)) for x in kind)
    if pyarrow.types.is_map(kind):
        return {key: _nested(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_nested(item, kind.value_type) for item in value]
    if getattr(kind, "extension_name", None) == "arrow.json":
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value
