"""The memory, the operations and the workers that the polish takes."""

from dataclasses import replace

from raymerge.methods.sizes import Sizes, moment_widths
from raymerge.pipeline.costs.passes import (
    backward_memory,
    batch_count,
    offloaded_uploads,
    pass_estimate,
)
from raymerge.pipeline.costs.scoring import assembled_bytes, assembly_bytes
from raymerge.pipeline.stages.stage import StageEstimate
from raymerge.tasks.plan import Plan
from raymerge.training.arrangement import Parallelism, PassMemory
from raymerge.training.distiller import polish_rank, polish_steps
from raymerge.training.held_out import held_out_rows, is_checked
from raymerge.training.step_batches import STEP_ROWS

# With fewer of a step's rows, a worker would mostly wait for the others.
_MIN_ROWS_A_WORKER = 4
_EIGEN_COPIES = 4


def polish_estimate(sizes: Sizes) -> StageEstimate:
    plan, steps, rank = sizes.plan, polish_steps(sizes.plan), polish_rank(sizes.plan)
    workers, training = min(sizes.workers, max_workers(plan)), training_memory(sizes)
    chosen = training.choose(sizes.room, workers)
    way, memory = (
        chosen.way,
        replace(
            pass_estimate("Polish", training, sizes, workers),
            shares_layers=True,
            # The first worker writes the model.
            driver=sizes.shard,
            max_workers=workers,
        ),
    )
    tokens = STEP_ROWS * sum(sizes.row_operations) / sizes.token_operations
    # Each batch fetches every layer for its forward pass, and again for its backward pass.
    fetches = 2 * steps * batch_count(sizes, chosen, tokens)
    is_divided = way in (Parallelism.SHARDS, Parallelism.OFFLOADED)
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
        uploads=workers * assembled_bytes(sizes)
        + fetches * offloaded_uploads(memory, sizes, memory.kept),
        exchanged=steps * 2 * trained + fetches / workers * training.layers * is_divided,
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


def training_memory(sizes: Sizes) -> PassMemory:
    rank, trained = polish_rank(sizes.plan), _trained_bytes(sizes)
    memory = replace(backward_memory(sizes, STEP_ROWS, not rank), between=assembly_bytes(sizes))
    if rank:
        # The factors, their gradients and Adam's two moments.
        adding = 4 * trained + 3 * sizes.matrix
        return replace(
            memory, passing=memory.passing + 4 * trained, between=max(memory.between, adding)
        )
    sides = sum(width**2 for width in moment_widths(sizes.layout)) * sizes.pass_itemsize
    return replace(
        memory,
        layers=memory.layers + trained,
        # One layer that runs, one that is fetched, and the gradient of the one before.
        gathered=memory.gathered and 3 * (memory.gathered + trained / sizes.layout.depth),
        # Adam's moments stand in for the sides after `bmm`, or where the anchor wins.
        whitening=trained + max(sides, trained),
        between=max(memory.between, _EIGEN_COPIES * 4 * sizes.widest**2),
    )
