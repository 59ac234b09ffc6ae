"""Choosing between a Cholesky factor for each ridge and one eigendecomposition for them all."""

import math

from raymerge.config.job import Job
from raymerge.config.paper import paper_protocol
from raymerge.methods.lattice import Dimension
from raymerge.methods.sizes import gram_bytes
from raymerge.solvers.bmm.options import options_in
from raymerge.tasks.plan import Plan

# Ridges lie on a lattice, or no two trials would ever share a Cholesky factor.
_RIDGES_PER_DECADE = 4
#: How many Cholesky factors take the time of an eigendecomposition. See `benchmarks.assembly`.
FACTORS_A_DECOMPOSITION = 40


def ridge_lattice(job: Job, generates: bool) -> Dimension:
    low, high = job.search.ridge or paper_protocol(generates).ridge_range
    return Dimension(low, high, max(1, round(_RIDGES_PER_DECADE * math.log10(high / low))), True)


def decomposes(plan: Plan) -> bool:
    """Whether each Gram is decomposed. A mix of two kinds has other eigenvectors in each trial."""
    job, generates = plan.job, plan.layout.generates
    method = options_in(job)
    if len(method.gram_kinds) != 1:
        return False
    if method.factorisation != "auto" or plan.command != "search":
        return method.factorisation == "eigen"
    default = math.inf if job.search.time else paper_protocol(generates).trials
    trials, ridges = job.search.trials or default, ridge_lattice(job, generates).steps + 1
    each = gram_bytes(plan.layout, *method.gram_kinds)
    cached = min(1, job.resources.factor_cache_gb * 1e9 / (ridges * each))
    if cached == 1:
        return False
    return min(trials, ridges + (trials - ridges) * (1 - cached)) > FACTORS_A_DECOMPOSITION
