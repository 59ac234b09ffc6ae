"""The memory and the operations of assembling and scoring candidates, which several stages do."""

import math

from raymerge.evaluation.engines.gpu_shares import ScoringMemory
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
from raymerge.models.checkpoints.checkpoint import Checkpoint, setting_of, text_config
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
    kept = each
    if math.isfinite(sizes.room) and (memory := gpu_scoring_memory(sizes)):
        total, share = sizes.room / GPU_SHARE, sizes.plan.job.resources.gpu_memory_share
        kept = min(memory.shares(sizes.room, total, share and share * total).spare, each)
    return candidates * (each - kept) + min(candidates, sizes.workers) * kept


def layer_memory(sizes: Sizes) -> MemoryEstimate:
    """Count what a worker takes to make one of the layers that trials share."""
    costs, narrows = solver_of(sizes.plan).costs(sizes), _narrows(sizes)
    host = costs.layer_host + narrows * (sizes.layer / 2 + sizes.tensor)
    device = max(3 * sizes.matrix * narrows, costs.layer_device)
    return MemoryEstimate("Sharing layers", host, device, shares_layers=True)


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
    settings, memory = sizes.settings, _scoring_memory(sizes)
    device = max(memory.assembly, memory.judge_batch) + sum(memory.judges)
    if not settings.uses_vllm:
        device += memory.weights + memory.token_bytes * memory.ample_tokens
    # A token table that a GPU has no room for is assembled on the host.
    host = float(sizes.tensor * settings.on_gpu)
    if settings.shards > 1:
        host += settings.shards * (PROCESS_BYTES + _VLLM_BYTES)
        host += (WAITING_TENSORS + 1) * sizes.tensor * sizes.stored / 4
    kept, on_gpu = assembled_bytes(sizes) * settings.on_gpu, memory if settings.on_gpu else None
    return MemoryEstimate("Scoring", host, device, Work.ENGINE, on_gpu, True, kept=kept)


def gpu_scoring_memory(sizes: Sizes) -> ScoringMemory | None:
    return _scoring_memory(sizes) if sizes.settings.on_gpu else None


def _scoring_memory(sizes: Sizes) -> ScoringMemory:
    plan, settings, config = sizes.plan, sizes.settings, sizes.plan.model_config
    itemsize, assembly = settings.dtype.itemsize, assembly_bytes(sizes)
    weights, cached = sizes.parameters * itemsize, settings.cached_tokens
    models = {task.scorer.judging.model for task in plan.tasks if task.scorer.judging}
    judges = (
        tuple(itemsize * parameters_of(model) for model in models),
        itemsize * 4 * settings.token_budget * max(map(_mlp_width, models), default=0),
    )
    if settings.uses_vllm:
        # vLLM gathers a layer's new tensors before it takes them, or else a token table.
        gathered = sizes.stored / 4 * sizes.layer_matrices
        assembly = max(assembly + gathered, sizes.stored / 4 * sizes.tensor)
        shard, each = (
            weights / settings.shards,
            token_bytes(config, settings.dtype) / settings.shards,
        )
        length = engine_length(plan)
        return ScoringMemory(assembly, shard + WORK_BYTES, each, length, cached, *judges, True)
    # No batch has more than a task's rows.
    rows = max((len(x) for task in plan.tasks for x in task.examples.values()), default=0)
    rows = max([rows, 1, *(len(each.rows) for each in plan.calibration_sets)])
    # A classifier's batch has a quarter of the tokens that a generator's does.
    batch, longest = sizes.forward(settings.token_budget, itemsize), 1
    if sizes.layout.generates:
        longest = longest_sequence(plan, at_first=True)
        cached = min(max(cached, longest), rows * longest)
        batch = sizes.forward(min(cached, max(4 * settings.token_budget, longest)), itemsize)
        batch += cached * token_bytes(config, settings.dtype)
    return ScoringMemory(assembly, weights, batch / cached, longest, cached, *judges, False)


def _mlp_width(judge: Checkpoint) -> int:
    config = text_config(judge.config)
    return int(setting_of(config, "intermediate_size") or 4 * config.hidden_size)


def assembly_bytes(sizes: Sizes) -> float:
    """Count what assembly holds on the device. On a CPU its ingredients are views, and free."""
    costs, on_gpu = solver_of(sizes.plan).costs(sizes), sizes.settings.on_gpu
    work = sizes.matrix * (2 + sizes.stored / 4) if on_gpu else sizes.tensor
    fetched = sizes.matrix * (2 + sizes.stored / 4)
    return max(work, costs.work) + costs.kept + 2 * (fetched + costs.fetched) * on_gpu


def halving_operations(sizes: Sizes, survivors: float) -> float:
    """Count a candidate's mean operations, where this share of them passes each rung."""
    rows = [sum(map(len, rung.values())) for rung in row_sets(sizes.plan, "validation")]
    share = sum(count / sum(rows) * survivors**rung for rung, count in enumerate(rows))
    return share * sizes.split_operations["validation"]
