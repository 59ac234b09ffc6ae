"""The user's own function, `mark(reply, row)`."""

import math
import sys
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, Self, SupportsFloat

from raymerge.config.scorers import ScorerSpec
from raymerge.config.tasks import Columns
from raymerge.errors import RaymergeError, choices_hint
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.storage.text import read_text
from raymerge.tasks.data.row import Row
from raymerge.tasks.example import Example, Prediction
from raymerge.tasks.prompts import Prompter
from raymerge.tasks.scorers.scorer import Scorer


class UserFunction(Scorer):
    """Holds the file's text, so an edit during a run changes no score, on any node."""

    compares: ClassVar[bool] = False

    @classmethod
    def of(cls, spec: ScorerSpec, judge: Checkpoint | None) -> Self:
        return cls(str(spec.function))

    def __init__(self, reference: str) -> None:
        self._file, _, self._name = reference.rpartition(":")
        self._source = read_text(Path(self._file))
        _load(self._file, self._source, self._name)

    @classmethod
    def columns_read(cls, columns: Columns) -> None:
        """Give None, since the function is shown the whole row."""

    def example(self, row: Row, columns: Columns, prompter: Prompter, labelled: bool) -> Example:
        tokens = prompter.tokens(prompter.text(row.require(columns.prompt)))
        return Example(tokens, None, details=row.record())

    def statistic(self, example: Example, prediction: Prediction) -> float:
        function = _load(self._file, self._source, self._name)
        given = f"the reply {prediction.answer!r:.80} and the row {example.details!r:.120}"
        try:
            row_score = function(str(prediction.answer).strip(), dict(example.details))
        except Exception as error:
            raise RaymergeError(f"{_blame(self._file, error)}, on {given}. Correct it.") from None
        if not isinstance(row_score, SupportsFloat) or not math.isfinite(float(row_score)):
            raise RaymergeError(
                f"{self._file}: {self._name} returned {row_score!r:.60} for {given}. "
                "Return a number from 0 to 1."
            )
        return float(row_score)

    def identity(self) -> object:
        return self._source, self._name


@cache
def _load(file: str, source: str, name: str) -> Callable[[str, dict[str, Any]], object]:
    module = ModuleType(f"raymerge_scorer_{len(sys.modules)}")
    module.__file__ = file
    # Dataclasses look their module up.
    sys.modules[module.__name__] = module
    try:
        exec(compile(source, file, "exec"), vars(module))
    except Exception as error:
        raise RaymergeError(f"{_blame(file, error)}. Correct it.") from None
    functions = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in functions:
        raise RaymergeError(f"{file} has no function '{name}'. {choices_hint(name, functions)}")
    function: Callable[[str, dict[str, Any]], object] = functions[name]
    return function


def _blame(file: str, error: Exception) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [f":{frame.lineno}" for frame in frames if frame.filename == file]
    return f"{file}{lines[-1] if lines else ''}: {type(error).__name__}: {error}"
