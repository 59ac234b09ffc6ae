"""Progress on standard error: live bars on a terminal, and plain lines elsewhere."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import transformers
from rich import progress as bars
from rich.console import Console

Advance = Callable[[str], None]
_SECONDS_BETWEEN_LINES = 10


def silence_libraries() -> None:
    """We check what transformers warns of (unused and missing weights) ourselves."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


class Progress:
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        #: Wall time by stage.
        self.seconds: dict[str, float] = {}

    def say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    @contextmanager
    def stage(self, name: str, total: int | None = None, done: int = 0) -> Iterator[Advance]:
        """Yields a function to call after each step, with a note to show."""
        started = last_line = time.monotonic()
        last_note = ""
        display = bars.Progress(
            bars.SpinnerColumn(),
            bars.TextColumn(name),
            bars.BarColumn(bar_width=20),
            bars.MofNCompleteColumn(),
            bars.TimeElapsedColumn(),
            bars.TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=4,
        )
        bar = display.add_task("", total=total, completed=done)
        is_live = self._console.is_interactive

        def advance(note: str) -> None:
            nonlocal done, last_line, last_note
            done, last_note = done + 1, note
            display.update(bar, completed=done, description=note)
            if not is_live and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                self.say(f"{name}: {done}{f' of {total}' if total else ''}. {note}".strip())

        if is_live:
            display.start()
        try:
            yield advance
        finally:
            if is_live:
                display.stop()
        elapsed = time.monotonic() - started
        self.seconds[name] = self.seconds.get(name, 0) + elapsed
        self.say(f"{name}: done in {elapsed:.0f} s. {last_note}".strip())
