"""The forms that two-sided BMM takes at a plan's size."""

from raymerge.methods.sizes import moment_widths
from raymerge.solvers.two_sided.options import options_in
from raymerge.tasks.plan import Plan

# Fixed limits, and not the machine's, so that a job means the same merge wherever it runs.
_MAX_DENSE_BYTES, _MAX_MOMENT_RANK = 2e9, 512
_MAX_RESPONSE_BYTES, _RESPONSE_RANK = 4e9, 64


def moment_rank(plan: Plan) -> int | None:
    """Return the rank of compact moments, or None for dense ones."""
    method, widths = options_in(plan.job), moment_widths(plan.layout)
    fits = 4 * len(plan.calibration_sets) * sum(width**2 for width in widths) <= _MAX_DENSE_BYTES
    if method.moments == "dense" or (method.moments == "auto" and fits and not method.rank):
        return None
    return method.rank or min(max(plan.model_config.hidden_size // 4, 16), _MAX_MOMENT_RANK)


def moment_bytes(plan: Plan) -> int:
    """Count the bytes of one round's moments."""
    rank = moment_rank(plan)
    each = sum(width * min(rank or width, width) for width in moment_widths(plan.layout))
    return 4 * len(plan.calibration_sets) * each


def has_responses(plan: Plan) -> bool:
    """Whether the last round adds each teacher's direction, which an emphasis follows."""
    is_searched = plan.job.search.trials != 0 if plan.command == "search" else _fit_whole(plan)
    return (is_searched and len(plan.calibration_sets) > 1) or bool(options_in(plan.job).emphasis)


def response_rank(plan: Plan) -> int | None:
    """Return the rank of those directions, or None where each is as large as the weights."""
    return None if _fit_whole(plan) else _RESPONSE_RANK


def response_bytes(plan: Plan) -> int:
    layers, rank = plan.layout.layers, response_rank(plan)
    widths = sum(sum(layer.shapes[name]) for layer in layers for name in layer.solved)
    each = rank * widths if rank else plan.layout.solved_count
    return 4 * each * len(plan.calibration_sets) * has_responses(plan)


def _fit_whole(plan: Plan) -> bool:
    return 4 * len(plan.calibration_sets) * plan.layout.solved_count <= _MAX_RESPONSE_BYTES
