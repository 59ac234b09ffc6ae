"""The typed job. docs/job.md describes every key."""

import math
import re
import unicodedata
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from raymerge.errors import choices_hint

JOB_FORMAT = 1

Kind = Literal["text-classification", "generation"]
Split = Literal["validation", "test"]
Precision = Literal["auto", "float32", "bfloat16"]
Role = Literal["attention_in", "attention_out", "mlp_in", "mlp_out"]
AnchorName = Literal["average", "task-arithmetic", "ties", "tsv", "wudi", "iso-c", "regmean"]
ROLES: tuple[Role, ...] = get_args(Role)
SPLITS: tuple[Split, ...] = get_args(Split)

#: One value for each role, in the order of ROLES, for each block of layers.
Grid = tuple[tuple[float, ...], ...]

_OPTION_OWNERS = {"density": "ties", "alpha": "regmean", "steps": "wudi", "learning_rate": "wudi"}
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def beside_job(path: str | Path, folder: Path) -> Path:
    """Where a path in a job points. Windows separators are read too."""
    typed = folder / Path(path).expanduser()
    if not typed.exists():
        typed = folder / Path(str(path).replace("\\", "/")).expanduser()
    return typed.resolve()


def _locate(path: Path, info: ValidationInfo) -> Path:
    return beside_job(path, (info.context or {}).get("folder", Path.cwd()))


def _require_file(path: Path) -> Path:
    if not path.is_file():
        raise ValueError(f"there is no file {path}. Paths are relative to the job file")
    return path


def _require_plain_name(name: str) -> str:
    # A name becomes a folder and a column heading.
    unaccented = "".join(letter for letter in name if unicodedata.category(letter)[0] != "M")
    if not re.fullmatch(r"\w([\w .+()-]{0,98}[\w)])?", unaccented):
        raise ValueError(
            "use up to 100 letters, digits, spaces and ._+()-, a letter or digit first"
        )
    return name


def _as_grid(value: Any) -> Any:
    """Spell out a number, a number for each role, or a list of either with one for each block."""

    def by_role(block: Any) -> Any:
        if not isinstance(block, dict):
            return block if isinstance(block, tuple) else (block,) * len(ROLES)
        for role in block.keys() - ROLES:
            raise ValueError(f"'{role}' isn't a role. {choices_hint(str(role), ROLES)}")
        if missing := [role for role in ROLES if role not in block]:
            raise ValueError(f"add a value for {', '.join(missing)}")
        return tuple(block[role] for role in ROLES)

    return tuple(map(by_role, value if isinstance(value, list | tuple) else [value]))


def _as_seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) *([smhd]?)", value.strip()):
        return float(match[1]) * _UNIT_SECONDS[match[2] or "s"]
    raise ValueError("give seconds, or a number and a unit, such as 90m or 2h")


