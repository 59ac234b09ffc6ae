"""The options of BMM, and the statistics that it takes by default."""

import math
from typing import ClassVar, Literal, Self

from pydantic import model_validator

from raymerge.config.job import Job
from raymerge.config.job_file import JobFile
from raymerge.config.method import JobFacts, Method
from raymerge.config.paper import paper_protocol
from raymerge.config.values import FiniteGrid, Fraction, RidgeGrid, as_grid


class BmmOptions(Method):
    job_keys: ClassVar[tuple[str, ...]] = ("preset", "posterior")

    name: str = "bmm"
    ridge: RidgeGrid = as_grid(0.01)
    scale: FiniteGrid = as_grid(1.0)
    #: Once the job is settled, None means that nothing is solved.
    statistics: Literal["activations", "data-free", "mixed"] | None = None
    mix: Fraction = 0.5
    factorisation: Literal["auto", "cholesky", "eigen"] = "auto"

    @model_validator(mode="after")
    def _check_factorisation(self) -> Self:
        if self.factorisation == "eigen" and self.statistics == "mixed":
            raise ValueError("each mix has eigenvectors of its own. Remove `factorisation`")
        return self

    @property
    def has_finite_ridge(self) -> bool:
        """Whether any matrix is solved. An infinite ridge keeps the anchor."""
        return any(math.isfinite(ridge) for block in self.ridge for ridge in block)

    @property
    def gram_kinds(self) -> tuple[str, ...]:
        if self.statistics == "mixed":
            return "activations", "data-free"
        return (self.statistics,) if self.statistics else ()

    @property
    def needs_grams(self) -> bool:
        return "activations" in self.gram_kinds

    def settled(self, file: JobFile, facts: JobFacts, notices: list[str]) -> Job:
        statistics = self.statistics or ("activations" if facts.has_calibration else "data-free")
        if not (facts.is_search or self.has_finite_ridge):
            return file.job.with_defaults(method=self.with_defaults(statistics=None))
        if not (self.statistics or facts.has_calibration):
            notices.append("The job has no calibration files, so its statistics are data-free.")
        return file.job.with_defaults(method=self.with_defaults(statistics=statistics))

    def calibration_rows(self, facts: JobFacts) -> int:
        return paper_protocol(facts.generates).calibration_rows


def options_in(job: Job) -> BmmOptions:
    assert isinstance(job.method, BmmOptions)
    return job.method


OPTIONS = BmmOptions
