"""The memory and the operations of assembling and scoring candidates, which several stages do."""

import math

from raymerge.evaluation.engines.handover import WAITING_TENSORS
from raymerge.evaluation.engines.vllm_engine import cpu_cache_bytes, longest_sequence, token_bytes
from raymerge.methods.bmm.solver import searched_ridges
from raymerge.methods.factor_cache import needs_float64
from raymerge.methods.sizes import Sizes, gram_bytes
from raymerge.methods.solvers import solver_of
from raymerge.models.families import parameters_of
from raymerge.pipeline.stages.stage import MemoryEstimate
from raymerge.runtime.worker import Work
from raymerge.searching.rungs import row_sets

# What vLLM adds to a process, and the work space that it sets aside for a batch's activations.
_VLLM_BYTES, _VLLM_WORK_BYTES = 0.5e9, 2e9
#: Python with torch and transformers, before any tensor.
PROCESS_BYTES = 0.5e9


def shared_bytes(sizes: Sizes) -> float:
    """Count the most that the layers take in the object store."""
    plan, anchor = sizes.plan, 4 * sizes.parameters
    base = sizes.layout.base_dtype.itemsize * sizes.parameters
    return base + max(anchor * len(plan.anchors), anchor + solver_of(plan).shared_bytes(sizes))


def idle_engine_bytes(sizes: Sizes) -> float:
    """Count the host memory that vLLM keeps between scorings. On a CPU it can't sleep."""
    plan, settings = sizes.plan, sizes.settings
    if not settings.uses_vllm or settings.on_gpu:
        return _VLLM_BYTES * settings.uses_vllm
    cache = cpu_cache_bytes(plan.base.config, settings.dtype, longest_sequence(plan))
    return _VLLM_BYTES + sizes.parameters * settings.dtype.itemsize + cache


def scoring_memory(sizes: Sizes) -> MemoryEstimate:
    plan, settings, config = sizes.plan, sizes.settings, sizes.plan.base.config
    weights, itemsize = sizes.parameters * settings.dtype.itemsize, settings.dtype.itemsize
    host, device, engine = 0.0, assembly_bytes(sizes), 0.0
    if settings.uses_vllm:
        # vLLM gathers a layer's new tensors before it takes them.
        device += sizes.layer_matrices * sizes.stored / 4
        if settings.on_gpu:
            split = weights + longest_sequence(plan) * token_bytes(config, settings.dtype)
            engine = split / settings.shards + _VLLM_WORK_BYTES
        if settings.shards > 1:
            host += settings.shards * (PROCESS_BYTES + _VLLM_BYTES)
            host += (WAITING_TENSORS + 1) * sizes.tensor * sizes.stored / 4
    else:
        tokens = settings.token_budget * (4 if sizes.layout.generates else 1)
        device += weights + sizes.forward(tokens, itemsize)
        device += tokens * token_bytes(config, settings.dtype) if sizes.layout.generates else 0
    judges = {task.scorer.judging.model for task in plan.tasks if task.scorer.judging}
    for judge in judges:
        device += itemsize * (
            parameters_of(judge) + settings.token_budget * judge.config.vocab_size
        )
    changes = ["lower `resources.factor_cache_gb`"] if plan.gram_kinds else []
    changes += ["lower `resources.gpu_memory_share`"] if engine else []
    changes += ["name a smaller `judge`"] if judges else []
    remedy = ", or ".join(changes) or "set `precision: bfloat16`"
    return MemoryEstimate("Scoring", host, device, remedy, Work.ENGINE, engine, shares_layers=True)


def assembly_bytes(sizes: Sizes) -> float:
    """Count what assembly holds on the device. On a CPU its ingredients are views, and free."""
    plan, job = sizes.plan, sizes.plan.job
    work = sizes.tensor * (1 + sizes.stored / 4)
    fetched = work + sizes.matrix
    if plan.gram_kinds:
        every = sum(gram_bytes(sizes.layout, kind) for kind in plan.gram_kinds)
        # A search comes back to several ridges for each Gram.
        cache = min(
            job.resources.factor_cache_gb * 1e9, (solver_of(plan).trials or math.inf) * every
        )
        lowest = min(*searched_ridges(job, sizes.layout.generates), *map(min, job.method.ridge))
        # The latest factor, and the matrix that it solves. Each expert's Gram has unit trace.
        wider = 1 + needs_float64(len(plan.experts), lowest)
        work = max(work, (1 + wider) * sizes.matrix) + cache + wider * sizes.gram
        fetched += sizes.gram * len(plan.gram_kinds)
    return work + 2 * fetched * sizes.settings.on_gpu


def halving_operations(sizes: Sizes, survivors: float) -> float:
    """Count a candidate's mean operations, where this share of them passes each rung."""
    rows = [sum(map(len, rung.values())) for rung in row_sets(sizes.plan, "validation")]
    share = sum(count / sum(rows) * survivors**rung for rung, count in enumerate(rows))
    return share * sizes.split_operations["validation"]
