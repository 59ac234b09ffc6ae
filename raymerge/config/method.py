"""The base class of a job's `method`, which each solver extends with its own options."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import field_validator

from raymerge.config.anchor import Anchor, is_plain_method, require_method
from raymerge.config.solvers import SOLVERS, solver_module
from raymerge.config.values import Section

if TYPE_CHECKING:
    from raymerge.config.job import Job
    from raymerge.config.job_file import JobFile


@dataclass(frozen=True)
class JobFacts:
    """What the check has learnt of a job, for the defaults of its method."""

    is_search: bool
    generates: bool
    has_calibration: bool
    #: Whether validation rows, or calibration rows that are held out, can judge a polish.
    can_judge: bool
    #: The experts that have no task and no head, and so can't teach.
    headless: tuple[str, ...]


class Method(Section):
    #: Whether the model is the anchor itself, whose options are then the method's own.
    is_plain: ClassVar[bool] = False
    #: Whether the method reads each expert's outputs on calibration rows.
    distils: ClassVar[bool] = False
    #: Whether a search tries each of the rule's scales for the anchor.
    searches_anchor_scale: ClassVar[bool] = True
    #: The keys outside `method` that other methods refuse.
    job_keys: ClassVar[tuple[str, ...]] = ()

    name: str
    anchor: Anchor = Anchor(name="tsv")

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        return require_method(name, *SOLVERS)

    @field_validator("anchor", mode="before")
    @classmethod
    def _name_default_anchor(cls, anchor: Any) -> Any:
        is_unnamed = isinstance(anchor, dict) and anchor.keys().isdisjoint({"name", "checkpoint"})
        return {"name": cls.model_fields["anchor"].default.name} | anchor if is_unnamed else anchor

    @property
    def anchor_key(self) -> str:
        """The job key that holds the anchor's options."""
        return "method" if self.is_plain else "method.anchor"

    @property
    def needs_grams(self) -> bool:
        """Whether the method reads each expert's activation Grams."""
        return False

    @property
    def named_teachers(self) -> dict[tuple[str, ...], str]:
        """The experts that the method's options name, by the path of each such option."""
        return {}

    @property
    def open_options(self) -> set[str]:
        """The options that a search may change when it resumes, as long as it has no trials."""
        return set()

    def settled(self, file: "JobFile", facts: JobFacts, notices: list[str]) -> "Job":
        """Return the job with this method's defaults, for the polish and the trials too."""
        return file.job

    def calibration_rows(self, facts: JobFacts) -> int | None:
        """Return the default of `rows.calibration`, if the method has one of its own."""
        return None

    def at_effort(self, share: float) -> dict[str, Any]:
        """Return the options that make the method do about this share of its usual work."""
        return {}

    def identity(self) -> dict[str, Any]:
        """Return the options that a resumed run must keep."""
        return self.model_dump(exclude={"anchor"})


def options_of(method: str) -> type[Method]:
    options: type[Method] = solver_module(method, "options").OPTIONS
    return options


def parse_method(value: Any) -> Method:
    """Validate a job's `method` by the class that its name chooses, or else its keys."""
    if isinstance(value, Method):
        return value
    value = {"name": value} if isinstance(value, str) else value
    if not isinstance(value, dict):
        return Method.model_validate(value)
    value = {key: item for key, item in value.items() if item is not None}
    if is_plain_method(name := value.get("name")):
        return options_of(value["name"]).model_validate({"name": name, "anchor": value})
    keys = {each: options_of(each).model_fields.keys() for each in SOLVERS}
    known = value.keys() & set().union(*keys.values())
    if name not in SOLVERS:
        name = next((each for each in SOLVERS if known <= keys[each]), SOLVERS[0])
    for foreign in sorted(known - keys[name]):
        owner = next(each for each in SOLVERS if foreign in keys[each])
        raise ValueError(f"`{foreign}` belongs to {owner}. Remove it, or set `name: {owner}`")
    return options_of(name).model_validate(value if name == SOLVERS[0] else {"name": name} | value)
