"""pass@1: a reply is right if its Python passes the row's tests."""

import ast
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import ClassVar, Self

from raymerge.config.scorers import ScorerSpec
from raymerge.config.tasks import Columns
from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.tasks.data.row import Row
from raymerge.tasks.example import Example, Prediction
from raymerge.tasks.prompts import Prompter
from raymerge.tasks.scorers.sandbox import Sandbox
from raymerge.tasks.scorers.scorer import Scorer

# The closing fence may have been cut off by the token limit.
_FENCED = re.compile(r"^[ \t]*```[\w+]*[ \t]*\n(.*?)(?:^[ \t]*```|\Z)", re.DOTALL | re.MULTILINE)
_NEXT_STATEMENT = ("\nclass ", "\ndef ", "\n#", "\nif ", "\nprint")
_MAX_PROGRAMS_AT_ONCE = 8


class PassAtOne(Scorer):
    compares: ClassVar[bool] = False

    @classmethod
    def of(cls, spec: ScorerSpec, judge: Checkpoint | None) -> Self:
        return cls(spec.time, spec.memory_gb)

    def __init__(self, seconds: float, memory_gb: float) -> None:
        self._sandbox = Sandbox(seconds, int(memory_gb * 1e9))
        self._sandbox.require_working()

    @classmethod
    def columns_read(cls, columns: Columns) -> tuple[str, ...]:
        return columns.prompt, columns.answer, columns.tests, "entry_point", "test_setup_code"

    def example(self, row: Row, columns: Columns, prompter: Prompter, labelled: bool) -> Example:
        prompt = row.require(columns.prompt)
        tests = row.texts(columns.tests)
        if not _is_python("\n".join(tests)):
            raise RaymergeError(f"{row.place}: '{columns.tests}' isn't Python. Correct it.")
        whole = "\n".join(tests)
        if re.search(r"^def check\(", whole, re.M) and not re.search(r"^check\(", whole, re.M):
            # HumanEval's tests only define this. Left uncalled, they would pass any reply.
            tests.append(f"check({row.require('entry_point')})")
        details = {
            "opening": prompt if _opens_a_program(prompt) else "",
            "continues": not prompter.chat,
            "tests": "\n".join([row.get("test_setup_code") or "", *tests]),
        }
        return Example(prompter.tokens(prompter.text(prompt)), None, details=details)

    def exchange(self, row: Row, columns: Columns) -> tuple[str, str | None]:
        answer = row.get(columns.answer)
        return row.require(columns.prompt), answer and answer.rstrip()

    def default_stop(self, examples: Sequence[Example], prompter: Prompter) -> list[str]:
        completes = not prompter.chat and all(row.details["opening"] for row in examples)
        return list(_NEXT_STATEMENT) if completes else []

    def statistics(
        self, examples: Sequence[Example], predictions: Sequence[Prediction]
    ) -> list[float]:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_PROGRAMS_AT_ONCE)) as pool:
            return list(pool.map(self.statistic, examples, predictions))

    def statistic(self, example: Example, prediction: Prediction) -> float:
        details, text = example.details, str(prediction.answer)
        if fenced := _FENCED.search(text):
            # After a whole function, or a block that ends the reply, the fence is a closing one.
            closes = details["continues"] and details["opening"] and text[: fenced.start()].strip()
            text = text[: fenced.start()] if closes else fenced[1]
        opening = details["opening"]
        if opening and (fenced or not details["continues"]):
            is_body = text.lstrip("\n")[:1].isspace()
            opening = f"{opening}\n" if is_body or _is_python(opening) else ""
        return int(self._sandbox.passes(f"{opening}{text}\n{details['tests']}\n"))


def _opens_a_program(prompt: str) -> bool:
    defines = re.search(r"^(def|class) ", prompt, re.MULTILINE)
    return bool(defines) and any(_is_python(prompt + end) for end in ("", "\n    pass", " None"))


def _is_python(text: str) -> bool:
    try:
        ast.parse(text)
    except (SyntaxError, ValueError):
        return False
    return True
