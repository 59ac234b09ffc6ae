"""The memory and the operations of assembling and scoring candidates, which several stages do."""

from raymerge.evaluation.engines.handover import WAITING_TENSORS
from raymerge.evaluation.engines.vllm_sizes import (
    WORK_BYTES,
    cpu_cache_bytes,
    engine_length,
    longest_sequence,
    token_bytes,
)
from raymerge.methods.assembly.narrowing import narrows_layers
from raymerge.methods.sizes import Sizes
from raymerge.models.families import parameters_of
from raymerge.models.memory import GPU_SHARE
from raymerge.pipeline.solver import solver_of
from raymerge.pipeline.stages.stage import MemoryEstimate
from raymerge.runtime.worker import Work
from raymerge.searching.rungs import row_sets

# What vLLM adds to a process.
_VLLM_BYTES = 0.5e9
#: Python with torch and transformers, before any tensor.
PROCESS_BYTES = 0.5e9


def shared_bytes(sizes: Sizes) -> float:
    """Count the most that the layers take in the object store."""
    finished = sizes.stored * sizes.solved * _narrows(sizes)
    return max(every_anchor_bytes(sizes), assembled_bytes(sizes) + finished)


def every_anchor_bytes(sizes: Sizes) -> float:
    return anchor_bytes(sizes) + 4 * sizes.parameters * (len(sizes.plan.anchors) - 1)


def anchor_bytes(sizes: Sizes) -> float:
    """Count what an anchor is assembled from, before any solver has run."""
    return (sizes.layout.base_dtype.itemsize + 4) * sizes.parameters


def assembled_bytes(sizes: Sizes) -> float:
    """Count what a trial is assembled from."""
    added = solver_of(sizes.plan).costs(sizes).shared
    if not _narrows(sizes):
        return anchor_bytes(sizes) + added
    matrices = (sizes.layout.base_dtype.itemsize + 2) * sizes.solved
    return matrices + sizes.stored * (sizes.parameters - sizes.solved) + added


def uploaded_bytes(sizes: Sizes, candidates: float, each: float) -> float:
    """Count the bytes that go to the GPUs, which each keep what they have room for."""
    share = sizes.plan.job.resources.gpu_memory_share / GPU_SHARE * sizes.settings.uses_vllm
    kept = min(max(sizes.room * (1 - share) - scoring_bytes(sizes), 0), each) if share < 1 else 0
    return candidates * (each - kept) + min(candidates, sizes.workers) * kept


def scoring_bytes(sizes: Sizes) -> float:
    """Count what a worker must leave free of its device while it scores, besides vLLM's share."""
    return scoring_memory(sizes).device


def layer_memory(sizes: Sizes) -> MemoryEstimate:
    """Count what a worker takes to make one of the layers that trials share."""
    costs, narrows = solver_of(sizes.plan).costs(sizes), _narrows(sizes)
    host, device = costs.layer_host + narrows * sizes.layer / 2, 2 * sizes.tensor * narrows
    remedy = costs.layer_remedy or "use a larger GPU" * sizes.settings.on_gpu
    return MemoryEstimate(
        "Sharing layers", host, max(device, costs.layer_device), remedy, shares_layers=True
    )


def _narrows(sizes: Sizes) -> bool:
    return narrows_layers(sizes.layout, solver_of(sizes.plan).solves)


def idle_engine_bytes(sizes: Sizes) -> float:
    """Count the host memory that vLLM keeps between scorings. On a CPU it can't sleep."""
    plan, settings = sizes.plan, sizes.settings
    if not settings.uses_vllm or settings.on_gpu:
        return _VLLM_BYTES * settings.uses_vllm
    cache = cpu_cache_bytes(plan, settings.dtype)
    return _VLLM_BYTES + sizes.parameters * settings.dtype.itemsize + cache


def scoring_memory(sizes: Sizes) -> MemoryEstimate:
    plan, settings, config = sizes.plan, sizes.settings, sizes.plan.model_config
    weights, itemsize = sizes.parameters * settings.dtype.itemsize, settings.dtype.itemsize
    host, device, engine = 0.0, assembly_bytes(sizes), 0.0
    if settings.uses_vllm:
        # vLLM gathers a layer's new tensors before it takes them.
        device += sizes.layer_matrices * sizes.stored / 4
        if settings.on_gpu:
            split = weights + engine_length(plan) * token_bytes(config, settings.dtype)
            engine = split / settings.shards + WORK_BYTES
        if settings.shards > 1:
            host += settings.shards * (PROCESS_BYTES + _VLLM_BYTES)
            host += (WAITING_TENSORS + 1) * sizes.tensor * sizes.stored / 4
    else:
        # No batch has more than a task's rows.
        rows = max((len(x) for task in plan.tasks for x in task.examples.values()), default=0)
        rows = max([rows, *(len(each.rows) for each in plan.calibration_sets)])
        generates, tokens = sizes.layout.generates, settings.token_budget
        if generates:
            longest = longest_sequence(plan, at_first=True)
            cached = min(max(settings.cached_tokens, longest), rows * longest)
            tokens = min(cached, max(4 * tokens, longest))
            device += cached * token_bytes(config, settings.dtype)
        device += weights + sizes.forward(tokens, itemsize)
    judges = {task.scorer.judging.model for task in plan.tasks if task.scorer.judging}
    for judge in judges:
        device += itemsize * (
            parameters_of(judge) + settings.token_budget * judge.config.vocab_size
        )
    changes = list(filter(None, [solver_of(plan).costs(sizes).assembly_remedy]))
    changes += ["lower `resources.gpu_memory_share`"] if engine else []
    changes += ["name a smaller `judge`"] if judges else []
    remedy = ", or ".join(changes) or "set `precision: bfloat16`"
    kept = assembled_bytes(sizes) * settings.on_gpu
    return MemoryEstimate("Scoring", host, device, remedy, Work.ENGINE, engine, True, kept=kept)


def assembly_bytes(sizes: Sizes) -> float:
    """Count what assembly holds on the device. On a CPU its ingredients are views, and free."""
    costs = solver_of(sizes.plan).costs(sizes)
    # Where the layers are narrowed, only the matrices are made from parts.
    largest = sizes.matrix if _narrows(sizes) else sizes.tensor
    work = largest * (2 + sizes.stored / 4) if sizes.settings.on_gpu else sizes.tensor
    fetched = max(largest * (1 + sizes.stored / 4) + sizes.matrix, sizes.tensor * sizes.stored / 4)
    return (
        max(work, costs.work) + costs.kept + 2 * (fetched + costs.fetched) * sizes.settings.on_gpu
    )


def halving_operations(sizes: Sizes, survivors: float) -> float:
    """Count a candidate's mean operations, where this share of them passes each rung."""
    rows = [sum(map(len, rung.values())) for rung in row_sets(sizes.plan, "validation")]
    share = sum(count / sum(rows) * survivors**rung for rung, count in enumerate(rows))
    return share * sizes.split_operations["validation"]
