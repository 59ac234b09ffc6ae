"""A generation task's `scorer`, typed."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, PositiveInt, ValidationInfo, field_validator, model_validator

from raymerge.config.values import Positive, Seconds, Section, Source, Text, existing_file

ScorerName = Literal[
    "exact-match", "final-number", "math", "multiple-choice", "perplexity", "code",
    "instructions", "json", "tool-calls", "regex", "token-f1", "chrf", "rouge", "judge",
    "refusal", "over-refusal", "python",
]  # fmt: skip

_KEY_OWNERS = {
    "normalise": ("multiple-choice",),
    "time": ("code",),
    "memory_gb": ("code",),
    "judge": ("refusal", "over-refusal", "judge"),
    "endpoint": ("judge",),
    "rubric": ("judge",),
    "pattern": ("regex",),
    "variant": ("rouge",),
    "function": ("python",),
}
_WRITE_AT_LENGTH = ("final-number", "math", "code", "instructions", "judge")
_WITHOUT_ANSWERS = (
    "perplexity", "code", "instructions", "regex", "judge", "refusal", "over-refusal", "python",
)  # fmt: skip


class Endpoint(Section):
    """An OpenAI-compatible server."""

    url: Text
    model: Text
    #: The environment variable that holds its key.
    api_key_env: Annotated[str, Field(pattern=r"^[A-Z_][A-Z0-9_]*$")] = "RAYMERGE_JUDGE_API_KEY"
    concurrency: PositiveInt = 8
    timeout: Seconds = 120

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("give an address such as http://127.0.0.1:8000/v1")
        if parts.username or parts.password or "key=" in parts.query.lower():
            raise ValueError("a recipe would store this key. Put it in a variable: `api_key_env`")
        return url

    @field_validator("api_key_env", mode="before")
    @classmethod
    def _refuse_a_key(cls, name: Any) -> Any:
        # Before the pattern, whose message would quote the value.
        if not isinstance(name, str) or not name.isidentifier() or name != name.upper():
            raise ValueError("give a variable's name in capitals, and not the key itself")
        return name


class Judge(Source):
    question: Text | None = None
    refused: Text = "Yes"
    complied: Text = "No"
    chat: bool | None = None

    @field_validator("refused", "complied", mode="before")
    @classmethod
    def _require_quotes(cls, value: Any) -> Any:
        if isinstance(value, bool):
            raise ValueError("YAML reads a bare yes or no as true or false. Put it in quotes")
        return value

    @field_validator("question")
    @classmethod
    def _require_reply(cls, question: str) -> str:
        if "{reply}" not in question:
            raise ValueError("add {reply} where the judge is to read the model's reply")
        return question


class ScorerSpec(Section):
    name: ScorerName = "exact-match"
    normalise: bool = False
    time: Seconds = 5
    memory_gb: Positive = 2
    judge: Judge | None = None
    endpoint: Endpoint | None = None
    rubric: Text | None = None
    pattern: Text | None = None
    variant: Literal["rouge1", "rouge2", "rougeL"] = "rougeL"
    function: Text | None = None

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @field_validator("function")
    @classmethod
    def _locate_function(cls, function: str, info: ValidationInfo) -> str:
        file, _, name = function.rpartition(":")
        if not file or not name.isidentifier():
            raise ValueError("give a file and a function in it, such as marking.py:mark")
        return f"{existing_file(Path(file), info)}:{name}"

    @field_validator("pattern")
    @classmethod
    def _check_pattern(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"this isn't a regular expression ({error}). Correct it") from None
        return pattern

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        either = ("judge", "endpoint") if self.name == "judge" else ()
        if either and bool(self.judge) == bool(self.endpoint):
            raise ValueError("give a local model as `judge`, or a server as `endpoint`")
        if either and self.judge and self.judge.model_fields_set & {"refused", "complied"}:
            raise ValueError("`refused` and `complied` belong to refusal. Remove them")
        for key, owners in _KEY_OWNERS.items():
            if key in self.model_fields_set and self.name not in owners:
                raise ValueError(f"`{key}` belongs to {owners[0]}. Remove it, or set that `name`")
            if getattr(self, key) is None and self.name in owners and key not in either:
                raise ValueError(f"{self.name} needs a `{key}`. Add one")
        return self

    @property
    def runs_code(self) -> bool:
        return self.name == "code"

    @property
    def needs_answers(self) -> bool:
        return self.name not in _WITHOUT_ANSWERS

    @property
    def writes_at_length(self) -> bool:
        return self.name in _WRITE_AT_LENGTH
