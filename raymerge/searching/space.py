"""What a search may vary, for each method."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from raymerge.assembly.candidate import Blend, Solve
from raymerge.job import Job
from raymerge.job_values import ROLES, Grid, grid_value
from raymerge.protocol import paper_protocol
from raymerge.searching.lattice import Dimension, Lattice, Point

# Ridges lie on a lattice, or no two trials would ever share a Cholesky factor.
_RIDGES_PER_DECADE = 4
_SCALE_STEPS = 80
_MIX = Dimension(0.0, 1.0, 10, adjustable=False)
_TWO_SIDED_SCALES = (0.85, 1.15)
_REACH = Dimension(0.7, 1.3, 30, adjustable=False)
_EMPHASIS = Dimension(-1.0, 1.0, 20, adjustable=False)


def searched_ridges(job: Job, generates: bool) -> tuple[float, float]:
    return job.search.ridge or paper_protocol(generates).ridge_range


class Space(Lattice, ABC):
    def __init__(self, job: Job, generates: bool, depth: int) -> None:
        super().__init__({})
        self._method = job.method
        self._blocks = job.search.blocks or min(paper_protocol(generates).blocks, depth)

    def start(self) -> Point:
        """The point nearest to the job's own `method`."""
        return self.point(self.units(self._given()))

    @abstractmethod
    def change(self, point: Point) -> Solve | Blend: ...

    @abstractmethod
    def _given(self) -> Point: ...

    def _grid(self, point: Point, name: str) -> Grid:
        return tuple((point[f"{name}.{block}"],) * len(ROLES) for block in range(self._blocks))

    def _by_block(self, grid: Grid, name: str) -> Point:
        blocks = self._blocks
        return {f"{name}.{b}": grid_value(grid, b, blocks, ROLES[0]) for b in range(blocks)}


class BmmSpace(Space):
    """The paper's: four ridges and a scale for each block of layers."""

    def __init__(self, job: Job, generates: bool, depth: int) -> None:
        super().__init__(job, generates, depth)
        low, high = searched_ridges(job, generates)
        ridge_steps = max(1, round(_RIDGES_PER_DECADE * math.log10(high / low)))
        for block in range(self._blocks):
            for role in ROLES:
                self.dimensions[f"ridge.{block}.{role}"] = Dimension(low, high, ridge_steps, True)
            self.dimensions[f"scale.{block}"] = Dimension(*job.search.scale, _SCALE_STEPS)
        if job.method.statistics == "mixed":
            self.dimensions["mix"] = _MIX

    def change(self, point: Point) -> Solve:
        ridge = tuple(
            tuple(point[f"ridge.{block}.{role}"] for role in ROLES) for block in range(self._blocks)
        )
        return Solve(ridge, self._grid(point, "scale"), point.get("mix", self._method.mix))

    def _given(self) -> Point:
        ridges = {
            f"ridge.{block}.{role}": grid_value(self._method.ridge, block, self._blocks, role)
            for block in range(self._blocks)
            for role in ROLES
        }
        return ridges | self._by_block(self._method.scale, "scale") | {"mix": self._method.mix}


class TwoSidedSpace(Space):
    """A scale and a reach for each block, and an emphasis for each of `lessons`."""

    def __init__(self, job: Job, generates: bool, depth: int, lessons: Sequence[str]) -> None:
        super().__init__(job, generates, depth)
        self._lessons = lessons
        scales = job.search.scale if "scale" in job.search.model_fields_set else _TWO_SIDED_SCALES
        for block in range(self._blocks):
            self.dimensions[f"scale.{block}"] = Dimension(*scales, _SCALE_STEPS)
            self.dimensions[f"reach.{block}"] = _REACH
        self.dimensions |= {f"emphasis.{lesson}": _EMPHASIS for lesson in lessons}

    def change(self, point: Point) -> Blend:
        emphasis = tuple(point[f"emphasis.{lesson}"] for lesson in self._lessons)
        return Blend(self._grid(point, "scale"), self._grid(point, "reach"), emphasis)

    def _given(self) -> Point:
        method = self._method
        emphasis = {f"emphasis.{name}": method.emphasis.get(name, 0.0) for name in self._lessons}
        return (
            emphasis | self._by_block(method.scale, "scale") | self._by_block(method.reach, "reach")
        )
