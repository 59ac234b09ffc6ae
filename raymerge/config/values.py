"""The kinds of value that a job's keys take, and the base of its sections."""

import glob
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationInfo,
    model_validator,
)

from raymerge.errors import RaymergeError, choices_hint
from raymerge.storage.remote.bucket import (
    URI_FORMS,
    BucketPath,
    StoragePath,
    as_storage_path,
    is_uri,
)
from raymerge.storage.remote.downloads import download
from raymerge.storage.text import stated_for, with_stated

Role = Literal["attention_in", "attention_out", "mlp_in", "mlp_out"]
ROLES: tuple[Role, ...] = get_args(Role)

#: One value for each role, in the order of ROLES, for each block of layers.
Grid = tuple[tuple[float, ...], ...]

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def grid_value(grid: Grid, layer: int, depth: int, role: Role) -> float:
    """Return a layer's value from a grid, whose rows are equal, consecutive blocks of layers."""
    return grid[layer * len(grid) // depth][ROLES.index(role)]


def beside_job(path: str | Path, folder: Path) -> Path:
    """Resolve a path in a job, which may have Windows separators."""
    typed = folder / Path(path).expanduser()
    if not typed.exists():
        typed = folder / Path(str(path).replace("\\", "/")).expanduser()
    return typed.resolve()


def _as_place(value: Any, info: ValidationInfo) -> StoragePath:
    if not isinstance(value, str | Path | BucketPath):
        raise ValueError(f"give a path, {URI_FORMS}")
    if not isinstance(value, BucketPath) and not is_uri(value):
        return beside_job(value, (info.context or {}).get("folder", Path.cwd()))
    try:
        return as_storage_path(value)
    except RaymergeError as error:
        raise ValueError(str(error)) from None


def _locate(path: Path, info: ValidationInfo) -> Path:
    place = _as_place(path, info)
    try:
        return place if isinstance(place, Path) else download(place)
    except RaymergeError as error:
        raise ValueError(str(error)) from None


def _require_file(path: Path) -> Path:
    if not path.is_file():
        raise ValueError(f"there is no file {path}. Paths are relative to the job file")
    return path


def existing_file(path: Path, info: ValidationInfo) -> Path:
    return _require_file(_locate(path, info))


def _require_plain_name(name: str) -> str:
    # A name becomes a folder and a column heading.
    unaccented = "".join(letter for letter in name if unicodedata.category(letter)[0] != "M")
    if not re.fullmatch(r"\w([\w .+()-]{0,98}[\w)])?", unaccented):
        raise ValueError(
            "use up to 100 letters, digits, spaces and ._+()-, a letter or digit first"
        )
    return name


def as_grid(value: Any) -> Any:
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


def _require_share(floor: float) -> float:
    if floor > 2:
        raise ValueError("give a share of the expert's score, such as 0.95, and not a percentage")
    return floor


def _require_order(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError("put the lower bound first")
    return bounds


Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Finite = Annotated[float, Field(allow_inf_nan=False)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Floor = Annotated[Finite, Field(ge=0), AfterValidator(_require_share)]
Seconds = Annotated[Positive, BeforeValidator(_as_seconds, json_schema_input_type=Positive | str)]
_Block = float | dict[Role, float]
_AS_GRID = BeforeValidator(as_grid, json_schema_input_type=_Block | list[_Block])
RidgeGrid = Annotated[
    tuple[tuple[Annotated[float, Field(gt=0)], ...], ...],
    Field(min_length=1),
    _AS_GRID,
]
FiniteGrid = Annotated[tuple[tuple[Finite, ...], ...], Field(min_length=1), _AS_GRID]
Range = Annotated[tuple[Positive, Positive], AfterValidator(_require_order)]
Text = Annotated[str, Field(min_length=1)]
PlainName = Annotated[str, AfterValidator(_require_plain_name)]
Location = Annotated[
    StoragePath, PlainValidator(_as_place, json_schema_input_type=str), PlainSerializer(str)
]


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

    def with_defaults(self, **values: Any) -> Self:
        """Return a copy with these values, which don't count as keys that the job has set."""
        copy = self.model_copy()
        vars(copy).update(values)
        return copy


class Source(Section):
    checkpoint: Text
    revision: Text | None = None
    #: It is joined to `checkpoint` as the job is read.
    subfolder: Text | None = Field(default=None, exclude=True)

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        if isinstance(value, dict) and value.get("checkpoint") and value.get("subfolder"):
            joined = f"{str(value['checkpoint']).rstrip('/')}/{str(value['subfolder']).strip('/')}"
            return {key: x for key, x in value.items() if key != "subfolder"} | {
                "checkpoint": joined
            }
        return {"checkpoint": str(value)} if isinstance(value, str | Path) else value


class HubData(Section):
    dataset: Text
    config: Text | None = None
    split: Text
    revision: Text | None = None

    def __str__(self) -> str:
        return f"{' '.join(filter(None, [self.dataset, self.config]))} ({self.split})"


def _require_codec(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"'{name}' isn't an encoding. Name one such as utf-8 or cp1252") from None
    return name


class TextData(Section):
    path: Path
    encoding: Annotated[Text, AfterValidator(_require_codec)] | None = None
    quoting: Literal["standard", "none"] | None = None


@dataclass(frozen=True)
class DataPart:
    """One use's rows of a task's `data`, which is cut at shares of its seeded order."""

    whole: Path | HubData
    use: str
    cuts: tuple[float, ...] = ()
    #: How many of the cuts precede these rows.
    index: int = 0
    seed: int = 0
    keeps_classes: bool = False

    def __str__(self) -> str:
        return f"{self.whole} ({self.use} rows)"


DataSource = Path | HubData | DataPart


def matches_of(pattern: Path) -> list[Path]:
    """List the files that a path with `*` or `?` in it stands for, less the hidden ones."""
    # A bracket is likelier to be in a folder's name than to mean a set of letters.
    found = glob.glob(str(pattern).replace("[", "[[]"), recursive=True)
    return sorted(filter(Path.is_file, map(Path, found)))


def _as_data_source(value: Any, info: ValidationInfo) -> Path | HubData:
    stated = stated_for(value)
    if isinstance(value, dict) and "dataset" not in value and value.keys() & TextData.model_fields:
        stated = TextData.model_validate(value).model_dump(exclude={"path"}, exclude_none=True)
        value = value["path"]
    if isinstance(value, str | Path):
        path = _locate(Path(value), info)
        return with_stated(
            path if path.is_dir() or matches_of(path) else _require_file(path), stated
        )
    if not isinstance(value, dict | HubData):
        raise ValueError("give a path, or a hub data set as {dataset: NAME, split: SPLIT}")
    source = HubData.model_validate(value)
    folder = _locate(Path(source.dataset), info)
    return source.model_copy(update={"dataset": str(folder)}) if folder.is_dir() else source


def _as_plain(source: DataSource) -> Any:
    if stated := stated_for(source):
        return {"path": str(source), **stated}
    return source.model_dump(exclude_none=True) if isinstance(source, HubData) else str(source)


DataFile = Annotated[
    DataSource,
    PlainValidator(_as_data_source, json_schema_input_type=str | TextData | HubData),
    PlainSerializer(_as_plain),
]


def grid_keys(grid: Grid) -> list[Any]:
    """Return a grid as a job file writes it."""
    return [row[0] if len(set(row)) == 1 else dict(zip(ROLES, row, strict=True)) for row in grid]
