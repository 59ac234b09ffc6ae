"""The `raymerge` logger's two outlets: standard error, and a run's `run.log`."""

import logging
import platform
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from typing import Self

from rich.console import Console

from raymerge.errors import RaymergeError, without_secrets
from raymerge.storage.output.folder import LOG, Output
from raymerge.storage.paths import read_bytes

CONSOLE = Console(stderr=True, markup=False, highlight=False, emoji=False)
_LOGGER = logging.getLogger("raymerge")
_LIBRARIES = (
    "raymerge",
    "torch",
    "transformers",
    "safetensors",
    "ray",
    "botorch",
    "vllm",
    "lm-eval",
)


class _ConsoleHandler(logging.Handler):
    """Prints through rich, which keeps the lines above any live progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        CONSOLE.print(without_secrets(self.format(record)), soft_wrap=True)


_CONSOLE_HANDLER = _ConsoleHandler(logging.INFO)


def log_to_console() -> None:
    _LOGGER.addHandler(_CONSOLE_HANDLER)
    _LOGGER.setLevel(logging.DEBUG)
    # Or a program's own root handler would print every line again.
    _LOGGER.propagate = False


def log_warnings() -> None:
    """Send Python's warnings to run.log and not to the console, as the workers do."""

    def log(message: Warning | str, category: type[Warning], *_: object) -> None:
        _LOGGER.debug("%s: %s", category.__name__, message)

    warnings.showwarning = log  # type: ignore[assignment]


def show_debug_lines() -> None:
    _CONSOLE_HANDLER.setLevel(logging.DEBUG)


@contextmanager
def quiet_console() -> Iterator[None]:
    level = _CONSOLE_HANDLER.level
    _CONSOLE_HANDLER.setLevel(logging.WARNING)
    try:
        yield
    finally:
        _CONSOLE_HANDLER.setLevel(level)


def versions() -> dict[str, str | None]:
    """Return the versions of Python and of the libraries that shape a result, where installed."""
    found: dict[str, str | None] = {"python": platform.python_version()}
    for name in _LIBRARIES:
        # A CPU build of vLLM may be published under a name of its own.
        named = (
            x for spelling in (name, f"{name}-cpu") for x in metadata.distributions(name=spelling)
        )
        found[name] = next((distribution.version for distribution in named), None)
    return found


class RunLog(logging.Handler):
    """Holds every line until the run has claimed its output, and then appends them there."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        self._lines: list[str] = []
        self._output: Output | None = None

    def __enter__(self) -> Self:
        _LOGGER.addHandler(self)
        _LOGGER.debug(", ".join(f"{name} {found}" for name, found in versions().items() if found))
        return self

    def __exit__(self, *_: object) -> None:
        _LOGGER.removeHandler(self)

    @contextmanager
    def writing_to(self, output: Output) -> Iterator[None]:
        if output.place != output.folder:
            self._lines.insert(0, (read_bytes(output.place / LOG) or b"").decode(errors="replace"))
        self._output = output
        try:
            yield
        except BaseException:
            self.emit(
                logging.makeLogRecord({"msg": "The run stopped.", "exc_info": sys.exc_info()})
            )
            raise
        finally:
            self.publish()
            self._output = None

    def emit(self, record: logging.LogRecord) -> None:
        self._lines.append(without_secrets(self.format(record)) + "\n")
        if self._output:
            lines, self._lines = self._lines, []
            # A full disk is for the run's own files to report.
            with suppress(OSError), (self._output.folder / LOG).open("ab") as file:
                file.write("".join(lines).encode(errors="replace"))

    def publish(self) -> None:
        if self._output:
            with suppress(RaymergeError):
                self._output.publish(LOG)
