"""The typed job. docs/job.md describes every key."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    SerializeAsAny,
    field_validator,
    model_validator,
)

from raymerge.config.anchor import Only, Setting
from raymerge.config.method import Method, parse_method
from raymerge.config.tasks import KINDS, TaskSpec
from raymerge.config.values import (
    DataFile,
    Floor,
    Location,
    PlainName,
    Positive,
    Range,
    Seconds,
    Section,
    Source,
    Text,
)

JOB_FORMAT = 1
#: A recipe of the first format doesn't state it.
RECIPE_FORMAT = 2
#: As the `base`, the mean of the experts.
MEAN_BASE = "mean"

Precision = Literal["auto", "float32", "bfloat16", "float16"]

_MIN_GPU_SHARE = 0.01


class ExpertSource(Source):
    calibration: DataFile | None = None
    #: The expert's field, in a few words, which steers the prompts that are written for it.
    about: Text | None = None
    #: For an adapter that wasn't trained on the base: what its own model is to the base.
    trained_on: Literal["ancestor", "fine-tune"] | None = None
    #: For an adapter: the model to fold it into, in place of the one that its config names.
    onto: Source | None = None


class Search(Section):
    trials: NonNegativeInt | None = None
    time: Seconds | None = None
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    blocks: PositiveInt | None = None
    ridge: Range | None = None
    scale: Range = (0.7, 1.5)
    first_rung: PositiveInt = 32
    reduction: Annotated[int, Field(ge=2)] = 4
    finalists: PositiveInt = 3
    #: None sets it by the slowest rung so far.
    rung_timeout: Seconds | None = None
    #: Values to try for the anchor's options.
    options: dict[Text, Annotated[list[Setting], Field(min_length=1)]] | None = None


class ObjectiveSpec(Section):
    name: Literal["mean", "normalised", "worst"] = "mean"
    labels: bool = True
    floor: Floor | None = None
    #: What 1,000 tokens of a mean reply cost, on the scale of a score from 0 to 1.
    length_penalty: Positive | None = None

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        value = {"name": value} if isinstance(value, str) else value
        if isinstance(value, dict) and value.get("name") == "label-free":
            return value | {"name": "mean", "labels": False}
        if isinstance(value, dict) and value.get("name") == "normalized":
            return value | {"name": "normalised"}
        return value


class Polish(Section):
    steps: NonNegativeInt | None = None
    #: Ends it after this many of the steps, at the learning rates that all of them would have.
    stop_at: PositiveInt | None = None
    #: From each of these steps on, the number that takes the place of `steps`.
    replanned: dict[PositiveInt, PositiveInt] | None = None
    learning_rate: Positive | None = None
    #: Multiplies the largest learning rates. With this or `learning_rate`, the loss sets none.
    rate_factor: Positive | None = None
    #: Of the loss. None chooses one for each expert.
    temperature: Positive | None = None
    #: 0 trains whole weights. None does so if they fit.
    rank: NonNegativeInt | None = None
    keep: Literal["if-better", "always"] = "if-better"
    #: Whether it starts from the rounds' own solution, and scale, reach and emphasis follow it.
    first: bool | None = None
    #: Whether a search's trials are short polishes, whose winner is then polished in full.
    tune: bool = False
    #: Multiplies the size of every step, however that is set.
    step_factor: Positive | None = None
    #: By expert, what its loss counts in each step, besides its tasks' weights.
    balance: dict[Text, Positive] | None = None

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        return ({} if value else {"steps": 0}) if isinstance(value, bool) else value

    @field_validator("replanned")
    @classmethod
    def _check_totals(cls, totals: dict[int, int]) -> dict[int, int]:
        for done in (done for done, total in totals.items() if total < done):
            raise ValueError(f"after {done} steps there can't be fewer in all. Raise that total")
        return dict(sorted(totals.items()))

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.first and self.tune:
            raise ValueError("`first` puts the trials after it, and `tune` before it. Remove one")
        return self


class Posterior(Section):
    samples: PositiveInt = 10
    #: None chooses it on validation rows.
    beta: Positive | None = None

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        return {"samples": value} if isinstance(value, int) else value


class Export(Section):
    dtype: Literal["auto", "base", "float32", "bfloat16", "float16"] = "auto"
    #: None writes them if there are several. Unless it is false, `model/` has the first's head.
    classifiers: bool | None = None
    lora: PositiveInt | None = None


class Report(Section):
    #: Whether the report and replies.jsonl hold the tasks' rows.
    rows: bool = True
    #: A task's test rows for the models on the way to the merge, such as the anchor. 0 means all.
    sample: NonNegativeInt = 256


class RowLimits(Section):
    calibration: PositiveInt | None = None
    validation: PositiveInt | None = None
    test: PositiveInt | None = None


class Resources(Section):
    workers: PositiveInt | None = None
    cpus: PositiveInt | None = None
    gpus: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    gpu_hours: Positive | None = None
    object_store_gb: Annotated[float, Field(ge=0.1, allow_inf_nan=False)] | None = None
    gram_memory_gb: Positive = 8.0
    factor_cache_gb: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 2.0
    gpu_memory_share: Annotated[float, Field(gt=0, lt=1)] | None = None
    keep_rounds: bool = False
    checkpoint_every: Seconds = 120.0

    @field_validator("gpus")
    @classmethod
    def _check_share(cls, share: float | None) -> float | None:
        if share and share < _MIN_GPU_SHARE:
            raise ValueError(f"no engine fits in that. Use 0, or {_MIN_GPU_SHARE} or more")
        if share and share > 1 and share % 1:
            raise ValueError("a worker takes a part of one GPU, or whole ones. Round it")
        return share


class Trackers(Section):
    """The arguments of each one's Tune callback."""

    tensorboard: dict[str, Any] | None = None
    wandb: dict[str, Any] | None = None
    mlflow: dict[str, Any] | None = None

    @model_validator(mode="before")
    @classmethod
    def _normalise(cls, value: Any) -> Any:
        """Accept a list of names, and let an empty key turn its tracker on."""
        if isinstance(value, str | list):
            value = dict.fromkeys(map(str, [value] if isinstance(value, str) else value))
        if not isinstance(value, dict):
            return value
        wanted = {name: options for name, options in value.items() if options is not False}
        return {
            name: {} if options is None or options is True else options
            for name, options in wanted.items()
        }


