"""A job's anchor, which is any plain merge method with its options, and the part that is merged."""

import json
from importlib.metadata import EntryPoint, entry_points
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from raymerge.config.schedule import schedule
from raymerge.config.solvers import SOLVERS
from raymerge.config.values import Finite, Fraction, Positive, Role, Section, Text
from raymerge.errors import choices_hint

METHOD_ENTRY_POINTS = "raymerge.methods"

#: The options of each built-in method. Their defaults are in `methods/rules/`.
METHOD_OPTIONS = {
    "average": (),
    "task-arithmetic": ("combine",),
    "ties": ("density", "trim", "combine", "rescale", "tensors"),
    "dare": ("drop", "seed", "combine", "rescale", "tensors"),
    "dare-ties": ("drop", "seed", "density", "combine", "rescale", "tensors"),
    "della": ("drop", "spread", "seed", "elect", "combine", "rescale", "tensors"),
    "breadcrumbs": ("density", "outliers", "elect", "combine", "rescale", "tensors"),
    "sce": ("density", "threshold", "tensors"),
    "localize-and-stitch": ("density", "tensors"),
    "model-stock": (),
    "slerp": ("of", "threshold"),
    "multi-slerp": ("of",),
    "consensus": ("threshold", "votes", "tensors"),
    "cart": ("rank", "strength"),
    "tsv": ("rank",),
    "weighted-tsv": ("rank",),
    "iso-c": (),
    "iso-cts": ("common",),
    "wudi": ("steps", "learning_rate"),
    "doge": ("steps", "learning_rate", "eta", "density", "shared"),
    "ace": ("epsilon", "threshold", "rank"),
    "regmean": ("alpha",),
    "regmean++": ("alpha",),
    "fisher": ("rows", "seed", "tensors"),
    "adamerging": ("steps", "learning_rate", "batch", "start", "seed"),
}
_OPTIONS = {option for method_option in METHOD_OPTIONS.values() for option in method_option}
#: In `weights`, the base as one of the models that are averaged.
BASE_WEIGHT = "base"

Share = Annotated[float, Field(gt=0, le=1)]
if TYPE_CHECKING:
    Weight = Any
    Density = Any
    Drop = Any
else:
    Weight, Density = schedule(Finite), schedule(Share, within=Fraction)
    Drop = schedule(Annotated[float, Field(ge=0, lt=1)])
Setting = bool | int | float | str
Component = Literal["attention", "mlp", Role, "norms", "embeddings"]


def installed_methods() -> dict[str, EntryPoint]:
    taken = {*METHOD_OPTIONS, *SOLVERS}
    return {
        point.name: point
        for point in entry_points(group=METHOD_ENTRY_POINTS)
        if point.name not in taken
    }


def is_plain_method(name: object) -> bool:
    return isinstance(name, str) and (name in METHOD_OPTIONS or name in installed_methods())


def require_method(name: str, *others: str) -> str:
    if name not in others and not is_plain_method(name):
        names = [*others, *METHOD_OPTIONS, *installed_methods()]
        raise ValueError(f"there is no method '{name}'. {choices_hint(name, names, len(names))}")
    return name


def _number_or_doge(start: Any) -> Any:
    try:
        return start if start == "doge" else float(start)
    except (TypeError, ValueError):
        raise ValueError("give a number, such as 0.3, or doge") from None


class Anchor(Section):
    name: Annotated[str, AfterValidator(require_method)] | None = None
    checkpoint: Text | None = None
    revision: Text | None = None
    scale: Finite | None = None
    weights: dict[Text, Weight] | None = None

    alpha: Fraction | None = None
    batch: PositiveInt | None = None
    combine: Literal["sum", "mean"] | None = None
    common: Fraction | None = None
    density: Density | None = None
    drop: Drop | None = None
    elect: bool | None = None
    epsilon: Positive | None = None
    eta: Positive | None = None
    learning_rate: Positive | None = None
    of: Literal["weights", "changes"] | None = None
    outliers: Drop | None = None
    rank: Share | None = None
    rescale: Literal["entries", "norm", "none"] | None = None
    rows: PositiveInt | None = None
    seed: NonNegativeInt | None = None
    shared: Fraction | None = None
    spread: Drop | None = None
    start: Annotated[Finite | Literal["doge"], BeforeValidator(_number_or_doge)] | None = None
    steps: NonNegativeInt | None = None
    strength: Finite | None = None
    tensors: Literal["linear", "all"] | None = None
    threshold: Annotated[Finite, Field(ge=0)] | None = None
    trim: Literal["tensor", "model"] | None = None
    votes: PositiveInt | None = None
    #: An installed method's options, which only its function knows.
    own: dict[str, Setting] | None = None

    @classmethod
    def expand_shorthand(cls, value: Any) -> Any:
        value = {"name": value} if isinstance(value, str) else value
        name = value.get("name") if isinstance(value, dict) else None
        if not is_plain_method(name) or name in METHOD_OPTIONS:
            return value
        general = {key: value[key] for key in value.keys() & {"name", "scale", "weights"}}
        return general | {"own": {key: value[key] for key in value if key not in general}}

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if (self.name is None) == (self.checkpoint is None):
            raise ValueError("give either a method's `name` or a `checkpoint`")
        if self.weights and self.checkpoint:
            raise ValueError("`weights` are for a method's experts. Use `scale`")
        if self.revision and not self.checkpoint:
            raise ValueError("`revision` belongs to a checkpoint. Remove it")
        if self.name in METHOD_OPTIONS or self.checkpoint:
            for option in self.options.keys() - METHOD_OPTIONS.get(self.name or "", ()):
                owners = [name for name, options in METHOD_OPTIONS.items() if option in options]
                raise ValueError(f"`{option}` belongs to {', '.join(owners)}. Remove it")
        return self

    @property
    def options(self) -> dict[str, Any]:
        return self.model_dump(include=_OPTIONS, exclude_none=True) | (self.own or {})

    @property
    def schedules(self) -> list[str]:
        """Spell out what varies, for a key that follows the order of each mapping."""
        varied = {key: x for key, x in self.options.items() if isinstance(x, dict)}
        return [json.dumps([self.weights, varied])] if self.weights or varied else []

    def with_options(self, options: dict[str, Any]) -> "Anchor":
        keys = {"name": self.name, "scale": self.scale, "weights": self.weights}
        return Anchor.model_validate(keys | self.options | options)


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _as_indices(value: Any) -> Any:
    indices: list[Any] = []
    for item in _as_list(value):
        first, dash, last = str(item).replace(" ", "").partition("-")
        is_range = dash and first.isdecimal() and last.isdecimal() and len(last) < 5
        if is_range and int(first) > int(last):
            raise ValueError(f"put the lower bound of {item} first")
        indices += range(int(first), int(last) + 1) if is_range else [item]
    return indices


def _require_components(value: Any) -> Any:
    for item in _as_list(value):
        if item not in (names := get_args(Component)):
            raise ValueError(f"'{item}' isn't a component. {choices_hint(str(item), names)}")
    return _as_list(value)


class Only(Section):
    layers: (
        Annotated[
            list[int],
            Field(min_length=1),
            BeforeValidator(_as_indices, json_schema_input_type=int | str | list[int | str]),
        ]
        | None
    ) = None
    components: (
        Annotated[
            list[Component],
            Field(min_length=1),
            BeforeValidator(
                _require_components, json_schema_input_type=Component | list[Component]
            ),
        ]
        | None
    ) = None
    rest: Literal["average", "base"] = "average"
