"""The rows of a JSON Lines file, or of one JSON list."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from raymerge.errors import RaymergeError
from raymerge.storage.text import read_text, text_lines
from raymerge.tasks.data.formats.tables import MAX_WHOLE_BYTES, Records, numbered
from raymerge.tasks.data.row import Numeral

_MAX_LEVELS = 100
# Numbers stay as they were typed, so that the answer 1.50 doesn't become 1.5.
_DECODER = json.JSONDecoder(parse_float=Numeral, parse_int=Numeral)


def json_records(path: Path) -> Records:
    if "".join(next((x for x in text_lines(path, 4096) if x.strip()), "").split()).startswith("["):
        yield from numbered(path, _parse_json(read_text(path, MAX_WHOLE_BYTES), path, 1))
        return
    for number, line in enumerate(text_lines(path), start=1):
        if not line.isspace():
            yield f"{path}:{number}", partial(_parse_json, line.strip("\ufeff\n"), path, number)


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        content = _DECODER.decode(text)
        if text.count("[") + text.count("{") <= _MAX_LEVELS or _is_shallow(content):
            return content
    except json.JSONDecodeError as error:
        raise RaymergeError(
            f"{path}:{first_line + error.lineno - 1}: invalid JSON at column {error.colno} "
            f"({error.msg}). Write one object on each line, or one list of objects."
        ) from None
    except RecursionError:
        pass
    raise RaymergeError(f"{path}:{first_line}: nested over {_MAX_LEVELS} deep. Use flat rows.")


def _is_shallow(content: Any) -> bool:
    level = [content] if isinstance(content, dict | list) else []
    for _ in range(_MAX_LEVELS):
        held = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for items in held for item in items if isinstance(item, dict | list)]
    return not level