class Job(Section):
    format: int = JOB_FORMAT
    recipe_format: PositiveInt | None = None
    #: A checkpoint, or `mean`. None takes the one that the experts name, or else their mean.
    base: Source | None = None
    budget: Seconds | None = None
    tokenizer: Source | None = None
    engine: Literal["auto", "transformers", "vllm"] = "auto"
    precision: Precision = "auto"
    experts: dict[PlainName, ExpertSource] = Field(default_factory=dict)
    tasks: list[TaskSpec] = Field(default_factory=list)
    rows: RowLimits = RowLimits()
    #: Unlabelled rows of all the tasks together, which a search shares out among the experts.
    pool: DataFile | None = None
    #: How many prompts a search has a language model write for an expert that has few or none.
    write_rows: NonNegativeInt = 256
    #: Whether a search keeps the general skills of a base that is a chat model.
    guard: bool = True
    #: The share of its calibration rows that stands in for a task's missing validation rows.
    hold_out: Annotated[float, Field(ge=0, le=0.5)] | None = None
    #: The side that keeps a row which is in both.
    shared_rows: Literal["test", "train"] = "test"
    control_tokens: Literal["changed", "mean"] = "changed"
    #: What becomes of an expert's answers to calibration rows that loop or are cut off.
    unfinished_answers: Literal["keep", "drop"] = "keep"
    #: Whether experts that were tuned from a base with a head share it.
    share_head: bool | None = None
    preset: Literal["paper"] | None = None
    method: Annotated[SerializeAsAny[Method], BeforeValidator(parse_method)] = Field(
        default_factory=lambda: parse_method({})
    )
    only: Only | None = None
    objective: ObjectiveSpec = ObjectiveSpec()
    search: Search = Search()
    polish: Polish | None = None
    posterior: Posterior | None = None
    export: Export = Export()
    report: Report = Report()
    resources: Resources = Resources()
    trackers: Trackers = Trackers()
    store: Location | None = None
    run_code: bool = False
    trust_remote_code: bool = False

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        if isinstance(value, dict) and isinstance(value.get("posterior"), bool):
            value = value | {"posterior": {} if value["posterior"] else None}
        if isinstance(value, dict) and value.get("preset") == "paper":
            method = value.get("method", {})
            is_nameless = isinstance(method, dict) and method.get("name") is None
            return value | {"method": method | {"name": "bmm"}} if is_nameless else value
        return value

    @property
    def has_budget(self) -> bool:
        return bool(self.budget or self.resources.gpu_hours)

    @property
    def has_validation(self) -> bool:
        return any(task.has_rows("validation") for task in self.tasks)

    @property
    def has_floor(self) -> bool:
        return any(map(self.floor_of, self.tasks))

    def floor_of(self, task: TaskSpec) -> float | None:
        return self.objective.floor if task.floor is None else task.floor

    @field_validator("format")
    @classmethod
    def _check_format(cls, version: int) -> int:
        if version != JOB_FORMAT:
            raise ValueError(f"this release reads format {JOB_FORMAT}. Upgrade raymerge")
        return version

    @field_validator("recipe_format")
    @classmethod
    def _check_recipe_format(cls, version: int) -> int:
        if version > RECIPE_FORMAT:
            raise ValueError(f"this release reads format {RECIPE_FORMAT}. Upgrade raymerge")
        return version

    @field_validator("tasks")
    @classmethod
    def _check_tasks(cls, tasks: list[TaskSpec]) -> list[TaskSpec]:
        names = [task.name.casefold() for task in tasks]
        for task in tasks:
            if names.count(task.name.casefold()) > 1:
                raise ValueError(f"two tasks are named '{task.name}'. Rename one")
            if KINDS[task.kind].model != KINDS[tasks[0].kind].model:
                raise ValueError(
                    f"'{task.name}' is {task.kind} but '{tasks[0].name}' is {tasks[0].kind}. "
                    "Give each kind a job of its own"
                )
        return tasks
