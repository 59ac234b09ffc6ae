"""Data sets by their hub names, read through `datasets`."""

from collections.abc import Iterator
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any
from unittest import mock

from huggingface_hub import dataset_info

from raymerge.config.values import HubData
from raymerge.errors import RaymergeError
from raymerge.storage.hub_limit import HubLimitError, patiently


@cache
def pinned(source: HubData) -> HubData:
    """Pin a data set to the commit that this process reads, which offline is the latest copy."""
    if Path(source.dataset).is_dir():
        return source
    try:
        commit = patiently(partial(dataset_info, source.dataset, revision=source.revision)).sha
    except HubLimitError:
        raise
    except Exception:  # Loading it comes next, and says why.
        return source
    return source.model_copy(update={"revision": commit})


def hub_records(source: HubData) -> tuple[Iterator[dict[str, Any]], dict[str, list[str]]]:
    """Return the rows, with images undecoded, and the names of each column's classes."""
    import datasets

    datasets.disable_progress_bars()
    try:
        # Or each load is reported to an address outside the hub.
        with mock.patch("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False):
            load = partial(datasets.load_dataset, source.dataset, source.config)
            rows = patiently(partial(load, split=source.split, revision=pinned(source).revision))
    except HubLimitError:
        raise
    except Exception as error:  # Its errors share no base class with its HTTP layer's.
        reason = " ".join(str(error).split())
        raise RaymergeError(
            f"{source} can't be loaded ({reason:.300}). Correct `dataset`, `config` or `split`, "
            "or log in with `hf auth login`."
        ) from None
    names = {
        column: feature.names
        for column, feature in rows.features.items()
        if isinstance(feature, datasets.ClassLabel)
    }
    images = {
        column for column, feature in rows.features.items() if isinstance(feature, datasets.Image)
    }

    def records(table: Any) -> Iterator[dict[str, Any]]:
        # An image stays a view of the mapped file, since most of a large set goes unread.
        cells = [
            table[column_name] if column_name in images else table[column_name].to_pylist()
            for column_name in table.column_names
        ]
        return (dict(zip(table.column_names, row, strict=True)) for row in zip(*cells, strict=True))

    return chain.from_iterable(map(records, rows.with_format("arrow").iter(1024))), names
