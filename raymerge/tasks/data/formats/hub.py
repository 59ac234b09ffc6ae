"""Data sets by their hub names or from `save_to_disk`, read through `datasets`."""

from functools import cache, partial
from operator import ne
from pathlib import Path
from typing import Any
from unittest import mock

from huggingface_hub import dataset_info

from raymerge.config.values import HubData
from raymerge.errors import RaymergeError
from raymerge.storage.remote.hub_limit import HubLimitError, retrying_on_429
from raymerge.tasks.data.formats.arrow_rows import (
    BATCH_ROWS,
    Categories,
    batch_records,
    categories_of,
    parquet_records,
)
from raymerge.tasks.data.formats.tables import Records

_SPLITS_FILE = "dataset_dict.json"
_HUB_FIX = "Correct `dataset`, `config` or `split`, or log in with `hf auth login`."


@cache
def pinned(source: HubData) -> HubData:
    """Pin a data set to its present commit on the hub, or leave it as it is when offline."""
    if Path(source.dataset).is_dir():
        return source
    try:
        commit = retrying_on_429(
            partial(dataset_info, source.dataset, revision=source.revision)
        ).sha
    except HubLimitError:
        raise
    except Exception:  # Loading it comes next, and says why.
        return source
    return source.model_copy(update={"revision": commit})


def is_saved_dataset(path: Path) -> bool:
    """Whether it is a folder that `save_to_disk` wrote."""
    return (path / _SPLITS_FILE).is_file() or (path / "state.json").is_file()


def load_dataset(source: HubData | Path) -> Any:
    import datasets

    datasets.disable_progress_bars()
    folder = source if isinstance(source, Path) else Path(source.dataset)
    try:
        if isinstance(source, Path) or is_saved_dataset(folder):
            saved = datasets.load_from_disk(str(folder))
        else:
            # Or each load is reported to an address outside the hub.
            with mock.patch("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False):
                if folder.is_dir():
                    _require_one_order(datasets.load_dataset_builder(str(folder), source.config))
                load = partial(datasets.load_dataset, source.dataset, source.config)
                revision = pinned(source).revision
                return retrying_on_429(partial(load, split=source.split, revision=revision))
    except RaymergeError:
        raise
    except Exception as error:  # Its errors share no base class with its HTTP layer's.
        reason, fix = " ".join(str(error).split()), _HUB_FIX
        if is_saved_dataset(folder):
            fix = "Save it again."
        raise RaymergeError(f"{source} can't be loaded ({reason:.300}). {fix}") from None
    if not isinstance(saved, dict):
        return saved
    split = source.split if isinstance(source, HubData) else "".join(saved)
    if split not in saved:
        raise RaymergeError(
            f"{folder} has the splits {', '.join(saved)}. Name one, such as "
            f"{folder / next(iter(saved), 'train')}."
        )
    return saved[split]


def _require_one_order(builder: Any) -> None:
    """Refuse shards whose classes differ in order, since `datasets` uses the first one's names."""
    first: Categories = {}
    paths = (Path(name) for names in (builder.config.data_files or {}).values() for name in names)
    for path in (path for path in paths if path.suffix == ".parquet"):
        for column, names in parquet_records(path)[1].items():
            if any(map(ne, names, first.setdefault(column, names))):
                raise RaymergeError(
                    f"{path} has the classes of '{column}' in another order than an earlier file. "
                    "Name the files by a path or a pattern, in place of `dataset`."
                )


def dataset_records(source: object, dataset: Any) -> tuple[Records, Categories]:
    features = dataset.features.to_dict()
    # An image stays a view of the mapped file, since most of a large set goes unread.
    images = {name for name, x in features.items() if x.get("_type") == "Image"}
    batches = dataset.with_format("arrow").iter(BATCH_ROWS)
    return batch_records(source, batches, images), categories_of(features)
