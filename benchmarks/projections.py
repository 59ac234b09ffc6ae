"""Projected memory and time of the searches in jobs/ on H100s. Nothing is run or fetched.

python -m benchmarks.projections
"""

import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

from transformers import LlamaConfig, Qwen2Config, Qwen3MoeConfig

from raymerge.config.job_file import load_job
from raymerge.config.tasks import Split
from raymerge.config.units import gb
from raymerge.evaluation.grading import PART_ROWS
from raymerge.pipeline.check import describe
from raymerge.pipeline.costs.memory_plan import MemoryPlan
from raymerge.pipeline.costs.rates import Rates, stage_seconds
from raymerge.pipeline.costs.scoring import assembled_bytes
from raymerge.pipeline.planning.sketch import sketch_plan
from raymerge.pipeline.solver import stages_of
from raymerge.pipeline.stages.stage import StageEstimate
from raymerge.report.progress import silence_libraries
from raymerge.runtime.machine import Machine
from raymerge.searching.rungs import row_sets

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
# Imports, Ray, and vLLM with its compilation, which all workers go through side by side.
_START_MINUTES = 2.5
# The tokens that a judge reads for a row: the prompt, the reply and its question.
_JUDGED_TOKENS = 700
_DISK_RATE = 2e9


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
    minutes["starts"] = _START_MINUTES
    for name, estimate in _estimates(memory):
        minutes[name] += stage_seconds(memory.sizes, rates, estimate) / 60
    return {name: spent for name, spent in minutes.items() if spent}


def _estimates(memory: MemoryPlan) -> Iterator[tuple[str, StageEstimate]]:
    for stage, estimate in zip(stages_of(memory.plan), memory.estimates, strict=True):
        yield stage.id, estimate
        if stage.id != "teacher_outputs":
            yield (
                "judge",
                _judging(memory, estimate, "test" if stage.id == "scores" else "validation"),
            )


def _judging(memory: MemoryPlan, estimate: StageEstimate, split: Split) -> StageEstimate:
    """Count the judge's part in a stage's scoring, with the loads of any turns that it takes."""
    sizes, scoring = memory.sizes, next(row for row in memory.rows if row.shares)
    assert scoring.estimate.scoring and scoring.shares
    judge = sum(scoring.estimate.scoring.judges)
    models = (estimate.scoring_operations + estimate.optional_operations) / sizes.split_operations[
        split
    ]
    rows = sum(task.row_count(split) for task in memory.plan.tasks if task.scorer.judging)
    # Each turn loads the judge, and then the model again. A trial takes a turn for each rung.
    turns = (
        scoring.shares.takes_turns
        * models
        * max(rows / PART_ROWS, len(row_sets(memory.plan, split)))
    )
    return StageEstimate(
        # A weight has two bytes, and takes two operations for a token.
        model_operations=models * rows * _JUDGED_TOKENS * judge,
        uploads=turns * (judge + assembled_bytes(sizes)),
    )


def main() -> None:
    silence_libraries()
    small = replace(node(1), gpu_memory=24e9, memory=64e9, shared_memory=32e9)
    cases = [*product(MODELS, ("two-sided", "bmm"), (node(1), node(8)))]
    for name, method, machine in (*cases, ("mergebench-8b", "two-sided", small)):
        with tempfile.TemporaryDirectory() as folder:
            keys = {"method": method, "rows.test": _TEST_ROWS}
            plan = sketch_plan(load_job(stand_in(name, Path(folder)), keys), "search")
            _show(f"{name}, {method}", MemoryPlan.of(plan, machine))
    for name, config in LARGE_MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            plan = sketch_plan(load_job(job_of_configs(config, 3, Path(folder))), "search")
            _show(name, MemoryPlan.of(plan, replace(node(8), memory=2e12, shared_memory=1e12)))


def _show(title: str, memory: MemoryPlan) -> None:
    minutes, machine = minutes_by_stage(memory), memory.machine
    gpus = f"{machine.gpus} × {gb(machine.gpu_memory)}"
    print(f"\n{title}, {gpus}: {sum(minutes.values()):.0f} minutes")
    print(", ".join(f"{stage} {spent:.1f}" for stage, spent in minutes.items()))
    uploads = sum(estimate.uploads for _, estimate in _estimates(memory))
    print(f"It uploads {uploads / memory.sizes.model:.0f} models.")
    if memory.spilled or memory.scratch:
        print(f"Reading all of those from disk would add {uploads / _DISK_RATE / 60:.0f} minutes.")
    print(*list(describe(memory))[-4:], *(x.text for x in memory.shortages()), sep="\n")


if __name__ == "__main__":
    main()
