"""A job's tasks, typed. docs/job.md and docs/llm-tasks.md describe every key."""

from itertools import accumulate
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

from raymerge.config.scorers import ScorerSpec
from raymerge.config.values import (
    DataFile,
    DataPart,
    DataSource,
    Floor,
    Fraction,
    PlainName,
    Positive,
    Section,
    Text,
    existing_file,
)
from raymerge.storage.text import read_text


class KindKeys(NamedTuple):
    #: Tasks whose kinds have one value here can share a job.
    model: str
    #: The task keys that other kinds refuse.
    keys: tuple[str, ...] = ()
    #: What its `metric` may be, with the default first.
    metrics: tuple[str, ...] = ("accuracy",)
    #: Whether its calibration rows can come from the job's `pool`.
    takes_pool: bool = False


_PROMPT_KEYS = (
    "scorer", "chat", "chat_template_kwargs", "system", "template", "shots", "sampling",
    "lm_eval", "overlong",
)  # fmt: skip
_CLASS_KEYS = ("classes", "metric", "positive")
METRICS = ("accuracy", "macro-f1", "micro-f1", "f1", "balanced-accuracy", "mcc", "auroc")
#: Each is implemented by the module of its name in `tasks/kinds/`.
KINDS = {
    "text-classification": KindKeys("text", _CLASS_KEYS, METRICS, True),
    "multi-label": KindKeys("text", _CLASS_KEYS[:2], ("micro-f1", "macro-f1", "accuracy"), True),
    "token-classification": KindKeys("text", _CLASS_KEYS[:2], ("f1", "micro-f1", "macro-f1")),
    "text-regression": KindKeys("text", ("correlation",), takes_pool=True),
    "sentence-similarity": KindKeys("text", ("correlation",)),
    "retrieval": KindKeys("text", ("documents",), ("ndcg@10",)),
    "image-classification": KindKeys("image", (*_CLASS_KEYS, "templates"), METRICS),
    "generation": KindKeys("generator", _PROMPT_KEYS, takes_pool=True),
}
if TYPE_CHECKING:
    Kind = str
    MetricName = str
else:
    Kind, MetricName = Literal[tuple(KINDS)], Literal[METRICS]
Split = Literal["validation", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)
USES = ("calibration", *SPLITS)
PROVIDED = ("pooled", "written")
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
    messages: Text = "messages"
    tokens: Text = "tokens"
    tags: Text = "tags"
    query: Text = "query"
    positive: Text = "positive"


class Sampling(Section):
    temperature: Positive = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: PositiveInt | None = None
    samples: Annotated[int, Field(ge=1, le=256)] = 1
    seed: NonNegativeInt = 0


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
    keep_classes: bool = True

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
    #: More calibration rows, which a search has had a model write, or has taken from the pool.
    written: DataFile | None = None
    pooled: DataFile | None = None
    #: If false, the validation rows score agreement with the expert, and need no labels.
    labels: bool = True
    split: Shares = Shares()
    columns: Columns = Columns()
    group: Text | None = None
    weight: Positive = 1.0
    floor: Floor | None = None
    max_length: Annotated[int, Field(ge=4)] | None = None
    classes: Annotated[list[Text], Field(min_length=2)] | None = None
    templates: list[Text] = Field(default=["a photo of a {}."], min_length=1)
    metric: MetricName | None = None
    positive: Text | None = None
    correlation: Literal["pearson", "spearman"] | None = None
    documents: PositiveInt | None = None

    max_new_tokens: PositiveInt = 64
    stop: list[Text] | None = None
    scorer: ScorerSpec = ScorerSpec()
    chat: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    sampling: Sampling | None = None
    system: Text | None = None
    template: Text | None = None
    shots: Shots | None = None
    lm_eval: LmEval | None = None
    overlong: Literal["error", "skip"] = "error"

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        is_lm_eval = isinstance(value, dict) and "lm_eval" in value
        return {"kind": "generation", **value} if is_lm_eval else value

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
        cuts = tuple(accumulate(share / sum(shares.values()) for share in shares.values()))[:-1]
        for index, use in enumerate(shares):
            # Not as a key that was set, so that a recipe names the whole file.
            part = DataPart(self.data, use, cuts, index, self.split.seed, self.split.keep_classes)
            vars(self)[use] = part
        return self

    @model_validator(mode="after")
    def _settle_defaults(self) -> Self:
        if self.scorer.writes_at_length and "max_new_tokens" not in self.model_fields_set:
            vars(self)["max_new_tokens"] = _LONG_ANSWER_TOKENS
        for use in USES:
            # A BEIR folder has rows for each use, so its reader must know which is meant.
            if isinstance(source := getattr(self, use), Path) and (source / "qrels").is_dir():
                vars(self)[use] = DataPart(source, use)
        return self

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        given = self.model_fields_set
        for key in sorted(given.difference(KINDS[self.kind].keys)):
            if owners := [name for name, kind in KINDS.items() if key in kind.keys]:
                raise ValueError(f"`{key}` belongs to {' and '.join(owners)} tasks. Remove it")
        if self.metric and self.metric not in (metrics := KINDS[self.kind].metrics):
            raise ValueError(f"a {self.kind} task's `metric` is one of {', '.join(metrics)}")
        if self.positive and self.metric != "f1":
            raise ValueError("`positive` names the class of `metric: f1`. Set that, or remove it")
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

    @property
    def metric_name(self) -> str:
        return self.metric or KINDS[self.kind].metrics[0]

    def has_rows(self, use: Split | Literal["calibration"]) -> bool:
        return bool(self.lm_eval or getattr(self, use) or (use == "calibration" and self.provided))

    @property
    def provided(self) -> dict[str, DataSource]:
        """The calibration files that a search has made, by their keys."""
        return {key: source for key in PROVIDED if (source := getattr(self, key))}
