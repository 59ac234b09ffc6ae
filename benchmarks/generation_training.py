"""The recipe for the generation suite's experts."""

import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from raymerge.cli.demo.training import fit, length_sorted_batches

Rows = Sequence[Mapping[str, Any]]
MONITORED_ROWS = 64


def train_generator(
    base: str, rows: Rows, validation: Rows, out: Path, steps: int, chat: str | None = None,
    batch_rows: int = 16,
) -> None:  # fmt: skip
    """Tune the projection matrices of `base` on the answers' tokens, and save it to `out`.

    Rows of `messages` take the tokenizer and the template of the model `chat`.
    """
    torch.manual_seed(0)
    rng = random.Random(0)
    tokenizer = AutoTokenizer.from_pretrained(chat or base)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    for name, weight in model.named_parameters():
        weight.requires_grad_(name.endswith("_proj.weight"))

    def encode(row: Mapping[str, Any]) -> tuple[list[int], list[int]]:
        if chat:
            *asked, last = row["messages"]
            text = tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
            prompt, reply = tokenizer([text, last["content"]])["input_ids"]
            return prompt, [*reply, tokenizer.eos_token_id]
        answer = tokenizer(" " + row["answer"], add_special_tokens=False)["input_ids"]
        return tokenizer(row["prompt"])["input_ids"], [*answer, tokenizer.eos_token_id]

    def answer_loss(pairs: list[tuple[list[int], list[int]]]) -> torch.Tensor:
        width = max(len(prompt) + len(answer) for prompt, answer in pairs) - 1
        inputs = torch.zeros(len(pairs), width, dtype=torch.long)
        predicts_answer = torch.zeros(len(pairs), width, dtype=torch.bool)
        for row, (prompt, answer) in enumerate(pairs):
            tokens = prompt + answer[:-1]
            inputs[row, : len(tokens)] = torch.tensor(tokens)
            predicts_answer[row, len(prompt) - 1 : len(tokens)] = True
        # Padding is on the right, so the causal mask already hides it.
        hidden = model.model(inputs, use_cache=False).last_hidden_state[predicts_answer]
        targets = torch.tensor([token for _, answer in pairs for token in answer])
        return torch.nn.functional.cross_entropy(model.lm_head(hidden), targets)

    monitored = sorted(map(encode, validation[:MONITORED_ROWS]), key=lambda pair: len(pair[0]))

    def monitor(step: int) -> None:
        if step in (steps // 2, 3 * steps // 4, steps):
            with torch.no_grad():
                losses = [
                    answer_loss(monitored[at : at + 16]) for at in range(0, len(monitored), 16)
                ]
            loss = torch.stack(losses).mean()
            print(f"{out.stem}: step {step} of {steps}, validation loss {loss:.3f}", flush=True)

    encoded = [encode(row) for row in rows]
    lengths = [len(prompt) + len(answer) for prompt, answer in encoded]
    batches: list[list[int]] = []
    while len(batches) < steps:
        batches += length_sorted_batches(lengths, batch_rows, rng)
    fit(
        [{"params": [weight for weight in model.parameters() if weight.requires_grad], "lr": 3e-4}],
        batches[:steps],
        lambda batch: answer_loss([encoded[row] for row in batch]),
        monitor,
    )
    model.save_pretrained(out)
    tokenizer.save_pretrained(out)