def _require_order(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("put the lower bound first")
    return bounds


Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Finite = Annotated[float, Field(allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Ridge = Annotated[float, Field(gt=0)]
Range = Annotated[tuple[Positive, Positive], AfterValidator(_require_order)]
Text = Annotated[str, Field(min_length=1)]
PlainName = Annotated[str, AfterValidator(_require_plain_name)]
Location = Annotated[Path, AfterValidator(_locate)]
DataFile = Annotated[Location, AfterValidator(_require_file)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _normalise(cls, value: Any) -> Any:
        if isinstance(value, dict):
            # A key left empty in YAML is null, and means its default.
            value = {key: item for key, item in value.items() if item is not None}
        return cls.expand_shorthand(value)

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        return value


class Source(Section):
    checkpoint: Text
    revision: Text | None = None

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        return {"checkpoint": str(value)} if isinstance(value, str | Path) else value


class ExpertSource(Source):
    calibration: DataFile | None = None


class Columns(Section):
    text: Text = "text"
    text_pair: Text = "text_pair"
    label: Text = "label"
    prompt: Text = "prompt"
    answer: Text = "answer"


class TaskSpec(Section):
    name: PlainName
    kind: Kind
    expert: Text | None = None
    calibration: DataFile | None = None
    validation: DataFile | None = None
    test: DataFile | None = None
    columns: Columns = Columns()
    group: Text | None = None
    weight: Positive = 1.0
    max_length: Annotated[int, Field(ge=4)] | None = None
    max_new_tokens: PositiveInt = 64
    stop: list[Text] | None = None

    @field_validator("expert", mode="before")
    @classmethod
    def _path_as_text(cls, value: Any) -> Any:
        return str(value) if isinstance(value, Path) else value


class Anchor(Section):
    name: AnchorName | None = None
    checkpoint: Text | None = None
    revision: Text | None = None
    scale: Finite | None = None
    density: Annotated[float, Field(gt=0, le=1)] | None = None
    alpha: Fraction | None = None
    steps: NonNegativeInt | None = None
    learning_rate: Positive | None = None

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if (self.name is None) == (self.checkpoint is None):
            raise ValueError("give either a method's `name` or a `checkpoint`")
        if self.revision and not self.checkpoint:
            raise ValueError("`revision` belongs to a checkpoint. Remove it")
        for option in self.options:
            if _OPTION_OWNERS[option] != self.name:
                raise ValueError(f"`{option}` belongs to {_OPTION_OWNERS[option]}. Remove it")
        return self

    @property
    def options(self) -> dict[str, float]:
        return self.model_dump(include=set(_OPTION_OWNERS), exclude_none=True)


class Method(Section):
    name: Literal["bmm", AnchorName] = "bmm"
    anchor: Anchor = Anchor(name="tsv")
    statistics: Literal["activations", "data-free", "mixed"] | None = None
    ridge: Annotated[
        tuple[tuple[Ridge, ...], ...], Field(min_length=1), BeforeValidator(_as_grid)
    ] = _as_grid(0.01)
    scale: Annotated[
        tuple[tuple[Finite, ...], ...], Field(min_length=1), BeforeValidator(_as_grid)
    ] = _as_grid(1.0)
    mix: Fraction = 0.5

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        if isinstance(value, str):
            value = {"name": value}
        if isinstance(value, dict) and value.get("name") in get_args(AnchorName):
            # A plain merge is BMM's anchor, left as it is.
            return {"name": value["name"], "anchor": value, "ridge": math.inf}
        return value

    @property
    def solves(self) -> bool:
        """Whether any ridge is finite. An infinite one keeps the anchor."""
        return any(math.isfinite(ridge) for block in self.ridge for ridge in block)


class Search(Section):
    trials: PositiveInt | None = None
    time: Annotated[Positive, BeforeValidator(_as_seconds)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    blocks: PositiveInt | None = None
    ridge: Range | None = None
    scale: Range = (0.7, 1.5)
    first_rung: PositiveInt = 32
    reduction: Annotated[int, Field(ge=2)] = 4
    finalists: PositiveInt = 3


class RowLimits(Section):
    calibration: PositiveInt | None = None
    validation: PositiveInt | None = None
    test: PositiveInt | None = None


class Resources(Section):
    workers: PositiveInt | None = None
    cpus: PositiveInt | None = None
    gpus: Literal[0, 1] | None = None
    factor_cache_gb: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 2.0
    gpu_memory_share: Annotated[float, Field(gt=0, lt=1)] = 0.6


class Job(Section):
    format: int = JOB_FORMAT
    base: Source
    engine: Literal["auto", "transformers", "vllm"] = "auto"
    precision: Precision = "auto"
    experts: dict[PlainName, ExpertSource] = {}
    tasks: list[TaskSpec] = []
    rows: RowLimits = RowLimits()
    method: Method = Method()
    search: Search = Search()
    resources: Resources = Resources()
    store: Location | None = None

    @field_validator("format")
    @classmethod
    def _check_format(cls, version: int) -> int:
        if version != JOB_FORMAT:
            raise ValueError(f"this release reads format {JOB_FORMAT}. Upgrade raymerge")
        return version

    @field_validator("tasks")
    @classmethod
    def _check_tasks(cls, tasks: list[TaskSpec]) -> list[TaskSpec]:
        names = [task.name.casefold() for task in tasks]
        for task in tasks:
            if names.count(task.name.casefold()) > 1:
                raise ValueError(f"two tasks are named '{task.name}'. Rename one")
            if task.kind != tasks[0].kind:
                raise ValueError(
                    f"'{task.name}' is {task.kind} but '{tasks[0].name}' is {tasks[0].kind}. "
                    "Give each kind a job of its own"
                )
        return tasks
