"""Reading text however it was saved, and writing files whole or not at all."""

import codecs
import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from raymerge.errors import RaymergeError

# UTF-32's marks start with UTF-16's, so they come first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def require_at_most(most_bytes: int, size: int, path: Path) -> None:
    if size > most_bytes:
        raise RaymergeError(
            f"{path} holds {size / 1e6:,.1f} MB, and the limit is {most_bytes / 1e6:,.0f}. "
            "Name the right file, or a part of this one."
        )


def read_text(path: Path, most_bytes: int | None = None) -> str:
    """The file's text, with `\\n` for every line end."""
    try:
        if most_bytes:
            require_at_most(most_bytes, path.stat().st_size, path)
        content = path.read_bytes()
    except OSError as error:
        raise RaymergeError(f"{path}: {error.strerror}. Correct the path.") from None
    encodings = [name for mark, name in _BYTE_ORDER_MARKS if content.startswith(mark)][:1]
    for encoding in encodings or ["utf-8", "cp1252"]:
        try:
            text = content.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise RaymergeError(f"{path}: this isn't text in a known encoding. Save it as UTF-8.")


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
    """A scratch path that becomes `path` if the block ends well."""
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
