"""Generation on one vLLM engine, whose weights are swapped in place."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any
from unittest import mock

import torch

from raymerge.evaluation.engines.engine import (
    Answers,
    Batches,
    Decoding,
    Detokenizer,
    Loglikelihood,
    row_seed,
)
from raymerge.evaluation.engines.handover import hand_over, received
from raymerge.evaluation.engines.vllm_likelihoods import read_likelihoods
from raymerge.models.checkpoint import load_tokenizer, setting_of
from raymerge.models.device import DeviceSettings, accelerator
from raymerge.models.end_tokens import end_tokens
from raymerge.models.layout import Weights
from raymerge.tasks.example import Example, LoglikelihoodRequest, Prediction, Tokens
from raymerge.tasks.plan import Plan

ENVIRONMENT = {
    # Left alone, vLLM finds its address through a public DNS server and reports its usage.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    # It would log to standard output, where `eval --json` writes.
    "VLLM_CONFIGURE_LOGGING": "0",
    # With the worker in this process, tensors reach it as they are, unserialised.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # That sampler is compiled with nvcc at first use, and takes no seed for each row.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    # Ray has shared out the cores already, and every engine would bind to the first ones.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
log = logging.getLogger(__name__)
#: The work space that vLLM takes on a GPU for a batch's activations.
WORK_BYTES = 2e9
_BLOCK_TOKENS = 32
_CPU_SEQUENCES = 128
_CPU_CACHE_BYTES = 4 * 2**30


class VllmEngine:
    # A fused or packed weight can only be rebuilt from all of its parts.
    takes_partial_loads = False

    def __init__(self, settings: DeviceSettings, plan: Plan) -> None:
        with ExitStack() as self._cleanup:
            # vLLM sets variables of its own too, such as LD_PRELOAD, which mustn't outlive it.
            self._cleanup.enter_context(mock.patch.dict(os.environ, ENVIRONMENT))
            self._start(settings, plan)
            self._cleanup = self._cleanup.pop_all()

    def _start(self, settings: DeviceSettings, plan: Plan) -> None:
        _relay_logs()
        from vllm import LLM

        base, layout, tokenizer = plan.base, plan.layout, plan.tokenizer or plan.base
        longest = longest_sequence(plan)
        hardware = (_gpu_options if settings.on_gpu else _cpu_options)(plan, settings, longest)
        overrides = {**base.edits.settings, "quantization_config": None}
        overrides |= {"tie_word_embeddings": False} if layout.unties else {}
        # The base may lack a head or some rows, and every weight is replaced before any use.
        fits = not layout.unties and "vocab_size" not in overrides
        set_num_threads = torch.set_num_threads
        if not settings.on_gpu:
            _choose_cpu_kernels()
        self._llm = LLM(
            model=str(base.files),
            tokenizer=str(tokenizer.files),
            dtype=settings.precision,
            max_model_len=longest,
            # The checkpoint's own sampling settings must not reach a score.
            generation_config="vllm",
            tensor_parallel_size=settings.shards,
            distributed_executor_backend="mp" if settings.shards > 1 else "uni",
            worker_extension_cls=f"{__name__}.{WorkerExtension.__name__}",
            trust_remote_code=base.trusted,
            use_tqdm_on_load=False,
            **hardware,
            hf_overrides=overrides,
            load_format="auto" if fits else "dummy",
        )
        # On a CPU vLLM disables this to protect its binding of threads, which we have turned off.
        torch.set_num_threads = set_num_threads
        self._cleanup.callback(self._llm.llm_engine.engine_core.shutdown)
        self._on_gpu, self._is_asleep = settings.on_gpu, False
        self._shards, self._names = settings.shards, layout.names
        is_tied = base.config.tie_word_embeddings and not layout.unties
        self._packs_tied_head = is_tied and not settings.on_gpu
        self._ends = end_tokens(base, tokenizer, words := load_tokenizer(tokenizer))
        self._detokenizer = Detokenizer(words, self._ends)

    def sleep(self) -> None:
        if self._is_asleep:
            return
        if self._on_gpu:
            # This level drops the weights too, which the next load replaces anyway.
            self._llm.sleep(level=2)
        if self._shards == 1:
            self._llm.collective_rpc("leave_process_group")
        self._is_asleep = True

    def _wake(self) -> None:
        if self._is_asleep and self._shards == 1:
            self._llm.collective_rpc("make_process_group")
        if self._is_asleep and self._on_gpu:
            self._llm.wake_up()
        self._is_asleep = False

    def close(self) -> None:
        del self._llm
        self._cleanup.close()

    def load(self, weights: Weights) -> None:
        self._wake()
        if not self._on_gpu:
            _choose_cpu_kernels()
        call = self._llm.collective_rpc
        weights = self._names.as_saved(weights)
        if self._shards > 1:
            hand_over(weights, self._shards, lambda folder: call("take_weights", args=(folder,)))
        else:
            call("reload_weights", kwargs={"weights_iterator": weights})
        if self._packs_tied_head:
            call("repack_tied_head")
        if not self._on_gpu:
            call("repack_routed_experts")
        # Cached keys and values came from the old weights.
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache after a swap of weights.")

    def answer(self, batches: Batches, requests: Sequence[LoglikelihoodRequest] = ()) -> Answers:
        """Generate for all tasks at once, so that no task's last rows leave the device idle."""
        from vllm import SamplingParams

        def settings(task: Decoding, row: Tokens) -> Any:
            drawn: dict[str, Any] = {"temperature": 0.0, "logprobs": 0 if requests else None}
            if sampling := task.sampling:
                drawn = sampling.model_dump(
                    include={"temperature", "top_p", "top_k"}, exclude_none=True
                )
                drawn["seed"] = row_seed(sampling, row)
            return SamplingParams(
                max_tokens=task.max_new_tokens, stop=list(task.stop), stop_token_ids=self._ends,
                **drawn,
            )  # fmt: skip

        asked = [(task, row) for task, rows in batches for row in rows]
        prompts: list[Any] = [{"prompt_token_ids": row["input_ids"]} for _, row in asked]
        sampling = [settings(task, row) for task, row in asked]
        results = self._llm.generate(prompts, sampling, use_tqdm=False) if prompts else []
        written = {
            tuple(x.prompt_token_ids): x.outputs[0] for x in results if x.outputs[0].logprobs
        }
        replies = (self._detokenizer.written(result.outputs[0].token_ids) for result in results)
        predictions: list[list[Prediction]] = [[next(replies) for _ in rows] for _, rows in batches]
        known = [_as_written(request, written) for request in requests]
        unknown = [request for request, found in zip(requests, known, strict=True) if not found]
        read = iter(read_likelihoods(self._llm, unknown))
        return Answers(predictions, [found or next(read) for found in known])


