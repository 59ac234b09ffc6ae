"""Small JSON files that carry the version of their format."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

from raymerge.errors import RaymergeError
from raymerge.storage.remote.bucket import StoragePath

_Value = TypeVar("_Value")


def parse_record(
    path: StoragePath, content: bytes, version: int, read: Callable[[Any], _Value], remedy: str
) -> _Value:
    """Parse a JSON record with `read`, refusing one that is damaged or of another version."""
    try:
        record = json.loads(content)
        if record["format"] != version:
            raise RaymergeError(f"{path} has format {record['format']}. Upgrade raymerge.")
        return read(record)
    except (ValueError, KeyError, TypeError):
        raise RaymergeError(f"{path} is damaged. {remedy}") from None
