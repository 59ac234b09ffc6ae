"""Greedy generation on one vLLM engine, whose weights are swapped in place."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from raymerge.checkpoints.end_tokens import end_tokens
from raymerge.checkpoints.layout import Layout
from raymerge.checkpoints.reading import Checkpoint
from raymerge.engines.handover import hand_over, received
from raymerge.engines.protocol import Answers, EngineSettings, Likelihood, Questions, decode
from raymerge.tasks.example import Reading, Reply
from raymerge.tasks.task import Task

ENVIRONMENT = {
    # Left alone, vLLM finds its address through a public DNS server and reports its usage.
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    # With the worker in this process, tensors reach it as they are, unserialised.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # Ray has shared out the cores already, and every engine would bind to the first ones.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
_CPU_BLOCK_TOKENS = 32
_CPU_SEQUENCES = 128
_CPU_CACHE_BYTES = 4 * 2**30


class VllmEngine:
    # A fused or packed weight can only be rebuilt from all of its parts.
    takes_partial_loads = False

    def __init__(
        self,
        settings: EngineSettings,
        base: Checkpoint,
        tokenizer: Checkpoint,
        layout: Layout,
        tasks: Sequence[Task],
        gpu_memory_share: float,
    ) -> None:
        os.environ.update(ENVIRONMENT)
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        from vllm import LLM

        longest = longest_sequence(base, tasks)
        hardware: dict[str, Any] = {"gpu_memory_utilization": gpu_memory_share}
        if not settings.on_gpu:
            hardware = _cpu_options(base.config, settings.dtype, longest)
        # The base may have no head to load, and every weight is replaced before any use.
        untied = {"hf_overrides": {"tie_word_embeddings": False}, "load_format": "dummy"}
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
            **hardware,
            **(untied if layout.unties else {}),
        )
        self._shards, self._names = settings.shards, layout.names
        is_tied = base.config.tie_word_embeddings and not layout.unties
        self._packs_tied_head = is_tied and not settings.on_gpu
        self._tokenizer = self._llm.get_tokenizer()
        self._ends = end_tokens(base, tokenizer, self._tokenizer)

    def load(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        call = self._llm.collective_rpc
        weights = ((self._names.saved(name), tensor) for name, tensor in weights)
        if self._shards > 1:
            hand_over(weights, self._shards, lambda folder: call("take_weights", args=(folder,)))
        else:
            call("reload_weights", kwargs={"weights_iterator": weights})
        if self._packs_tied_head:
            call("repack_tied_head")
        # Cached keys and values came from the old weights.
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache after a swap of weights.")

    def answer(self, questions: Questions, readings: Sequence[Reading] = ()) -> Answers:
        """All tasks in one batch, so that no task's last rows leave the device idle."""
        from vllm import SamplingParams

        prompts: list[Any] = []
        sampling = []
        for task, rows in questions:
            greedy = SamplingParams(
                temperature=0.0,
                max_tokens=task.spec.max_new_tokens,
                stop=list(task.stop),
                stop_token_ids=self._ends,
                logprobs=0 if readings else None,
            )
            prompts += [{"prompt_token_ids": row["input_ids"]} for row in rows]
            sampling += [greedy] * len(rows)
        results = self._llm.generate(prompts, sampling, use_tqdm=False) if prompts else []
        written = {tuple(result.prompt_token_ids): result.outputs[0] for result in results}
        texts = (decode(self._tokenizer, own.outputs[0].token_ids, self._ends) for own in results)
        replies = [[Reply(next(texts)) for _ in rows] for _, rows in questions]
        known = [_as_written(reading, written) for reading in readings]
        read = self._read([own for own, found in zip(readings, known, strict=True) if not found])
        return Answers(replies, [found or next(read) for found in known])

    def _read(self, readings: Sequence[Reading]) -> Iterator[Likelihood]:
        from vllm import SamplingParams

        prompts: list[Any] = [{"prompt_token_ids": reading.ids} for reading in readings]
        # vLLM gives a prompt's log-probabilities only if it generates a token too.
        read = SamplingParams(temperature=0.0, max_tokens=1, prompt_logprobs=0, detokenize=False)
        results = self._llm.generate(prompts, read, use_tqdm=False)
        for reading, result in zip(readings, results, strict=True):
            scored = range(len(reading.ids) - reading.scored, len(reading.ids))
            found = [result.prompt_logprobs[at][reading.ids[at]] for at in scored]
            yield Likelihood([own.logprob for own in found], all(own.rank == 1 for own in found))


def _as_written(reading: Reading, written: Mapping[tuple[int, ...], Any]) -> Likelihood | None:
    """Where the model has just written those very tokens, they need no pass of their own."""
    start = len(reading.ids) - reading.scored
    output, tokens = written.get(tuple(reading.ids[:start])), reading.ids[start:]
    if output is None or list(output.token_ids[: len(tokens)]) != tokens:
        return None
    return Likelihood([output.logprobs[at][own].logprob for at, own in enumerate(tokens)], True)


class WorkerExtension:
    """vLLM adds these methods to each of its workers."""

    def take_weights(self: Any, folder: str) -> None:
        self.reload_weights(weights_iterator=received(folder, self.rank))

    def repack_tied_head(self: Any) -> None:
        """On a CPU it keeps a packed copy of the embeddings, which a reload leaves stale."""
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

        for module in self.get_model().modules():
            if isinstance(module, ParallelLMHead):
                module.quant_method.process_weights_after_loading(module)


def longest_sequence(base: Checkpoint, tasks: Sequence[Task]) -> int:
    wanted = max(
        (
            max(len(reading.ids) + 1 for reading in example.readings)
            if example.readings
            else len(example.tokens["input_ids"]) + task.spec.max_new_tokens
            for task in tasks
            for examples in task.examples.values()
            for example in examples
        ),
        default=1,
    )
    # A calibration prompt need not leave room for the longest answer.
    return min(wanted, base.positions)


def token_bytes(config: Any, dtype: torch.dtype) -> int:
    """Of one token's keys and values."""
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return int(2 * config.num_hidden_layers * heads * width * dtype.itemsize)


def cpu_cache_bytes(config: Any, dtype: torch.dtype, longest: int) -> int:
    sequence_bytes = token_bytes(config, dtype) * (longest + 2 * _CPU_BLOCK_TOKENS)
    return max(sequence_bytes, min(sequence_bytes * _CPU_SEQUENCES, _CPU_CACHE_BYTES))


def _cpu_options(config: Any, dtype: torch.dtype, longest: int) -> dict[str, Any]:
    """vLLM would claim most of the host's memory, and compile for longer than a rung takes."""
    return {
        "enforce_eager": True,
        "block_size": _CPU_BLOCK_TOKENS,
        "max_num_seqs": _CPU_SEQUENCES,
        "max_num_batched_tokens": 1024,
        "kv_cache_memory_bytes": cpu_cache_bytes(config, dtype, longest),
    }
