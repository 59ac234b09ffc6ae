"""The options of two-sided BMM, and its default rounds, polish and trials."""

import math
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from raymerge.config.anchor import Anchor
from raymerge.config.job import Job, Polish
from raymerge.config.job_file import JobFile
from raymerge.config.method import JobFacts, Method
from raymerge.config.values import Finite, FiniteGrid, RidgeGrid, Text, as_grid
from raymerge.solvers.bmm.options import BmmOptions


class TwoSidedOptions(Method):
    distils: ClassVar[bool] = True
    # The rounds undo a poor scale.
    searches_anchor_scale: ClassVar[bool] = False
    job_keys: ClassVar[tuple[str, ...]] = ("polish.first", "polish.tune")

    name: str = "two-sided"
    # The rounds and the polish soon restore a narrow skill, and a broad one only slowly.
    anchor: Anchor = Anchor(name="weighted-tsv")
    ridge: RidgeGrid = as_grid(0.01)
    scale: FiniteGrid = as_grid(1.0)
    rounds: PositiveInt = 8
    moments: Literal["auto", "dense", "compact"] = "auto"
    rank: PositiveInt | None = None
    reach: FiniteGrid = as_grid(1.0)
    emphasis: dict[Text, Finite] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_rank(self) -> Self:
        if self.rank and self.moments == "dense":
            raise ValueError("`rank` belongs to compact moments. Remove it, or remove `moments`")
        return self

    @property
    def stops_early(self) -> bool:
        """Whether `rounds` is only the most that are run, since the job didn't set it."""
        return "rounds" not in self.model_fields_set

    @property
    def named_teachers(self) -> dict[tuple[str, ...], str]:
        return {("emphasis", name): name for name in self.emphasis}

    @property
    def open_options(self) -> set[str]:
        # The default number follows from the polish, which may change too.
        return {"rounds"} if self.stops_early else set()

    def settled(self, file: JobFile, facts: JobFacts, notices: list[str]) -> Job:
        job, given = file.job, self.model_fields_set
        is_default = "name" not in given and given <= BmmOptions.model_fields.keys()
        if is_default and (facts.headless or not facts.has_calibration):
            if facts.has_calibration:
                notices.append(f"'{facts.headless[0]}' has no usable head: the method is bmm.")
            shared = {key: getattr(self, key) for key in given}
            return BmmOptions.model_construct(given, **shared).settled(file, facts, notices)
        if job.search.ridge:
            notices.append("search.ridge has no effect: it belongs to `method: bmm`.")
        polish = job.polish or (Polish() if facts.can_judge else None)
        if polish is None or polish.steps == 0:
            return job
        method, search, generates = self, job.search, facts.generates and bool(job.tasks)
        # Trials gain only where the objective asks for more than nearness to the experts.
        needs_trials = polish.tune or job.objective.name == "worst"
        # Within a budget, a generator gains far more from the steps that the trials would cost.
        needs_trials |= generates and bool(
            not job.budget or polish.first or job.objective.length_penalty
        )
        if search.trials is None and not (search.time or needs_trials or job.has_floor):
            search = search.with_defaults(trials=0)
        if polish.first is None and facts.is_search and search.trials != 0 and not polish.tune:
            polish = polish.with_defaults(first=True)
        if self.stops_early and (not generates or (job.budget and not polish.first)):
            # A second round's seconds gain more when they go to the polish.
            method = self.with_defaults(rounds=1)
        return job.with_defaults(method=method, search=search, polish=polish)

    def at_effort(self, share: float) -> dict[str, Any]:
        return {"rounds": min(self.rounds, math.ceil(2 * share))} if self.stops_early else {}

    def identity(self) -> dict[str, Any]:
        return super().identity() | (
            {"rounds": ("at most", self.rounds)} if self.stops_early else {}
        )


def options_in(job: Job) -> TwoSidedOptions:
    assert isinstance(job.method, TwoSidedOptions)
    return job.method


OPTIONS = TwoSidedOptions
