"""What a search may vary, for each method."""

from collections.abc import Collection

from raymerge.config.job import Job
from raymerge.config.paper import paper_protocol
from raymerge.config.values import ROLES, Grid, grid_value
from raymerge.methods.assembly.candidate import Params
from raymerge.methods.lattice import Lattice, Point
from raymerge.training.tuning import Tuning

SCALE_STEPS = 80


class Space(Lattice):
    """A search space with no dimensions, to which a solver's subclass adds its own."""

    def __init__(self, job: Job, generates: bool, depth: int) -> None:
        super().__init__({})
        self._blocks = job.search.blocks or min(paper_protocol(generates).blocks, depth)

    def start(self) -> Point:
        """Return the point nearest to the job's own `method`."""
        return self.point(self.units(self._given()))

    def favouring(self, experts: Collection[str]) -> list[Point]:
        """Return the start with more weight on these experts, and then with more still."""
        return []

    def change(self, point: Point) -> Params | None:
        return None

    def tuning(self, point: Point) -> Tuning:
        """Return the polish's settings at a point, where the trials are short polishes."""
        return Tuning()

    def _given(self) -> Point:
        return {}

    def _grid(self, point: Point, name: str) -> Grid:
        return tuple((point[f"{name}.{block}"],) * len(ROLES) for block in range(self._blocks))

    def _by_block(self, grid: Grid, name: str) -> Point:
        blocks = self._blocks
        return {f"{name}.{b}": grid_value(grid, b, blocks, ROLES[0]) for b in range(blocks)}