def _as_written(
    request: LoglikelihoodRequest, written: Mapping[tuple[int, ...], Any]
) -> Loglikelihood | None:
    """Return a request's log-likelihood if the model has just generated those very tokens."""
    start = len(request.ids) - request.scored
    output, tokens = written.get(tuple(request.ids[:start])), request.ids[start:]
    if output is None or list(output.token_ids[: len(tokens)]) != tokens:
        return None
    return Loglikelihood(
        [output.logprobs[at][token].logprob for at, token in enumerate(tokens)], True
    )


class WorkerExtension:
    """vLLM adds these methods to each of its workers."""

    def take_weights(self: Any, folder: str) -> None:
        self.reload_weights(weights_iterator=received(folder, self.rank))

    def leave_process_group(self: Any) -> None:
        """Give up torch's default process group, which the rounds and the polish need."""
        from vllm.distributed import destroy_distributed_environment, destroy_model_parallel

        destroy_model_parallel()
        destroy_distributed_environment()

    def make_process_group(self: Any) -> None:
        from vllm.config import set_current_vllm_config
        from vllm.platforms import current_platform
        from vllm.utils.network_utils import get_file_store_init_method
        from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

        method, backend = get_file_store_init_method(), current_platform.dist_backend
        with set_current_vllm_config(self.vllm_config):
            init_worker_distributed_environment(
                self.vllm_config, self.rank, method, self.local_rank, backend
            )

    def repack_routed_experts(self: Any) -> None:
        """Pack a mixture's experts for the CPU's kernel, which a reload leaves unpacked."""
        for module in self.get_model().modules():
            kernel = getattr(getattr(module, "quant_method", None), "moe_kernel", None)
            if kernel and hasattr(module, "w13_weight"):
                kernel.fused_experts.process_weights_after_loading(module)

    def repack_tied_head(self: Any) -> None:
        """Refresh the CPU's packed copy of the embeddings, which a reload leaves stale."""
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

        for module in self.get_model().modules():
            if isinstance(module, ParallelLMHead):
                module.quant_method.process_weights_after_loading(module)


