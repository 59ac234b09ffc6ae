"""Projected memory and time of the searches in jobs/ on 80 GB GPUs. Nothing is run or fetched.

python -m benchmarks.projections
"""

import shutil
import tempfile
from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import Any

from transformers import LlamaConfig, Qwen2Config, Qwen3MoeConfig

from raymerge.config.job_file import load_job
from raymerge.pipeline.check import describe
from raymerge.pipeline.costs.memory_plan import MemoryPlan
from raymerge.pipeline.costs.rates import Rates, stage_seconds
from raymerge.pipeline.costs.scoring import assembled_bytes, uploaded_bytes
from raymerge.pipeline.planning.sketch import sketch_plan
from raymerge.pipeline.solver import stages_of
from raymerge.report.progress import silence_libraries
from raymerge.runtime.machine import Machine

JOBS = Path(__file__).parent.parent / "jobs"
_LLAMA: dict[str, Any] = {
    "vocab_size": 128256,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
}
#: The published shapes.
MODELS: dict[str, dict[str, Any]] = {
    "mergebench-3b": _LLAMA | {
        "hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28,
        "num_attention_heads": 24, "tie_word_embeddings": True,
    },
    "mergebench-8b": _LLAMA | {
        "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
        "num_attention_heads": 32,
    },
}  # fmt: skip
_JUDGE: dict[str, Any] = {
    "vocab_size": 152064, "hidden_size": 3584, "intermediate_size": 18944,
    "num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4,
}  # fmt: skip
#: Models that have no job in jobs/, each with three experts.
LARGE_MODELS: dict[str, Any] = {
    "70b": LlamaConfig.from_dict(_LLAMA | {
        "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80,
        "num_attention_heads": 64,
    }),
    "30b-a3b": Qwen3MoeConfig(**dict[str, Any](
        vocab_size=151936, hidden_size=2048, moe_intermediate_size=768, num_hidden_layers=48,
        num_attention_heads=32, num_key_value_heads=4, head_dim=128, num_experts=128,
        num_experts_per_tok=8, dtype="bfloat16", architectures=["Qwen3MoeForCausalLM"],
    )),
}  # fmt: skip
# An H100's published rates, rounded down.
_FLOAT32_RATE, _BFLOAT16_RATE = 60e12, 900e12
# With rows of the usual length, this gives the 25M tokens that we reckon the jobs' test rows have.
_TEST_ROWS = 1400


def stand_in(name: str, folder: Path) -> Path:
    """The job of that name, with a config in place of each hub model, and empty data files."""
    job = Path(shutil.copy(JOBS / f"{name}.yaml", folder))
    for word in job.read_text(encoding="utf-8").replace("}", " ").split():
        if word.startswith("data/"):
            (folder / word).parent.mkdir(parents=True, exist_ok=True)
            (folder / word).touch()
    spec = load_job(job).job
    for source in filter(None, (spec.base, *spec.experts.values())):
        LlamaConfig(**MODELS[name]).save_pretrained(folder / source.checkpoint)
    for judge in filter(None, (task.scorer.judge for task in spec.tasks)):
        Qwen2Config(**_JUDGE).save_pretrained(folder / judge.checkpoint)
    return job


def job_of_configs(config: Any, experts: int, folder: Path) -> dict[str, Any]:
    """Return a job with no keys set, and a task for each expert of a model with this config."""
    names = [f"expert-{number}" for number in range(experts)]
    for name in ("base", *names):
        config.save_pretrained(folder / name)
    (rows := folder / "rows.jsonl").touch()
    tasks = [
        {"name": x, "expert": str(folder / x), "kind": "generation", "data": str(rows)}
        for x in names
    ]
    return {"base": str(folder / "base"), "tasks": tasks}


def node(gpus: int) -> Machine:
    memory = 128e9 * max(gpus, 2)
    return Machine(16 * gpus, gpus, 80e9, memory, shared_memory=memory / 2, disk=2e12)


def minutes_by_stage(memory: MemoryPlan) -> dict[str, float]:
    rates, minutes = Rates(_FLOAT32_RATE, _BFLOAT16_RATE), defaultdict[str, float](float)
    for stage, estimate in zip(stages_of(memory.plan), memory.estimates, strict=True):
        minutes[stage.id] += stage_seconds(memory.sizes, rates, estimate) / 60
    return {name: spent for name, spent in minutes.items() if spent}


def main() -> None:
    silence_libraries()
    for name, method, gpus in product(MODELS, ("two-sided", "bmm"), (1, 8)):
        with tempfile.TemporaryDirectory() as folder:
            keys = {"method": method, "rows.test": _TEST_ROWS}
            plan = sketch_plan(load_job(stand_in(name, Path(folder)), keys), "search")
            memory = MemoryPlan.of(plan, node(gpus))
            minutes, sizes = minutes_by_stage(memory), memory.sizes
            print(f"\n{name}, {method}, {gpus} GPU: {sum(minutes.values()):.0f} minutes")
            print(", ".join(f"{stage} {spent:.1f}" for stage, spent in minutes.items()))
            each = assembled_bytes(sizes)
            later = uploaded_bytes(sizes, 1 + gpus, each) - uploaded_bytes(sizes, gpus, each)
            print(f"A trial uploads {later / sizes.model:.1f} models, of {each / sizes.model:.1f}")
            print(*list(describe(memory))[-3:], *(x.text for x in memory.shortages()), sep="\n")


if __name__ == "__main__":
    main()
