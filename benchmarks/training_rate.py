"""The polish's speed on SmolLM2-135M, against matrix products and against transformers' Trainer.

    python -m benchmarks.training_rate [--steps 6]     # after `train_experts generation5`

The Trainer has the same rows, a batch for each task, whole weights under AdamW, and the usual loss
on the answers. It has no teacher's probabilities to follow, and no steps to whiten.
"""

import argparse
import math
import tempfile
import time
from itertools import chain
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import torch
import yaml
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

from benchmarks.train_experts import DEFAULT_CACHE
from raymerge.cli.doctor.examination import Bench
from raymerge.cli.doctor.profile import StageProfile
from raymerge.methods.sizes import Sizes
from raymerge.pipeline.context import Context
from raymerge.pipeline.costs.rates import product_rate
from raymerge.report.logs import quiet_console
from raymerge.report.progress import silence_libraries
from raymerge.runtime.process import tune_process
from raymerge.solvers.two_sided.stage import Rounds
from raymerge.tasks.batches import pad
from raymerge.training import distiller
from raymerge.training.step_batches import deal_batches
from raymerge.training.step_size import take_step
from raymerge.training.teacher_outputs import TeacherOutputs

_IGNORED, _CPU = -100, torch.device("cpu")


class _Clock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.ends.append(time.perf_counter())


def _inputs(teacher: TeacherOutputs, rows: list[int]) -> dict[str, torch.Tensor]:
    examples = [teacher.examples[row] for row in rows]
    inputs = pad([x.tokens for x in examples], 0, _CPU)
    labels = torch.full_like(inputs["input_ids"], _IGNORED)
    for row, example in enumerate(examples):
        end = len(example.tokens["input_ids"])
        answer = slice(end - example.target_count + 1, end)
        labels[row, answer] = inputs["input_ids"][row, answer]
    return inputs | {"labels": labels}


def trainer_seconds(context: Context, steps: list[list[Any]], folder: Path) -> float:
    """Return the mean seconds of the Trainer's steps on these batches, less its first."""
    model = AutoModelForCausalLM.from_pretrained(context.plan.base.folder, dtype=torch.float32)
    model.get_input_embeddings().requires_grad_(False)
    arguments = TrainingArguments(
        str(folder), max_steps=len(steps), bf16=context.settings.mixes_precision, use_cpu=True,
        per_device_train_batch_size=1, gradient_accumulation_steps=len(steps[0]),
        train_sampling_strategy="sequential", save_strategy="no", report_to=[], disable_tqdm=True,
    )  # fmt: skip
    batches: Any = list(chain(*steps))
    clock = _Clock()
    Trainer(model, arguments, itemgetter(0), batches, callbacks=[clock]).train()
    return (clock.ends[-1] - clock.ends[0]) / (len(steps) - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the rounds and the polish.")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--precision", choices=("bfloat16", "float32"), default="bfloat16")
    options = parser.parse_args()
    tune_process()
    silence_libraries()
    job = yaml.safe_load((DEFAULT_CACHE / "generation5.with-answers.yaml").read_text())
    job["tasks"] = [task | {"validation": None, "test": None} for task in job["tasks"][:2]]
    job |= {"method": {"rounds": 1, "anchor": {"name": "average", "scale": 1}}}
    job |= {"polish": {"steps": options.steps, "keep": "always"}, "rows": {"calibration": 256}}
    job |= {"engine": "transformers", "precision": options.precision}
    profile, ends, steps = StageProfile(on_gpu=False), list[float](), list[list[Any]]()

    def dealing(teachers: Any, rows: Any, *others: Any) -> Any:
        steps.append(list(map(_inputs, teachers, rows)))
        return deal_batches(teachers, rows, *others)

    def stepping(*given: Any) -> Any:
        size = take_step(*given)
        ends.append(time.perf_counter())
        return size

    with (
        tempfile.TemporaryDirectory() as name,
        quiet_console(),
        mock.patch.multiple(distiller, deal_batches=dealing, take_step=stepping),
    ):
        _, context = Bench(Path(name)).run(job, 0, False, profile)
        theirs = trainer_seconds(context, steps, Path(name))
    sizes = Sizes(context.plan, context.settings)
    exact, model = (product_rate(_CPU, x) for x in (torch.float32, context.settings.dtype))
    print(f"Products run at {exact / 1e9:.0f} GFLOP/s, and the model's at {model / 1e9:.0f}.")
    rounds, seconds = Rounds().estimate(sizes), profile.stage_seconds["rounds"]
    share = (rounds.operations / exact + rounds.model_operations / model) / seconds
    print(f"A round takes {seconds:.0f} s, at {share:.0%} of those rates.")
    ours = (ends[-1] - ends[0]) / (len(ends) - 1)
    tokens = fmean(sum(int(x["attention_mask"].sum()) for x in step) for step in steps[1:])
    matrices = (x.shapes[name] for x in sizes.layout.layers for name in x.matrices)
    whitening = sum(2 * math.prod(shape) * sum(shape) for shape in matrices)
    share = (3 * tokens * sizes.token_operations + whitening) / model / ours
    print(f"A step of {tokens:.0f} tokens takes {ours:.2f} s, at {share:.0%} of the rate.")
    print(f"The Trainer's takes {theirs:.2f} s.")


if __name__ == "__main__":
    main()
