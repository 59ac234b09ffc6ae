"""The rows of a Parquet file, or of a `datasets` table, a batch at a time."""

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from raymerge.errors import RaymergeError
from raymerge.tasks.data.tables import Records, numbered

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
    categories = {}
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        described = json.loads(file.schema_arrow.metadata[b"huggingface"])
        categories = categories_of(described["info"]["features"])
    return batch_records(path, batches()), categories


def categories_of(features: dict[str, Any]) -> Categories:
    """Find the columns of classes, or of lists of them, in a data set's described features."""
    found = {}
    for column, feature in features.items():
        feature = feature[0] if isinstance(feature, list) else feature
        feature = feature.get("feature", feature)
        if feature.get("_type") == "ClassLabel":
            found[column] = feature["names"]
    return found


def batch_records(source: object, batches: Iterable[Any], views: Collection[str] = ()) -> Records:
    """Convert a batch only if a row of it is read. The `views` columns are left as they are."""

    def columns_of(batch: Any) -> dict[str, Any]:
        return {x: batch[x] if x in views else batch[x].to_pylist() for x in batch.column_names}

    def record(columns: Any, index: int) -> dict[str, Any]:
        return {name: cells[index] for name, cells in columns().items()}

    def unread() -> Iterator[Any]:
        for batch in batches:
            columns = cache(partial(columns_of, batch))
            yield from (partial(record, columns, index) for index in range(len(batch)))

    return numbered(source, unread())
