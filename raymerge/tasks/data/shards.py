"""The files of a folder or a pattern, which are read as one in the order of their names."""

import re
from collections.abc import Collection
from pathlib import Path

from raymerge.config.values import matches_of
from raymerge.errors import RaymergeError
from raymerge.storage.text import inner_suffix

_NOT_ROWS = re.compile(r"\.|_|(readme|licen[cs]e|dataset_infos?\.json)", re.IGNORECASE)
_SPLIT = re.compile(r"(?<![a-z])(train|test|dev|val)(?:ing|id|idation)?(?![a-z])")


def shards_of(source: Path, suffixes: Collection[str]) -> list[Path]:
    if source.is_file():
        return [source]
    if not source.is_dir():
        return matches_of(source)
    found = {
        path: "/".join(parts).lower()
        for path in sorted(source.rglob("*"))
        if not any(map(_NOT_ROWS.match, parts := path.relative_to(source).parts))
        if path.is_file() and inner_suffix(path) in suffixes
    }
    if not found:
        raise RaymergeError(f"{source} is a folder with no data files. Name a file.")
    splits = sorted({split[1] for name in found.values() if (split := _SPLIT.search(name))})
    if len(splits) > 1:
        raise RaymergeError(
            f"{source} has files of several splits ({', '.join(splits)}). Name one file, or a "
            f"pattern such as {source / splits[0]}*."
        )
    return list(found)
