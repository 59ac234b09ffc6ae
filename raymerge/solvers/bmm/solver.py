"""BMM as a solver, with the paper's search space."""

import math
from dataclasses import replace

from raymerge.config.job import Job
from raymerge.config.paper import paper_protocol
from raymerge.config.values import ROLES, grid_value
from raymerge.methods.assembly.anchors import AnchorBuilder
from raymerge.methods.assembly.narrowing import narrows_layers
from raymerge.methods.lattice import Dimension, Point
from raymerge.methods.linalg.factor_cache import needs_float64
from raymerge.methods.sizes import Sizes, gram_bytes, gram_widths
from raymerge.methods.space import SCALE_STEPS, Space
from raymerge.pipeline.solver import Solver, SolverCosts
from raymerge.pipeline.stages import DELIVERY, POLISH, SEARCH, SOLUTION, anchoring
from raymerge.pipeline.stages.stage import Stage
from raymerge.solvers.bmm.factorisation import decomposes, ridge_lattice
from raymerge.solvers.bmm.options import options_in
from raymerge.solvers.bmm.params import BmmParams
from raymerge.solvers.bmm.posterior import PosteriorSampling
from raymerge.solvers.bmm.stage import Sums, sums_bytes
from raymerge.tasks.plan import Plan

_MIX = Dimension(0.0, 1.0, 10, adjustable=False)


class BmmSolver(Solver):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.method = options_in(plan.job)
        self.solves = bool(self.method.gram_kinds)

    def stages(self) -> list[Stage | str]:
        *delivery, scores = DELIVERY
        solving = [*anchoring(self.plan, Sums()), *SOLUTION, *SEARCH, *POLISH]
        return [*solving, *delivery, PosteriorSampling(), scores]

    @property
    def trials(self) -> int | None:
        return self._trials_or(paper_protocol(self.plan.layout.generates).trials)

    def space(self, builder: AnchorBuilder | None = None, tried: Point | None = None) -> Space:
        return BmmSpace(self.plan.job, self.plan.layout.generates, self.plan.layout.depth)

    def default_change(self) -> BmmParams | None:
        method = self.method
        is_anchor = not method.has_finite_ridge and all(set(block) == {1} for block in method.scale)
        return None if is_anchor else BmmParams(method.ridge, method.scale, method.mix)

    def describe_statistics(self) -> str:
        return self.method.statistics or "none"

    def costs(self, sizes: Sizes) -> SolverCosts:
        plan, job, kinds = self.plan, self.plan.job, self.method.gram_kinds
        if not kinds:
            return SolverCosts()
        costs = SolverCosts(
            shared=sums_bytes(sizes),
            disk=sums_bytes(sizes),
            layer_host=sizes.layer_matrices * len(kinds),
            layer_device=3 * sizes.matrix + sizes.gram,
            layer_operations=sizes.product_operations * len(kinds),
            fetched=sizes.gram * len(kinds),
            trial_operations=sizes.product_operations,
        )
        if decomposes(plan):
            return replace(
                costs,
                shared=costs.shared / (2 if narrows_layers(sizes.layout, True) else 1),
                # In float64, with LAPACK's work space.
                layer_device=3 * sizes.matrix + 10 * sizes.gram,
                layer_operations=2 * sizes.product_operations,
                layer_eigen_operations=sum(x**3 for x in gram_widths(sizes.layout, *kinds)),
                work=3 * sizes.matrix + sizes.gram,
            )
        every = sum(gram_bytes(sizes.layout, kind) for kind in kinds)
        # A search comes back to several ridges for each Gram.
        cache = min(job.resources.factor_cache_gb * 1e9, (self.trials or math.inf) * every)
        lowest = min(ridge_lattice(job, sizes.layout.generates).low, *map(min, self.method.ridge))
        # The latest factor, and the matrix that it solves. Each expert's Gram has unit trace.
        wider = 1 + needs_float64(len(plan.experts), lowest)
        return replace(costs, work=(1 + wider) * sizes.matrix, kept=cache + wider * sizes.gram)


class BmmSpace(Space):
    """The paper's: four ridges and a scale for each block of layers."""

    def __init__(self, job: Job, generates: bool, depth: int) -> None:
        super().__init__(job, generates, depth)
        self._method = options_in(job)
        for block in range(self._blocks):
            for role in ROLES:
                self.dimensions[f"ridge.{block}.{role}"] = ridge_lattice(job, generates)
            self.dimensions[f"scale.{block}"] = Dimension(*job.search.scale, SCALE_STEPS)
        if self._method.statistics == "mixed":
            self.dimensions["mix"] = _MIX

    def change(self, point: Point) -> BmmParams:
        ridge = tuple(
            tuple(point[f"ridge.{block}.{role}"] for role in ROLES) for block in range(self._blocks)
        )
        return BmmParams(ridge, self._grid(point, "scale"), point.get("mix", self._method.mix))

    def _given(self) -> Point:
        ridges = {
            f"ridge.{block}.{role}": grid_value(self._method.ridge, block, self._blocks, role)
            for block in range(self._blocks)
            for role in ROLES
        }
        return ridges | self._by_block(self._method.scale, "scale") | {"mix": self._method.mix}


SOLVER = BmmSolver
