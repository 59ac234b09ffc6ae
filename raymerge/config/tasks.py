"""A job's tasks, typed. docs/job.md and docs/llm-tasks.md describe every key."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self, get_args

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from raymerge.config.values import (
    DataFile,
    DataPart,
    Floor,
    Fraction,
    PlainName,
    Positive,
    Seconds,
    Section,
    Source,
    Text,
    existing_file,
)
from raymerge.storage.files import read_text


class KindKeys(NamedTuple):
    #: Tasks whose kinds have one value here can share a job.
    model: str
    #: The task keys that other kinds refuse.
    keys: tuple[str, ...] = ()


_PROMPT_KEYS = ("scorer", "chat", "system", "template", "shots", "lm_eval", "overlong")
#: Each is implemented by the module of its name in `tasks/kinds/`.
KINDS = {
    "text-classification": KindKeys("text", ("classes",)),
    "text-regression": KindKeys("text", ("correlation",)),
    "image-classification": KindKeys("image", ("classes", "templates")),
    "generation": KindKeys("generator", _PROMPT_KEYS),
}
if TYPE_CHECKING:
    Kind = str
else:
    Kind = Literal[tuple(KINDS)]
Split = Literal["validation", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)
USES = ("calibration", *SPLITS)
ScorerName = Literal[
    "exact-match", "final-number", "math", "multiple-choice", "perplexity", "code",
    "instructions", "refusal", "over-refusal", "python",
]  # fmt: skip

_SCORER_KEY_OWNERS = {
    "normalise": ("multiple-choice",),
    "time": ("code",),
    "memory_gb": ("code",),
    "judge": ("refusal", "over-refusal"),
    "function": ("python",),
}
_WRITE_AT_LENGTH = ("final-number", "math", "code", "instructions")
_LONG_ANSWER_TOKENS = 512


class Columns(Section):
    text: Text = "text"
    text_pair: Text = "text_pair"
    image: Text = "image"
    label: Text = "label"
    prompt: Text = "prompt"
    answer: Text = "answer"
    choices: Text = "choices"
    tests: Text = "test"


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

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        for key, owners in _SCORER_KEY_OWNERS.items():
            if key in self.model_fields_set and self.name not in owners:
                raise ValueError(f"`{key}` belongs to {owners[0]}. Remove it, or set that `name`")
            if getattr(self, key) is None and self.name in owners:
                raise ValueError(f"{self.name} needs a `{key}`. Add one")
        return self

    @property
    def runs_code(self) -> bool:
        return self.name == "code"

    @property
    def needs_answers(self) -> bool:
        return self.name in ("exact-match", "final-number", "math", "multiple-choice")


class Shots(Section):
    count: NonNegativeInt
    file: DataFile | None = None

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        return value if isinstance(value, dict) else {"count": value}


class LmEval(Section):
    task: Text
    metric: Text | None = None
    filter: Text | None = None
    search_share: Annotated[float, Field(gt=0, lt=1)] = 0.5

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        return {"task": str(value)} if isinstance(value, str | Path) else value

    @field_validator("task")
    @classmethod
    def _locate_file(cls, task: str, info: ValidationInfo) -> str:
        is_file = Path(task).suffix.lower() in (".yaml", ".yml")
        return str(existing_file(Path(task), info)) if is_file else task


class Shares(Section):
    calibration: Fraction = 0.5
    validation: Fraction = 0.25
    test: Fraction = 0.25
    seed: NonNegativeInt = 0

    @model_validator(mode="after")
    def _check_sum(self) -> Self:
        if abs((total := self.calibration + self.validation + self.test) - 1) > 0.011:
            raise ValueError(f"{', '.join(USES)} add up to {total:g}. Give all three, to make 1")
        return self


class TaskSpec(Section):
    name: PlainName
    kind: Kind
    expert: Text | None = None
    calibration: DataFile | None = None
    validation: DataFile | None = None
    test: DataFile | None = None
    data: DataFile | None = None
    split: Shares = Shares()
    columns: Columns = Columns()
    group: Text | None = None
    weight: Positive = 1.0
    floor: Floor | None = None
    max_length: Annotated[int, Field(ge=4)] | None = None
    classes: Annotated[list[Text], Field(min_length=2)] | None = None
    templates: list[Text] = Field(default=["a photo of a {}."], min_length=1)
    correlation: Literal["pearson", "spearman"] = "pearson"

    max_new_tokens: PositiveInt = 64
    stop: list[Text] | None = None
    scorer: ScorerSpec = ScorerSpec()
    chat: bool = False
    system: Text | None = None
    template: Text | None = None
    shots: Shots | None = None
    lm_eval: LmEval | None = None
    overlong: Literal["error", "skip"] = "error"

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        scorer = value.get("scorer")
        if (scorer.get("name") if isinstance(scorer, dict) else scorer) in _WRITE_AT_LENGTH:
            value = {"max_new_tokens": _LONG_ANSWER_TOKENS, **value}
        return {"kind": "generation", **value} if "lm_eval" in value else value

    @field_validator("expert", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return str(value) if isinstance(value, Path) else value

    @field_validator("classes", "templates", mode="before", json_schema_input_type=str | list[Any])
    @classmethod
    def _read_lines(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, list) and any(isinstance(item, bool) for item in value):
            raise ValueError("YAML reads a bare yes or no as true or false. Put it in quotes")
        if isinstance(value, str) and "{}" in value:
            return [value]
        if isinstance(value, str | Path):
            lines = read_text(existing_file(Path(value), info)).split("\n")
            return [line.strip() for line in lines if line.strip()]
        return value

    @field_validator("templates")
    @classmethod
    def _require_class(cls, templates: list[str]) -> list[str]:
        for template in templates:
            if "{}" not in template:
                raise ValueError(f"add {{}} to '{template:.60}' where the class's name is to go")
        return templates

    @field_validator("template")
    @classmethod
    def _require_prompt(cls, template: str) -> str:
        if "{prompt}" not in template:
            raise ValueError("add {prompt} where the row's prompt is to go")
        return template

    @model_validator(mode="after")
    def _split_data(self) -> Self:
        """Split `data` among the uses that have no file of their own."""
        if self.data is None or isinstance(self.data, DataPart):
            if "split" in self.model_fields_set:
                raise ValueError("`split` divides a `data` file. Add one, or remove it")
            return self
        unset = [use for use in USES if use not in self.model_fields_set]
        shares = {use: share for use in unset if (share := getattr(self.split, use))}
        if not shares:
            raise ValueError("nothing is left for `data` to give. Remove it")
        start = 0.0
        for use, share in shares.items():
            end = start + share / sum(shares.values())
            # Not as a key that was set, so that a recipe names the whole file.
            object.__setattr__(self, use, DataPart(self.data, use, start, end, self.split.seed))
            start = end
        return self

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        given = self.model_fields_set
        for key in sorted(given.difference(KINDS[self.kind].keys)):
            if owners := [name for name, kind in KINDS.items() if key in kind.keys]:
                raise ValueError(f"`{key}` belongs to {' and '.join(owners)} tasks. Remove it")
        for key in ("scorer", "template", "validation", "test", "data"):
            if key in given and self.lm_eval:
                raise ValueError(f"an `lm_eval` task has a `{key}` of its own. Remove this one")
        if self.shots and self.shots.file and self.lm_eval:
            raise ValueError("an `lm_eval` task has shots of its own. Give only their count")
        if self.shots and self.shots.count and not self.lm_eval:
            if not (file := self.shots.file or self.calibration):
                raise ValueError("shots need rows. Add `shots.file`, or a `calibration` file")
            if file in (self.validation, self.test, self.data):
                raise ValueError("these shots would give away answers. Take them from another file")
        return self

    def has_rows(self, use: Split | Literal["calibration"]) -> bool:
        return bool(self.lm_eval or getattr(self, use))
