"""The memory, the operations and the workers that the polish takes."""

from raymerge.methods.sizes import Sizes, moment_widths
from raymerge.pipeline.costs.scoring import assembled_bytes
from raymerge.pipeline.stages.stage import MemoryEstimate, StageEstimate
from raymerge.tasks.plan import Plan
from raymerge.training.distiller import polish_rank, polish_steps
from raymerge.training.held_out import held_out_rows, is_checked
from raymerge.training.parallel import Parallelism, TrainingMemory
from raymerge.training.step_batches import STEP_ROWS

# With fewer of a step's rows, a worker would mostly wait for the others.
_MIN_ROWS_A_WORKER = 4
_EIGEN_COPIES = 4


def polish_estimate(sizes: Sizes) -> StageEstimate:
    plan, steps, rank = sizes.plan, polish_steps(sizes.plan), polish_rank(sizes.plan)
    workers, training = min(sizes.workers, max_workers(plan)), training_memory(sizes)
    way = training.choose(sizes.room, workers)
    memory = MemoryEstimate(
        "Polish",
        0,
        training.bytes_for(way, workers),
        "set a lower `polish.rank`, or `polish: false`",
        shares_layers=True,
        # The first worker writes the model.
        driver=sizes.shard,
        max_workers=workers,
    )
    # Forward, back to the inputs, and for whole weights to those. Checkpointing adds a pass.
    passes = 2 + (not rank) + (way != Parallelism.REPLICAS)
    trained = _trained_bytes(sizes)
    checking = (2 + sum(map(is_checked, range(steps)))) * held_out_operations(sizes)
    return StageEstimate(
        [memory],
        workers,
        operations=steps * 2 * sizes.product_operations * (not rank),
        model_operations=steps * STEP_ROWS * passes * sum(sizes.row_operations) + checking,
        # The best checkpoint, the latest, and the one that is being written.
        stored=sizes.model + 3 * 3 * trained,
        disk=sizes.checkpoints(len(plan.calibration_sets) + 1) + sizes.model,
        uploads=workers * assembled_bytes(sizes),
        exchanged=steps * (2 * trained + 2 * training.layers * (way == Parallelism.SHARDS)),
    )


def held_out_operations(sizes: Sizes) -> float:
    """Count the operations of one forward pass over every calibration set's held-out rows."""
    sets = zip(sizes.row_operations, sizes.plan.calibration_sets, strict=True)
    return sum(each * len(held_out_rows(len(x.rows))) for each, x in sets)


def max_workers(plan: Plan) -> int:
    rows = sum(min(len(each.rows), STEP_ROWS) for each in plan.calibration_sets)
    return max(1, rows // _MIN_ROWS_A_WORKER)


def _trained_bytes(sizes: Sizes) -> float:
    layers, rank = sizes.layout.layers, polish_rank(sizes.plan)
    widths = sum(sum(layer.shapes[name]) for layer in layers for name in layer.matrices)
    return 4 * (rank * widths if rank else sizes.solved)


def training_memory(sizes: Sizes) -> TrainingMemory:
    layout, rank, trained = sizes.layout, polish_rank(sizes.plan), _trained_bytes(sizes)
    student, widths = sizes.student(trains=not rank), moment_widths(layout)
    layers = student * sizes.solved / sizes.parameters
    rest, whitening = student - layers + sizes.logits(STEP_ROWS) + sizes.tensor, 0.0
    if rank:
        # The factors, their gradients and Adam's two moments.
        rest += 4 * trained
    else:
        layers += trained
        sides = sum(width**2 for width in widths) * (2 if sizes.settings.mixes_precision else 4)
        # Adam's moments stand in for the sides after `bmm`, or where the anchor wins.
        whitening = trained + max(sides, trained)
        rest += _EIGEN_COPIES * 4 * max(widths) ** 2
    # Each layer's input, and all that one layer keeps.
    inputs = layout.depth * sizes.plan.model_config.hidden_size / sum(widths)
    recomputed = min(1, inputs + 2 / layout.depth)
    gathered = 3 * layers / layout.depth if layout.generates else None
    activations = sizes.activations(STEP_ROWS)
    return TrainingMemory(layers, whitening, activations, recomputed, rest, gathered)
