"""Generation on one vLLM engine, whose weights are swapped in place."""

import logging
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cache, cached_property
from itertools import chain
from typing import Any
from unittest import mock

import torch

from raymerge.errors import RaymergeError
from raymerge.evaluation.engines.engine import (
    Answers,
    Batches,
    Decoding,
    Detokenizer,
    Loglikelihood,
    row_seed,
)
from raymerge.evaluation.engines.handover import hand_over
from raymerge.evaluation.engines.reference import Reference, reference_weights, stored_buffers
from raymerge.evaluation.engines.vllm_likelihoods import read_likelihoods
from raymerge.evaluation.engines.vllm_sizes import hardware_options
from raymerge.evaluation.engines.vllm_worker import WorkerExtension
from raymerge.models.checkpoints.checkpoint import load_tokenizer
from raymerge.models.device import DeviceSettings, accelerator
from raymerge.models.export.end_tokens import end_tokens
from raymerge.models.layout.layers import Weights
from raymerge.tasks.example import LoglikelihoodRequest, Prediction, Tokens
from raymerge.tasks.plan import Plan

_INTERFACES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
ENVIRONMENT = {
    # Left alone, vLLM finds its address through a public DNS server and reports its usage.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    **dict.fromkeys(_INTERFACES, "lo"),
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


class VllmEngine:
    # A fused or packed weight can only be rebuilt from all of its parts.
    takes_partial_loads = False

    # The base may be stored in any form, and every weight is replaced before any use.
    load_format = "dummy"

    def __init__(self, settings: DeviceSettings, plan: Plan) -> None:
        self._plan, self._settings = plan, settings
        if settings.on_gpu:
            # Now, while the memory that vLLM will take is free. It sizes its cache by what is.
            _ = self._reference
            accelerator().empty_cache()
        with ExitStack() as self._cleanup:
            chosen = {name: os.environ[name] for name in _INTERFACES if os.environ.get(name)}
            # vLLM sets variables of its own too, such as LD_PRELOAD, which mustn't outlive it.
            self._cleanup.enter_context(mock.patch.dict(os.environ, ENVIRONMENT | chosen))
            try:
                self._start(settings, plan)
            except Exception:
                # The next engine would take up this one's groups, which may not suit its model.
                if "vllm.distributed" in sys.modules:
                    WorkerExtension().leave_process_group()
                raise
            self._cleanup = self._cleanup.pop_all()

    @cached_property
    def _reference(self) -> Reference:
        return Reference.of(self._plan, self._settings)

    def _start(self, settings: DeviceSettings, plan: Plan) -> None:
        relay_logs()
        from vllm import LLM

        base, layout, tokenizer = plan.base, plan.layout, plan.tokenizer or plan.base
        untied = {"tie_word_embeddings": False} if layout.unties else {}
        overrides = {**base.edits.settings, **untied, "quantization_config": None}
        if layout.towers:
            overrides = {"text_config": overrides, **untied, "quantization_config": None}
        set_num_threads = torch.set_num_threads
        if not settings.on_gpu:
            choose_cpu_kernels()
        if settings.shards == 1:
            self._cleanup.enter_context(_sparing_transformers_classes())
        self._llm = LLM(
            model=str(base.files),
            tokenizer=str(tokenizer.files),
            # Mistral's folders have params.json too, under which vLLM would expect other keys.
            config_format="hf",
            dtype=settings.precision,
            # The checkpoint's own sampling settings must not reach a score.
            generation_config="vllm",
            tensor_parallel_size=settings.shards,
            distributed_executor_backend="mp" if settings.shards > 1 else "uni",
            worker_extension_cls=f"{WorkerExtension.__module__}.{WorkerExtension.__name__}",
            trust_remote_code=base.trusted,
            use_tqdm_on_load=False,
            **hardware_options(plan, settings),
            hf_overrides=overrides,
            language_model_only=bool(layout.towers),
            load_format=self.load_format,
        )
        # On a CPU vLLM disables this to protect its binding of threads, which we have turned off.
        torch.set_num_threads = set_num_threads
        self._cleanup.callback(self._llm.llm_engine.engine_core.shutdown)
        self._on_gpu, self._is_asleep = settings.on_gpu, False
        self._shards, self._has_slept = settings.shards, False
        #: What has happened to the engine since it last matched transformers, if anything.
        self._unchecked: str | None = "its start"
        is_tied = base.config.tie_word_embeddings and not layout.unties
        self._packs_tied_head = is_tied and not settings.on_gpu
        self._ends = end_tokens(base, tokenizer, words := load_tokenizer(tokenizer))
        self._detokenizer = Detokenizer(words, self._ends)

    def sleep(self) -> None:
        if self._is_asleep:
            return
        self._llm.collective_rpc("save_constants")
        if self._on_gpu:
            # This level drops the weights too, which the next load replaces anyway.
            self._llm.sleep(level=2)
        self._is_asleep = True
        if self._shards == 1:
            self._llm.collective_rpc("leave_process_group")
        if not self._has_slept:
            self._has_slept, self._unchecked = True, "a sleep"

    def _wake(self) -> None:
        if not self._is_asleep:
            return
        if self._shards == 1:
            self._llm.collective_rpc("make_process_group")
        if self._on_gpu:
            self._llm.wake_up()
        self._is_asleep = False
        self._llm.collective_rpc("restore_constants")

    def close(self) -> None:
        if self._is_asleep and self._on_gpu:
            # On CUDA, vLLM unmaps each block as it frees it, even one that a sleep has unmapped.
            try:
                self._llm.wake_up()
            except RuntimeError as error:
                # A GPU that has filled since is no reason to fail a run whose work is done.
                log.debug("vLLM couldn't wake to be closed: %s", error)
        del self._llm
        self._cleanup.close()

    def load(self, weights: Weights) -> None:
        self._wake()
        if self._unchecked:
            self._check()
        self._swap(weights)

    def _check(self) -> None:
        """Refuse to go on unless a swapped model's log-probabilities are transformers'."""
        plan, reference = self._plan, self._reference
        self._swap(reference_weights(plan, plan.layout.shapes))
        (found,) = read_likelihoods(self._llm, [reference.request])
        whose = f"{plan.base}: after {self._unchecked}, vLLM's log-probabilities"
        reference.require_match(found.by_token, whose)
        self._unchecked = None

    def _swap(self, weights: Weights) -> None:
        if not self._on_gpu:
            choose_cpu_kernels()
        layout, call = self._plan.layout, self._llm.collective_rpc
        # A worker can't tell that one part of a fused weight is missing.
        lacking = set(layout.shapes)

        def given() -> Weights:
            for name, tensor in weights:
                lacking.discard(name)
                yield name, tensor
            # vLLM holds some of transformers' buffers as weights, which a sleep drops.
            yield from stored_buffers(self._plan)

        def take(source: Weights | str) -> list[list[str]]:
            return list(call("take_weights", args=(source,)))

        saved = layout.names.as_saved(given())
        unfilled = hand_over(saved, self._shards, take) if self._shards > 1 else take(saved)
        if missing := sorted(lacking or set(chain(*unfilled))):
            raise RaymergeError(
                f"{self._plan.base}: vLLM needs {missing[0]}, and wasn't given it. "
                "Set `engine: transformers`."
            )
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
        generator = torch.Generator if self._on_gpu else _RewindableGenerator
        with mock.patch.object(torch, "Generator", generator):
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


class _RewindableGenerator(torch.Generator):
    """Lets vLLM take back a draw on a CPU, as it does for a prompt that it reads in two chunks."""

    def get_offset(self) -> int:
        return 0

    def set_offset(self, offset: int) -> Any:
        # No token has been written yet, so the start is the place to go back to.
        return self.manual_seed(self.initial_seed())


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


class _Relay(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        log.debug("vLLM: %s", record.getMessage())


def _sparing_transformers_classes() -> AbstractContextManager[object]:
    """Keep vLLM from compiling a model that it runs with transformers' code, such as GPT-NeoX.

    It would alter that model's class for good, after which this process couldn't build another.
    """
    from vllm.model_executor.models.transformers.base import Base

    return mock.patch.object(Base, "_decorate_cls_for_torch_compile", lambda *_, **__: None)


def choose_cpu_kernels() -> None:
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
def relay_logs() -> None:
    """Send vLLM's log to raymerge's, at the debug level."""
    logger = logging.getLogger("vllm")
    logger.addHandler(_Relay())
    logger.setLevel(logging.INFO)
    logger.propagate = False
