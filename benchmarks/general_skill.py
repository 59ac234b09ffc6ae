"""How far a model is from SmolLM2-135M-Instruct, on prompts that people wrote."""

import random
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.train_experts import read_rows
from benchmarks.train_kinds import INSTRUCT

_VALIDATION_PROMPTS, _PEOPLES_PROMPTS, _REPLY_TOKENS = 32, 64, 48


def chat_ids(tokenizer: Any, prompt: str) -> list[int]:
    turns = [{"role": "user", "content": prompt}]
    return list(tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"])


def loaded(name: str | Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


@torch.no_grad()
def replies(model: Any, tokenizer: Any, prompts: list[str], length: int) -> list[list[int]]:
    """Return each greedy reply's tokens, with the end token if it has one."""
    found, end = [], tokenizer.eos_token_id
    for first in range(0, len(prompts), 64):
        ids = [chat_ids(tokenizer, prompt) for prompt in prompts[first : first + 64]]
        inputs = tokenizer.pad({"input_ids": ids}, padding_side="left", return_tensors="pt")
        written = model.generate(**inputs, max_new_tokens=length, do_sample=False)
        for row in written[:, inputs["input_ids"].shape[1] :].tolist():
            found.append(row[: row.index(end) + 1] if end in row else row)
    return found


class GeneralSkill:
    """Measures a model's KL from the Instruct model, on its replies to people's prompts."""

    def __init__(self, data: Path) -> None:
        rows = read_rows(data / "chat/open-prompts/train.jsonl")
        short = [x["prompt"] for x in rows if len(x["prompt"]) < 200]
        # The first draw was read while the defaults were chosen, so it isn't reported on.
        chosen_on = random.Random(0).sample(short, _VALIDATION_PROMPTS)
        unseen = [prompt for prompt in short if prompt not in chosen_on]
        self._asked = random.Random(0).sample(unseen, _PEOPLES_PROMPTS)
        self.other_rows = [x for x in rows if x["prompt"] not in self._asked]
        self._tokenizer, chat = AutoTokenizer.from_pretrained(INSTRUCT), loaded(INSTRUCT)
        self._said = replies(chat, self._tokenizer, self._asked, _REPLY_TOKENS)
        self._teacher = self._log_probabilities(chat)

    def divergence(self, model: Any) -> str:
        gaps = self._teacher - self._log_probabilities(model)
        return f"{(self._teacher.exp() * gaps).sum(dim=1).mean():.3f}"

    @torch.no_grad()
    def _log_probabilities(self, model: Any) -> torch.Tensor:
        logits = [
            model(torch.tensor([chat_ids(self._tokenizer, x) + y])).logits[0, -len(y) - 1 : -1]
            for x, y in zip(self._asked, self._said, strict=True)
        ]
        return torch.cat(logits).log_softmax(dim=1)
