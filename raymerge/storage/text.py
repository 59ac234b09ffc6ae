"""Reading text however it was saved or compressed, whole or a line at a time."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import filterfalse, islice
from pathlib import Path, PosixPath
from typing import Any

import chardet

from raymerge.errors import RaymergeError

_MIN_CONFIDENCE = 0.5
_SAMPLE_LINES, _SAMPLE_LINE_LENGTH = 256, 8192
_STRAY_BYTE, _ACCENT = re.compile("[\udc80-\udcff]"), re.compile("[^\0-\x7f\udc80-\udcff]")
_CHUNK_BYTES = 2**20
_HIDDEN = re.compile(r"(^|/)(\.[^./]|__MACOSX)")
# The bit of a zip member's flags.
_ENCRYPTED = 0x1

# A decoder works ahead of the line being read, so a fault is marked and found when its line comes.
codecs.register_error("as-nul", lambda error: ("\0", error.end))


class TextPath(PosixPath):
    """A path together with the `encoding` and `quoting` that the job states for it."""

    stated: Mapping[str, str] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return with_stated, (Path(self), self.stated)


def with_stated(path: Path, stated: Mapping[str, str]) -> Path:
    if stated:
        path = TextPath(path)
        path.stated = stated
    return path


def stated_for(path: object) -> Mapping[str, str]:
    return path.stated if isinstance(path, TextPath) else {}


def _open_zstd(path: Path) -> Any:
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(path, "zstd"))


def _zip_member(path: Path) -> zipfile.Path:
    with zipfile.ZipFile(path) as archive:
        files = [x for x in archive.infolist() if not x.is_dir() and not _HIDDEN.search(x.filename)]
    if len(files) != 1:
        raise RaymergeError(f"{path} holds {len(files)} files. Unpack it, and name what you need.")
    if files[0].flag_bits & _ENCRYPTED:
        raise RaymergeError(f"{path} is locked by a password. Unpack it, and name the file inside.")
    return zipfile.Path(path, files[0].filename)


_UNPACKERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
    ".zip": lambda path: _zip_member(path).open("rb"),
}


def inner_suffix(path: Path) -> str:
    """Return the suffix of a file, or of the one that it is a compressed copy of."""
    if path.suffix.lower() == ".zip":
        with _naming_faults(path):
            return Path(_zip_member(path).name).suffix.lower()
    return (Path(path.stem) if path.suffix.lower() in _UNPACKERS else path).suffix.lower()


def require_at_most(max_bytes: int, size: int, path: Path) -> None:
    if size > max_bytes:
        raise RaymergeError(
            f"{path} holds {size / 1e6:,.1f} MB, and the limit is {max_bytes / 1e6:,.0f}. "
            "Name the right file, or a part of this one."
        )


def read_text(path: Path, max_bytes: int | None = None) -> str:
    """Return a file's text, with a line feed for every line end."""
    if max_bytes:
        with _naming_faults(path):
            require_at_most(max_bytes, path.stat().st_size, path)
    lines, size = [], 0
    for line in text_lines(path, _CHUNK_BYTES):
        lines.append(line)
        require_at_most(max_bytes or size + len(line), size := size + len(line), path)
    return "".join(lines)


def text_lines(path: Path, longest: int = -1) -> Iterator[str]:
    """Yield a file's lines, each ending in a line feed. One over `longest` comes in pieces."""
    encoding, number = encoding_of(path), 1
    with _naming_faults(path), _open(path, encoding, "as-nul") as file:
        line = file.readline(longest).removeprefix("\ufeff")
        while line:
            if "\0" in line:
                raise _wrong_encoding(f"{path}:{number}", encoding)
            yield line
            number += line[-1] == "\n"
            line = file.readline(longest)


def encoding_of(path: Path) -> str:
    """Return the encoding that the job states for a file, or else the one that chardet finds."""
    with _naming_faults(path):
        status = path.stat()
        return stated_for(path).get("encoding") or _detect(path, status.st_size, status.st_ctime_ns)


@lru_cache(maxsize=4096)
def _detect(path: Path, size: int, changed: int) -> str:
    # This codec gives back any bytes as they were, and cuts a long line between characters.
    with _open(path, "utf-8", "surrogateescape") as file:
        lines = iter(partial(file.readline, _SAMPLE_LINE_LENGTH), "")
        sample = "".join(islice(filterfalse(str.isascii, lines), _SAMPLE_LINES))
    # Any single-byte encoding would read UTF-8 with a stray byte, and garble all its accents.
    if len(_STRAY_BYTE.findall(sample)) <= len(_ACCENT.findall(sample)):
        return "utf-8"
    found = chardet.detect(sample.encode("utf-8", "surrogateescape"))
    return str(found["encoding"]) if found["confidence"] >= _MIN_CONFIDENCE else "utf-8"


def _open(path: Path, encoding: str, errors: str) -> io.TextIOWrapper:
    unpack = _UNPACKERS.get(path.suffix.lower(), partial(Path.open, mode="rb"))
    return io.TextIOWrapper(unpack(path), encoding, errors)


@contextmanager
def _naming_faults(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise _wrong_encoding(f"{path}:1", encoding_of(path)) from None
    except NotImplementedError:
        raise RaymergeError(
            f"{path} is compressed by a method that Python can't read, such as Deflate64. "
            "Unpack it, and name the file inside."
        ) from None
    except (OSError, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
        if reason := getattr(error, "strerror", None):
            raise RaymergeError(f"{path}: {reason}. Correct the path.") from None
        raise RaymergeError(f"{path} isn't a whole {path.suffix} file. Copy it again.") from None


def _wrong_encoding(place: str, encoding: str) -> RaymergeError:
    return RaymergeError(
        f"{place}: this line isn't {encoding.upper()} text. Retype it, or save the file as UTF-8. "
        "For a data file, the job can name the encoding, as in {path: FILE, encoding: NAME}."
    )
