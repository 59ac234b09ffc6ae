"""What `raymerge check` says a job will cost on this machine. It counts operations; see docs."""

import shutil
import time
from statistics import fmean

import psutil
import torch

from raymerge import sizing
from raymerge.engines import choose_engine
from raymerge.evaluation import row_sets
from raymerge.job_tasks import SPLITS, Split
from raymerge.plan import Plan
from raymerge.polishing import STEP_ROWS, usual_steps
from raymerge.statistics.store import Store
from raymerge.two_sided.rounds import HELD_OUT_ROWS, PROBED_STEPS, ROUND_ROWS, SOLVER_STEPS

# Roughly the share of the matrix-product rate that whole stages reach on a CPU.
_EFFICIENCY = 0.5
_START_SECONDS = 40
_ANCHOR_SCALES = 8


def describe(plan: Plan) -> list[str]:
    layout, job = plan.layout, plan.job
    memory = psutil.virtual_memory().total
    node = sizing.Node(psutil.cpu_count() or 1, torch.cuda.device_count(), int(0.7 * memory))
    workers = sizing.size_workers(job.resources, [node], sizing.worker_bytes(plan))
    settings, notice = choose_engine(job, layout, bool(workers.gpus))
    parameters, solved = sizing.parameter_count(layout), sizing.solved_count(layout)
    sums = sum(sizing.gram_bytes(layout, kind) + 4 * solved for kind in plan.gram_kinds)
    if job.method.is_two_sided:
        copies = 2 + len(plan.lessons) * sizing.has_responses(plan)
        sums = 4 * solved * copies + sizing.moment_bytes(plan)
    calibrated = sum(bool(expert.calibration) for expert in plan.experts)
    shared = 2 * 4 * parameters + sums
    stored = calibrated * sizing.gram_bytes(layout, "activations") + sums
    stored += 4 * parameters * (len(plan.anchors) + bool(plan.polish))
    needed = shared + workers.count * sizing.worker_bytes(plan)
    store = Store(job.store).folder
    free = shutil.disk_usage(next(path for path in store.parents if path.exists())).free
    seconds = _START_SECONDS + _operations(plan) / (_EFFICIENCY * _product_rate(workers))
    if job.search.time and not job.search.trials:
        seconds += job.search.time
    lines = [
        f"Model: {layout.architecture}, {layout.depth} layers, {parameters / 1e6:.1f}M parameters",
        f"Experts: {', '.join(expert.name for expert in plan.experts)}",
        *(_describe_task(plan, index) for index in range(len(plan.tasks))),
        f"Method: {job.method.name}. Statistics: {_describe_statistics(plan)}",
        f"Polish: {_describe_polish(plan)}",
        f"Workers: {workers}. Engine: {settings.name}, {settings.precision}",
        f"Memory: about {_gb(needed)} of {_gb(memory)}, with {_gb(shared)} in the object store",
        f"Disk: about {_gb(stored)} in {store} ({_gb(free)} free), "
        f"and {_gb(parameters * layout.dtype.itemsize)} for model/",
        f"Time: roughly {max(1, round(seconds / 60))} min, if nothing is stored yet",
    ]
    if needed > memory:
        lines.append("That is more memory than this machine has. Lower `resources.workers`.")
    if stored > free:
        lines.append("That is more disk than is free. Set `store` to a folder on a larger disk.")
    return [*lines, *filter(None, [notice])]


def _describe_statistics(plan: Plan) -> str:
    if not plan.job.method.is_two_sided:
        return plan.statistics or "none"
    rank = sizing.moment_rank(plan)
    form = f"compact moments of rank {rank}" if rank else "dense moments"
    return form if sizing.has_responses(plan) else f"{form}, and no search of emphasis"


def _describe_polish(plan: Plan) -> str:
    if plan.polish is None:
        return "none"
    rank = sizing.polish_rank(plan)
    steps = plan.polish.steps or usual_steps(plan.lessons)
    return f"{steps} steps, on {f'changes of rank {rank}' if rank else 'whole weights'}"


def _describe_task(plan: Plan, index: int) -> str:
    task = plan.tasks[index]
    counts = [f"{len(task.examples.get(split, []))} {split}" for split in SPLITS]
    return f"Task {task.name}: {' and '.join(counts)} rows"


def _operations(plan: Plan) -> float:
    layout, search = plan.layout, plan.job.search
    solved = sizing.solved_count(layout)
    products = sum(
        2 * layer.shapes[name][0] * layer.shapes[name][1] * layer.input_width(name)
        for layer in layout.layers
        for name in layer.solved
    )

    def forward(split: Split) -> float:
        rows = [row for task in plan.tasks_with(split) for row in task.examples[split]]
        tokens = sum(len(row.tokens["input_ids"]) for row in rows)
        # An answer's tokens, at about four characters each, cost three times a prompt's.
        generated = sum(len(str(row.answer)) / 4 + 1 for row in rows) if layout.generates else 0
        return 2 * solved * (tokens + 3 * generated)

    calibration = sum(len(row["input_ids"]) for e in plan.experts for row in e.calibration)
    statistics = calibration * (2 * solved + sizing.gram_bytes(layout, "activations") / 2)
    statistics += (len(plan.gram_kinds) + 2) * len(plan.experts) * products
    statistics += _teaching_operations(plan, products)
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


def _teaching_operations(plan: Plan, products: float) -> float:
    """`products` is the cost of multiplying each solved matrix by a dense moment."""
    forward, method, lessons = 2 * sizing.solved_count(plan.layout), plan.job.method, plan.lessons
    lengths = [
        fmean(len(row.tokens["input_ids"]) + len(str(row.answer or "")) / 4 for row in lesson.rows)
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
        steps = plan.polish.steps or usual_steps(lessons)
        total += steps * (STEP_ROWS * sum(lengths) * 3 * forward + 2 * products)
    return total


def _product_rate(workers: sizing.Workers) -> float:
    on_gpu = bool(workers.gpus) and torch.cuda.is_available()
    size = 4096 if on_gpu else 768
    matrix = torch.randn(size, size, device="cuda" if on_gpu else "cpu")
    times = []
    for _ in range(6):
        started = time.perf_counter()
        float((matrix @ matrix)[0, 0])
        times.append(time.perf_counter() - started)
    return float(2 * size**3 / min(times) * (workers.count if on_gpu else 1))


def _gb(size: float) -> str:
    return f"{size / 1e9:.1f} GB"
