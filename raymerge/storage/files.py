"""Reading text however it was saved, and writing files whole or not at all."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import chardet

from raymerge.errors import RaymergeError

_MIN_CONFIDENCE = 0.5


def require_at_most(max_bytes: int, size: int, path: Path) -> None:
    if size > max_bytes:
        raise RaymergeError(
            f"{path} holds {size / 1e6:,.1f} MB, and the limit is {max_bytes / 1e6:,.0f}. "
            "Name the right file, or a part of this one."
        )


def read_text(path: Path, max_bytes: int | None = None) -> str:
    """Return a file's text, with `\n` for every line end."""
    try:
        if max_bytes:
            require_at_most(max_bytes, path.stat().st_size, path)
        content = path.read_bytes()
    except OSError as error:
        raise RaymergeError(f"{path}: {error.strerror}. Correct the path.") from None
    try:
        # Not by chardet, which takes UTF-8 with few accents for Windows-1252.
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        text = _decode_other(content, f"{path}:{line}")
    if "\0" in text:
        raise RaymergeError(f"{path}: this isn't text in a known encoding. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decode_other(content: bytes, place: str) -> str:
    """Decode what isn't UTF-8, or refuse it where chardet is unsure or would be misled."""
    # Lines of plain English would outvote the few that show the encoding.
    telling = b"\n".join(line for line in content.splitlines() if not line.isascii())
    as_utf8 = telling.decode("utf-8", "replace")
    accents, faults = len(as_utf8) - len(as_utf8.encode("ascii", "ignore")), as_utf8.count("\ufffd")
    if accents >= 2 * faults and b"\0" not in content:
        # Any single-byte encoding would read it, and garble every other accent.
        raise RaymergeError(f"{place}: this line isn't UTF-8, as the rest is. Retype it.")
    found = chardet.detect(telling)
    if found["encoding"] and found["confidence"] >= _MIN_CONFIDENCE:
        with suppress(UnicodeDecodeError):
            return content.decode(found["encoding"])
    raise RaymergeError(f"{place}: this isn't text in a known encoding. Save it as UTF-8.")


@contextmanager
def naming_a_full_disk(path: Path) -> Iterator[None]:
    try:
        yield
    except RaymergeError:
        raise
    except Exception as error:
        # By its text, since safetensors and tokenizers raise errors of their own.
        if not any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
            raise
        raise RaymergeError(
            f"{path}: its disk is full. Free some of it, and run the command again to go on."
        ) from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` if the block ends well."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with naming_a_full_disk(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield scratch
            os.replace(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")