class _Relay(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        log.debug("vLLM: %s", record.getMessage())


def _choose_cpu_kernels() -> None:
    """Use oneDNN only at the thread count at which this process first did.

    It lays weights out by that count, and vLLM shares one kernel among all weights of a shape.
    """
    from vllm import _custom_ops

    _custom_ops._supports_onednn = torch.get_num_threads() == _onednn_threads()


@cache
def _onednn_threads() -> int | None:
    from vllm import _custom_ops

    return torch.get_num_threads() if _custom_ops._supports_onednn else None


@cache
def _relay_logs() -> None:
    logger = logging.getLogger("vllm")
    logger.addHandler(_Relay())
    logger.setLevel(logging.INFO)
    logger.propagate = False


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
        for decoding, row in rows
    )
    # A calibration prompt need not leave room for the longest answer.
    return min(max(lengths, default=1), plan.base.positions)


def token_bytes(config: Any, dtype: torch.dtype) -> int:
    """Return the bytes of one token's keys and values."""
    # A state-space model has no heads, and keeps nothing for each token.
    queries = setting_of(config, "num_attention_heads") or 0
    heads = setting_of(config, "num_key_value_heads") or queries
    width = setting_of(config, "head_dim") or config.hidden_size // max(queries, 1)
    return int(2 * config.num_hidden_layers * heads * width * dtype.itemsize)


def cpu_cache_bytes(plan: Plan, dtype: torch.dtype) -> int:
    longest, usual = (
        token_bytes(plan.model_config, dtype)
        * (longest_sequence(plan, at_first) + 2 * _BLOCK_TOKENS)
        for at_first in (False, True)
    )
    return max(longest, min(usual * _CPU_SEQUENCES, _CPU_CACHE_BYTES))


def _gpu_options(plan: Plan, settings: DeviceSettings, longest: int) -> dict[str, Any]:
    asked = plan.job.resources
    share = asked.gpu_memory_share * min(asked.gpus or 1, 1)
    options = {"gpu_memory_utilization": share, "enable_sleep_mode": True}
    if (asked.gpus or 1) >= 1:
        return options
    # vLLM would size its cache by the change in free memory, which the GPU's other workers upset.
    room = share * accelerator().get_device_properties(0).total_memory
    room -= plan.layout.parameter_count * settings.dtype.itemsize + WORK_BYTES
    least = token_bytes(plan.base.config, settings.dtype) * (longest + 2 * _BLOCK_TOKENS)
    return options | {"kv_cache_memory_bytes": int(max(room, least))}


def _cpu_options(plan: Plan, settings: DeviceSettings, longest: int) -> dict[str, Any]:
    """Return options that keep vLLM from claiming most of the host's memory, or compiling."""
    return {
        "enforce_eager": True,
        "block_size": _BLOCK_TOKENS,
        "max_num_seqs": _CPU_SEQUENCES,
        "max_num_batched_tokens": 1024,
        "kv_cache_memory_bytes": cpu_cache_bytes(plan, settings.dtype),
    }
