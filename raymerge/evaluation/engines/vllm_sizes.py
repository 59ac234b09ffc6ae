"""How much vLLM is asked to make room for: its longest sequence, its cache and its batches."""

from typing import Any

import torch

from raymerge.evaluation.engines.engine import Decoding
from raymerge.evaluation.engines.gpu_shares import USUAL_SHARE
from raymerge.evaluation.engines.reference import ROW_TOKENS
from raymerge.models.checkpoints.checkpoint import setting_of
from raymerge.models.device import DeviceSettings, accelerator
from raymerge.tasks.example import Example
from raymerge.tasks.plan import Plan

#: The work space that vLLM takes on a GPU for a batch's activations.
WORK_BYTES = 2e9
_BLOCK_TOKENS = 32
_CPU_SEQUENCES = 128
_CPU_CACHE_BYTES = 4 * 2**30
# How configs name the size of a recurrent state for each channel, and the layers that have one.
_STATE_SIZES = ("state_size", "ssm_state_size", "mamba_d_state", "linear_key_head_dim")
_RECURRENT_LAYERS = {"linear_attention", "mamba", "conv"}
_USUAL_STATE_SIZE = 128
# vLLM's default on GPUs below an H100, where it is 1,024.
_HYBRID_SEQUENCES = 256


def longest_sequence(plan: Plan, at_first: bool = False) -> int:
    """Count the tokens of the longest row that is scored, or that a teacher writes an answer to.

    `at_first` leaves out what a few replies may write past `max_new_tokens`.
    """
    rows: list[tuple[Decoding, Example]] = [
        (task, row) for task in plan.tasks for split in task.examples.values() for row in split
    ]
    rows += [(x, row) for x in plan.calibration_sets for row in x.rows if row.answer is None]
    lengths = (
        max(len(request.ids) + 1 for request in row.loglikelihood_requests)
        if row.loglikelihood_requests
        else len(row.tokens["input_ids"])
        + max(decoding.max_new_tokens, 0 if at_first else max(decoding.limits))
        for decoding, example in rows
        for row in example.forms
    )
    # A calibration prompt need not leave room for the longest answer.
    return min(max(lengths, default=1), plan.base.positions)


def engine_length(plan: Plan) -> int:
    """Return the longest sequence that vLLM is started for.

    A budget chooses its rows once the engine runs, and they may be longer than those read so far.
    """
    longest = longest_sequence(plan) * (2 if plan.job.has_budget else 1)
    return min(max(longest, ROW_TOKENS + 1), plan.base.positions)


def token_bytes(config: Any, dtype: torch.dtype) -> int:
    """Return the bytes of one token's keys and values."""
    # A state-space model has no heads, and keeps nothing for each token.
    queries = setting_of(config, "num_attention_heads") or 0
    heads = setting_of(config, "num_key_value_heads") or queries
    width = setting_of(config, "head_dim") or config.hidden_size // max(queries, 1)
    return int(2 * config.num_hidden_layers * heads * width * dtype.itemsize)


def cpu_cache_bytes(plan: Plan, dtype: torch.dtype) -> int:
    longest, usual = (
        token_bytes(plan.model_config, dtype) * (length + 2 * _BLOCK_TOKENS)
        for length in (engine_length(plan), longest_sequence(plan, at_first=True))
    )
    return max(longest, min(usual * _CPU_SEQUENCES, _CPU_CACHE_BYTES))


def hardware_options(plan: Plan, settings: DeviceSettings) -> dict[str, Any]:
    longest = engine_length(plan)
    own = _gpu_options(plan, settings, longest) if settings.on_gpu else _cpu_options(plan, settings)
    return {"max_model_len": longest, **own}


def _state_bytes(config: Any) -> int:
    """Bound one sequence's recurrent state, in float32. It is 0 for a model of attention alone."""
    size = max(setting_of(config, name) or 0 for name in _STATE_SIZES)
    if not size and _RECURRENT_LAYERS.isdisjoint(getattr(config, "layer_types", None) or ()):
        return 0
    channels = 2 * config.hidden_size
    return int(4 * config.num_hidden_layers * channels * (size or _USUAL_STATE_SIZE))


def _gpu_options(plan: Plan, settings: DeviceSettings, longest: int) -> dict[str, Any]:
    asked, config = plan.job.resources, plan.model_config
    usual = (asked.gpu_memory_share or USUAL_SHARE) * min(asked.gpus or 1, 1)
    share = settings.engine_share or usual
    options: dict[str, Any] = {"gpu_memory_utilization": share, "enable_sleep_mode": True}
    room = share * accelerator().get_device_properties(0).total_memory - WORK_BYTES
    room -= plan.layout.parameter_count * settings.dtype.itemsize / settings.shards
    if state := _state_bytes(config):
        # vLLM refuses to start unless its cache has a state for each sequence of a full batch.
        fitting = int(room * settings.shards / state)
        options["max_num_seqs"] = min(max(fitting, 1), _HYBRID_SEQUENCES)
    if (asked.gpus or 1) < 1:
        # vLLM would size its cache by the change in free memory, which other workers upset.
        least = token_bytes(config, settings.dtype) * (longest + 2 * _BLOCK_TOKENS) + 2 * state
        options["kv_cache_memory_bytes"] = int(max(room, least))
    return options


def _cpu_options(plan: Plan, settings: DeviceSettings) -> dict[str, Any]:
    """Return options that keep vLLM from claiming most of the host's memory, or compiling."""
    return {
        "enforce_eager": True,
        "block_size": _BLOCK_TOKENS,
        "max_num_seqs": _CPU_SEQUENCES,
        "max_num_batched_tokens": 1024,
        "kv_cache_memory_bytes": cpu_cache_bytes(plan, settings.dtype),
    }
