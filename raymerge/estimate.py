"""How long a plan will take, by counting its operations."""

import time
from dataclasses import dataclass
from statistics import fmean
from typing import Self

import torch

from raymerge import sizing
from raymerge.capacity.memory_plan import MemoryPlan
from raymerge.evaluation import row_sets
from raymerge.job_tasks import Split
from raymerge.plan import Plan
from raymerge.polishing import STEP_ROWS, polish_steps
from raymerge.tasks.batches import token_count
from raymerge.two_sided.rounds import HELD_OUT_ROWS, PROBED_STEPS, ROUND_ROWS, SOLVER_STEPS

# Roughly the share of the matrix-product rate that whole stages reach on a CPU.
_EFFICIENCY = 0.5
_START_SECONDS = 40
_ANCHOR_SCALES = 8
# Bytes a second, from a disk or the object store to one worker.
_TRAFFIC_RATE = 2e9


@dataclass(frozen=True)
class Rates:
    """Of matrix products, in operations a second, for all workers together."""

    float32: float
    #: In the precision that the model runs in.
    model: float

    @classmethod
    def measure(cls, memory: MemoryPlan) -> Self:
        return cls(*(_rate(memory.workers, own) for own in (torch.float32, memory.settings.dtype)))


def estimate_seconds(memory: MemoryPlan, rates: Rates) -> float:
    plan, search = memory.plan, memory.plan.job.search
    a_token = 2 * plan.layout.solved_count * rates.float32 / rates.model
    seconds = _START_SECONDS + _operations(plan, a_token) / (_EFFICIENCY * rates.float32)
    seconds += _traffic(memory) / (_TRAFFIC_RATE * memory.workers.count)
    return seconds + (search.time if search.time and not search.trials else 0)


def _rate(workers: sizing.Workers, dtype: torch.dtype) -> float:
    size = 4096 if workers.gpus else 768
    matrix = torch.randn(size, size, dtype=dtype, device="cuda" if workers.gpus else "cpu")
    times = []
    for _ in range(6):
        started = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        times.append(time.perf_counter() - started)
    return float(2 * size**3 / min(times) * max(1, workers.count * workers.gpus))


def _traffic(memory: MemoryPlan) -> float:
    plan, needs, method = memory.plan, memory.needs, memory.plan.job.method
    total = 2 * needs.store_bytes() + (_ANCHOR_SCALES + (plan.trials or 0)) * needs.shared_bytes()
    if method.is_two_sided:
        # A student is loaded for each lesson and each probed step, from three float32 sources.
        loads = len(plan.lessons) + len(PROBED_STEPS) * memory.workers.count
        total += method.rounds * loads * 3 * 4 * plan.layout.parameter_count
    return total


def _operations(plan: Plan, a_token: float) -> float:
    """`a_token` is the cost of one token's forward pass, in operations of float32."""
    layout, search = plan.layout, plan.job.search
    solved = layout.solved_count
    products = sum(
        2 * layer.shapes[name][0] * layer.shapes[name][1] * layer.input_width(name)
        for layer in layout.layers
        for name in layer.solved
    )

    def forward(split: Split) -> float:
        rows = [row for task in plan.tasks_with(split) for row in task.examples[split]]
        tokens = sum(token_count(row.tokens) for row in rows if not row.readings)
        tokens += sum(len(reading.ids) for row in rows for reading in row.readings)
        # An answer's tokens, at about four characters each, cost three times a prompt's.
        generated = sum(len(str(row.answer)) / 4 + 1 for row in rows) if layout.generates else 0
        return a_token * (tokens + 3 * generated)

    calibration = sum(token_count(row) for e in plan.experts for row in e.calibration)
    statistics = calibration * (2 * solved + sizing.gram_bytes(layout, "activations") / 2)
    statistics += (len(plan.gram_kinds) + 2) * len(plan.experts) * products
    statistics += _teaching_operations(plan, a_token, products)
    final = 3 * forward("test") + forward("validation")
    if plan.polish:
        final += forward("test") + forward("validation")
    sizes = [sum(map(len, rows.values())) for rows in row_sets(plan, "validation")]
    if not sizes:
        return statistics + final

    def halving(survivors: float) -> float:
        shares = (size / sum(sizes) * survivors**rung for rung, size in enumerate(sizes))
        return sum(shares) * forward("validation")

    # ASHA promotes more than its share while its rungs are nearly empty.
    trial = halving(1.2 / search.reduction) + (2 * products if plan.gram_kinds else 0)
    return statistics + _ANCHOR_SCALES * halving(0.5) + (plan.trials or 0) * trial + final


def _teaching_operations(plan: Plan, forward: float, products: float) -> float:
    """`products` is the cost of multiplying each solved matrix by a dense moment."""
    method, lessons = plan.job.method, plan.lessons
    lengths = [
        fmean(token_count(row.tokens) + len(str(row.answer or "")) / 4 for row in lesson.rows)
        for lesson in lessons
    ]
    total = forward * sum(n * len(lesson.rows) for n, lesson in zip(lengths, lessons, strict=True))
    if method.is_two_sided:
        widths, entries = sizing.moment_widths(plan.layout), sizing.moment_bytes(plan) / 4
        a_token = ROUND_ROWS * (2 * forward + 2 * entries / len(lessons))
        a_token += HELD_OUT_ROWS * len(PROBED_STEPS) * forward
        dense_terms = entries / sum(width**2 for width in widths)
        solve = (SOLVER_STEPS + 1) * 2 * products * (dense_terms + 1)
        total += method.rounds * (a_token * sum(lengths) + solve)
    if plan.polish:
        total += polish_steps(plan) * (STEP_ROWS * sum(lengths) * 3 * forward + 2 * products)
    return total
