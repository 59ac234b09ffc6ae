"""A Llama with random weights, experts that differ from it at random, and jobs that merge them."""

import copy
import json
import random
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    LlamaConfig,
    PreTrainedTokenizerFast,
)

from raymerge.storage.files import write_text

_ANSWER_WORDS = 3


@dataclass(frozen=True)
class RandomLlama:
    hidden: int
    intermediate: int
    heads: int
    vocabulary: int
    dtype: torch.dtype
    rows: Mapping[str, int]
    layers: int = 2
    experts: int = 2
    prompt_words: int = 12
    is_tied: bool = False

    @property
    def _names(self) -> list[str]:
        return [f"expert-{number}" for number in range(self.experts)]

    def config(self) -> Any:
        shape: dict[str, Any] = {"hidden_size": self.hidden, "intermediate_size": self.intermediate}
        shape |= {"num_attention_heads": self.heads, "num_key_value_heads": max(1, self.heads // 4)}
        shape |= {"vocab_size": self.vocabulary, "num_hidden_layers": self.layers}
        shape |= {"max_position_embeddings": 1024, "tie_word_embeddings": self.is_tied}
        return LlamaConfig(**shape, pad_token_id=0, initializer_range=self.hidden**-0.5)

    def generation_job(self, folder: Path) -> dict[str, Any]:
        """Write the checkpoints and a generation task for each expert, and return their job."""
        job = self._job(folder, AutoModelForCausalLM)
        keys = {"kind": "generation", "max_new_tokens": _ANSWER_WORDS}
        first, *others = (task | keys for task in job["tasks"])
        return job | {"tasks": [first | {"scorer": "perplexity"}, *others]}

    def classification_job(self, folder: Path) -> dict[str, Any]:
        job = self._job(folder, AutoModelForSequenceClassification)
        return job | {"tasks": [task | {"kind": "text-classification"} for task in job["tasks"]]}

    @torch.no_grad()
    def _job(self, folder: Path, auto_class: Any) -> dict[str, Any]:
        words = [f"w{number}" for number in range(self.vocabulary)]
        backend = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, unk_token="w0"))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=backend, pad_token="w0", eos_token="w2"
        )
        config = self.config()
        torch.manual_seed(0)
        base = auto_class.from_config(config, dtype=self.dtype)
        for name in ("base", *self._names):
            model = copy.deepcopy(base)
            for weight in model.parameters() if name in self._names else ():
                weight.add_(torch.randn(weight.shape), alpha=0.2 * config.initializer_range)
            model.save_pretrained(folder / name)
            tokenizer.save_pretrained(folder / name)
        tasks = [self._task(folder, name, words[3:]) for name in self._names]
        return {"base": str(folder / "base"), "tasks": tasks}

    def _task(self, folder: Path, name: str, words: list[str]) -> dict[str, Any]:
        task, rng = {"name": name, "expert": str(folder / name)}, random.Random(name)
        for use, count in self.rows.items():
            lines = []
            for number in range(count):
                text = " ".join(rng.choices(words, k=self.prompt_words))
                row = {"prompt": text, "text": text, "label": number % 2}
                # An expert has to write the answers that its calibration rows lack.
                if use != "calibration" or name == self._names[0] or number % 4:
                    row["answer"] = " ".join(rng.choices(words, k=_ANSWER_WORDS))
                lines.append(json.dumps(row) + "\n")
            write_text(path := folder / f"{name}-{use}.jsonl", "".join(lines))
            task[use] = str(path)
        return task


SMALL = RandomLlama(64, 96, 2, 128, torch.float32, {"calibration": 16, "validation": 4, "test": 4})
#: Llama-3.1-8B's widths, in two layers.
WIDE = RandomLlama(
    4096, 14336, 32, 1024, torch.bfloat16, {"calibration": 128, "validation": 64, "test": 64}
)
