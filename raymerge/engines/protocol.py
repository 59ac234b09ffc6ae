"""What the scorer asks of an engine."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from transformers import GenerationConfig

from raymerge.checkpoints.reading import Checkpoint
from raymerge.tasks.task import Reply, Task, Tokens

Questions = Sequence[tuple[Task, Sequence[Tokens]]]


@dataclass(frozen=True)
class EngineSettings:
    name: str
    precision: str
    on_gpu: bool

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.precision)
        return dtype

    @property
    def is_reduced(self) -> bool:
        return self.precision != "float32"

    @property
    def device(self) -> torch.device:
        return torch.device("cuda" if self.on_gpu else "cpu")

    @property
    def token_budget(self) -> int:
        """Tokens in a batch. On a CPU, padding and cache misses outweigh a larger one's gain."""
        return 16384 if self.on_gpu else 512


class Engine(Protocol):
    """One live model, whose weights are replaced in place."""

    #: If false, `load` must be given every tensor, changed or not.
    takes_partial_loads: bool

    def load(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None: ...

    def answer(self, questions: Questions) -> list[list[Reply]]:
        """For each task, the reply to each of its rows."""
        ...

    def likelihoods(self, prompts: Sequence[Tokens], answers: Sequence[str]) -> list[list[float]]:
        """The log-probability of each token of each answer. Only generators are asked."""
        ...


def end_tokens(base: Checkpoint, tokenizer: Any) -> list[int]:
    """Every id that ends a generation. Both engines use these, so that they agree."""
    named = [tokenizer.eos_token_id, getattr(base.config, "eos_token_id", None)]
    if (base.folder / "generation_config.json").is_file():
        named.append(GenerationConfig.from_pretrained(base.folder).eos_token_id)
    ids = {each for item in named for each in (item if isinstance(item, list) else [item])}
    return sorted(each for each in ids if each is not None)


def with_answer(tokenizer: Any, prompt: list[int], answer: str, longest: int) -> list[int]:
    """The prompt's own tokens, then the answer's, cut to `longest`."""
    gap = "" if not answer or tokenizer.decode(prompt[-1:])[-1:].isspace() else " "
    added: list[int] = tokenizer(gap + answer, add_special_tokens=False, verbose=False)["input_ids"]
    return (prompt + added)[: max(longest, len(prompt))]


def decode(tokenizer: Any, ids: Sequence[int], ends: Sequence[int]) -> str:
    length = next((index for index, token in enumerate(ids) if token in ends), len(ids))
    return str(tokenizer.decode(ids[:length], skip_special_tokens=True))
