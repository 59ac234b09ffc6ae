"""A Llama with 8B's widths, two layers and random weights, with experts, rows and a job."""

import json
import random
from pathlib import Path

import torch
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

_WORDS = [f"w{number}" for number in range(1024)]
_PROMPT_WORDS = 16
_ROWS = {"calibration": 16, "validation": 4}
# One layer's Grams take 1.0 GB, and so do its factors. All that trials share takes 6.4 GB.
_BUDGETS = {"gram_memory_gb": 0.5, "factor_cache_gb": 0.5, "object_store_gb": 4}


def build(folder: Path, experts: int) -> Path:
    """Write what is missing, and return the job."""
    names = [f"expert{number}" for number in range(experts)]
    for seed, name in enumerate(["base", *names]):
        if not (folder / name / "tokenizer.json").is_file():
            torch.manual_seed(seed)
            _save_model(folder, name)
    job = {
        "base": "base",
        "tasks": [_task(folder, name) for name in names],
        # The first trial is at the foot of the search's range, where a factor might need float64.
        "method": {"name": "bmm", "ridge": 1e-3, "anchor": {"name": "average", "scale": 1}},
        "search": {"trials": 3, "finalists": 1},
        "resources": {"workers": 1, **_BUDGETS},
        "store": "store",
    }
    path = folder / f"{experts}-experts.yaml"
    path.write_text(yaml.safe_dump(job, sort_keys=False))
    return path


@torch.no_grad()
def _save_model(folder: Path, name: str) -> None:
    if name == "base":
        config = LlamaConfig(
            vocab_size=len(_WORDS), num_hidden_layers=2, max_position_embeddings=64,
            hidden_size=4096, intermediate_size=14336,
            num_attention_heads=32, num_key_value_heads=8,
        )  # fmt: skip
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    else:
        model = AutoModelForCausalLM.from_pretrained(folder / "base")
        for weight in model.parameters():
            weight.add_(torch.empty(weight.shape).uniform_(-0.003, 0.003))
    model.save_pretrained(folder / name)
    backend = Tokenizer(models.WordLevel({w: i for i, w in enumerate(_WORDS)}, unk_token="w0"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="w0", eos_token="w2")
    tokenizer.save_pretrained(folder / name)


def _task(folder: Path, name: str) -> dict[str, object]:
    task: dict[str, object] = {"name": name, "expert": name, "kind": "generation"}
    rng = random.Random(name)
    for split, count in _ROWS.items():
        prompts = [" ".join(rng.choices(_WORDS[3:], k=_PROMPT_WORDS)) for _ in range(count)]
        rows = (json.dumps({"prompt": prompt, "answer": "w3"}) + "\n" for prompt in prompts)
        (folder / f"{name}-{split}.jsonl").write_text("".join(rows))
        task[split] = f"{name}-{split}.jsonl"
    return task | {"max_new_tokens": 2}
