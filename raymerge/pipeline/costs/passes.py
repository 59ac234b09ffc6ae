"""The memory of passes through the resident model, which several stages make."""

import math
from dataclasses import replace

from raymerge.methods.sizes import Sizes
from raymerge.pipeline.stages.stage import MemoryEstimate
from raymerge.training.arrangement import Arrangement, PassMemory

_LARGEST_FORWARD_BATCH = 8


def forward_memory(sizes: Sizes, model: float, batch: float) -> PassMemory:
    """Count passes with no gradients, given the bytes of the model and of a usual batch."""
    layout = sizes.layout
    outside = sum(map(math.prod, layout.layers[-1].shapes.values())) / sizes.parameters
    largest = max(sum(map(math.prod, x.shapes.values())) for x in layout.layers[:-1])
    return PassMemory(
        layers=model * (1 - outside),
        # A classifier's heads have modules of their own, which offloading wouldn't fill.
        gathered=model * largest / sizes.parameters if layout.generates else None,
        rest=model * outside,
        batch=batch,
        recomputed_batch=batch,
        row_share=sizes.largest_batch(1)[0] / sizes.largest_batch(math.inf)[0],
        most_batch_share=_LARGEST_FORWARD_BATCH if layout.generates else 1,
    )


def backward_memory(sizes: Sizes, rows: int, trains: bool) -> PassMemory:
    """Count passes with gradients, on batches of up to this many rows."""
    memory, depth = forward_memory(sizes, sizes.student(trains), 0), sizes.layout.depth
    tokens, kept = sizes.largest_batch(rows)[0], sizes.activations(rows)
    # Each layer's input, and all that one layer keeps with the gradients that go through it.
    inputs = tokens * depth * sizes.plan.model_config.hidden_size * sizes.student(trains)
    layer = kept / depth + sizes.forward(tokens, 4)
    # The logits, and their gradient.
    logits = 2 * sizes.logits(rows)
    return replace(
        memory,
        passing=sizes.loss,
        batch=kept + logits,
        recomputed_batch=min(inputs / sizes.parameters + layer, kept) + logits,
        row_share=sizes.largest_batch(1)[0] / tokens,
        trains_layers=trains,
        most_batch_share=1,
    )


def pass_estimate(title: str, memory: PassMemory, sizes: Sizes, workers: int = 1) -> MemoryEstimate:
    """Describe the arrangement that a group of this many workers would choose."""
    chosen = memory.choose(sizes.room, workers)
    offloaded = memory.offloaded(chosen.way, workers)
    return MemoryEstimate(title, 0, chosen.working, kept=offloaded, spills=offloaded)


def offloaded_uploads(estimate: MemoryEstimate, sizes: Sizes, offloaded: float) -> float:
    """Count the bytes, of this many that are offloaded, for which a device has no room."""
    return max(offloaded - max(sizes.room - estimate.device, 0), 0)


def batch_count(sizes: Sizes, arrangement: Arrangement, tokens: float) -> float:
    """Count the batches in which this many tokens go through the model."""
    size = arrangement.batch_share * sizes.largest_batch(math.inf)[0]
    return tokens / max(size, sizes.largest_batch(1)[0])
