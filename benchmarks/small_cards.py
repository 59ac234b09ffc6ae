"""Counts the GPU memory of a default search in a large model's proportions, against its plan.

    python -m benchmarks.small_cards 8b [--shallower 4] [--gpu-gb 24]

It runs on the tests' simulated device, which raises as a full GPU does. Every width, rank and
number of tokens is divided by one factor, and so every matrix, and the card, by its square.
"""

import argparse
import importlib
import json
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from transformers import Qwen3MoeConfig

from raymerge.cli.doctor.examination import Bench
from raymerge.cli.doctor.profile import StageProfile
from raymerge.cli.doctor.random_llama import RandomLlama
from raymerge.config.job_file import parse_overrides
from raymerge.evaluation.engines.gpu_shares import ScoringMemory
from raymerge.models.device import DeviceSettings, accelerator
from raymerge.models.memory import FreeMemory
from raymerge.pipeline.context import Context
from raymerge.pipeline.costs import memory_plan
from raymerge.pipeline.costs.memory_plan import MemoryPlan
from raymerge.pipeline.polishing import setup
from raymerge.report.logs import quiet_console
from raymerge.report.progress import silence_libraries
from raymerge.runtime import local, worker
from raymerge.runtime.sizing import Workers
from raymerge.solvers.two_sided import forms
from raymerge.tasks import vocabulary_chunks
from raymerge.training import distiller
from raymerge.training.change_sizes import change_sizes
from raymerge.training.distillation_data import DistillationData
from raymerge.training.distiller import Distiller
from raymerge.training.group import Group
from raymerge.training.parallel import Gradients

_ROW_TOKENS, _MOMENT_RANK, _LORA_RANK, _CONTEXT_BYTES = 640, 512, 64, 0.6e9
#: The stage whose peak each row of the plan is compared with.
_STAGES = {
    "Teachers": "teacher_outputs", "Rounds": "rounds", "Polish": "polish", "Scoring": "trials",
}  # fmt: skip


@dataclass(frozen=True)
class RandomMixture(RandomLlama):
    """Has Qwen3-30B-A3B's 128 routed experts, and its attention of twice the hidden width."""

    def config(self) -> Any:
        shape: dict[str, Any] = {
            "hidden_size": self.hidden, "moe_intermediate_size": self.intermediate,
            "num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": self.hidden // 4,
            "vocab_size": self.vocabulary, "num_hidden_layers": self.layers,
            "num_experts": 128, "num_experts_per_tok": 8, "initializer_range": self.hidden**-0.5,
        }  # fmt: skip
        return Qwen3MoeConfig(**shape, pad_token_id=0)


@dataclass(frozen=True)
class Shape:
    """A published model's sizes, with the number of its experts and the machine that it is for."""

    hidden: int
    intermediate: int
    vocabulary: int
    layers: int
    experts: int = 0
    gpu_gb: float = 0
    gpus: int = 1
    narrower: int = 32
    is_tied: bool = False
    judge: "Shape | None" = None
    kind: type[RandomLlama] = RandomLlama

    def narrowed(self, shallower: int) -> RandomLlama:
        widths = self.hidden // self.narrower, self.intermediate // self.narrower
        # Enough for a full batch on each GPU.
        rows = {"calibration": 8 * max(self.gpus // 2, 1), "validation": 4, "test": 4}
        return self.kind(
            *widths, 4, self.vocabulary // self.narrower // shallower, torch.bfloat16, rows,
            self.layers // shallower, self.experts, _ROW_TOKENS // self.narrower - 4, self.is_tied,
        )  # fmt: skip


SHAPES = {
    "8b": Shape(4096, 14336, 128256, 32, 5, 24, judge=Shape(3584, 18944, 152064, 28)),
    "3b": Shape(3072, 8192, 128256, 28, 5, 16, is_tied=True),
    "70b": Shape(8192, 28672, 128256, 80, 3, 80, gpus=8, narrower=64),
    "30b-a3b": Shape(2048, 768, 151936, 48, 3, 80, gpus=8, kind=RandomMixture),
}


@dataclass(frozen=True)
class FirstOfEight(Group):
    """Holds what a group's first member does. What the others would send it is noise."""

    size: int = 8

    def gather(self, value: Any) -> list[Any]:
        return [value] * self.size

    def broadcast(self, tensors: Iterable[tuple[torch.Tensor, int]]) -> None:
        for tensor, owner in tensors:
            if owner:
                tensor.normal_(std=tensor.shape[-1] ** -0.5)

    def reduce(self, tensors: Iterable[tuple[torch.Tensor, int]]) -> None:
        pass


@contextmanager
def scaled_down(shape: Shape) -> Iterator[None]:
    """Divide the product's own numbers of tokens, and its ranks, as the model's widths are."""
    by = shape.narrower
    patches: list[tuple[Any, str, Any]] = [
        (DeviceSettings, "training_tokens", 2048 // by),
        (
            DeviceSettings,
            "token_budget",
            property(lambda x: int(min(16384 / by, x.most_tokens / 4))),
        ),
        (DeviceSettings, "cached_tokens", property(lambda x: int(min(65536 / by, x.most_tokens)))),
        (vocabulary_chunks, "GPU_ENTRIES", vocabulary_chunks.GPU_ENTRIES // by**2),
        (forms, "_MAX_RESPONSE_BYTES", 0),
        (forms, "_RESPONSE_RANK", _LORA_RANK // by),
        (memory_plan, "_CONTEXT_BYTES", 0),
        (worker, "return_freed_memory", _begin_counting),
    ]
    if shape.gpus > 1:
        # Every member has the factors of every layer, and DDP adds nothing to their gradients.
        patches += [
            (local, "Group", FirstOfEight),
            (distiller, "Gradients", lambda weights, group: Gradients(weights, Group(group.room))),
            (setup, "Distiller", partial(Distiller, sizes=_of_every_layer)),
        ]
    with ExitStack() as stack:
        for patch in patches:
            stack.enter_context(mock.patch.object(*patch))
        yield


@contextmanager
def _without_caches() -> Iterator[None]:
    """Keep on the host whatever would stay on the device because there is room for it."""
    shares = ScoringMemory.shares
    with (
        mock.patch.object(FreeMemory, "split", lambda x, size: (FreeMemory(0, size), x)),
        mock.patch.object(FreeMemory, "plus", lambda x, size: replace(x, host=x.host + size)),
        mock.patch.object(ScoringMemory, "shares", lambda *x: replace(shares(*x), spare=0)),
    ):
        yield


def _begin_counting() -> None:
    """Leave out of a stage's peak what the stage before had left, which a worker has now freed."""
    accelerator().reset_peak_memory_stats()


def _of_every_layer(data: DistillationData, group: Group) -> dict[str, float]:
    return change_sizes(data, Group(group.room))


def job_of(shape: Shape, shallower: int, folder: Path) -> dict[str, Any]:
    """Return a default search, in the forms that its defaults take at the real size."""
    job = shape.narrowed(shallower).generation_job(folder)
    method = {"moments": "compact", "rank": _MOMENT_RANK // shape.narrower, "rounds": 1}
    polish = {"rank": _LORA_RANK // shape.narrower, "steps": 2, "keep": "always"}
    job |= {"engine": "transformers", "method": method, "polish": polish, "search": {"trials": 2}}
    job["write_rows"], job["search"]["first_rung"] = 0, 4
    if shape.judge:
        judge = shape.judge.narrowed(shallower)
        judge = replace(judge, experts=1).generation_job(folder / "judge")["base"]
        job["tasks"][-1]["scorer"] = {"name": "refusal", "judge": judge}
    if shape.gpus > 1:
        # Only vLLM could score it, across several GPUs.
        job["method"] |= {"anchor": {"name": "average", "scale": 1}}
        for task in job["tasks"]:
            del task["validation"], task["test"]
            rows = map(json.loads, (file := Path(task["calibration"])).read_text().splitlines())
            file.write_text("".join(json.dumps({"answer": "w3 w4 w5"} | x) + "\n" for x in rows))
    return job


def count(shape: Shape, shallower: int, keys: dict[str, Any]) -> dict[str, Any]:
    """Return each stage's counted and planned peak, in gigabytes at the real size."""
    device = importlib.import_module("tests.simulated_device")
    unit = 1e9 / shape.narrower**2 / shallower
    device.memory.total = int((shape.gpu_gb - _CONTEXT_BYTES / 1e9) * unit)
    profile = _UploadProfile(device.counts)
    with tempfile.TemporaryDirectory() as name, quiet_console(), scaled_down(shape):
        bench, job = Bench(Path(name)), job_of(shape, shallower, Path(name))
        _, context = bench.run(job | keys, 1, shape.gpus == 1, profile)
        memory = _plan_of(context, bench, shape.gpus)
        planned = {row.estimate.title: (row.gpu, memory.totals(row)[0]) for row in memory.rows}
    stages = {
        title: {
            "counted": max(profile.peaks[stage]) / unit,
            "planned": planned[title][1] / unit,
            "needed": planned[title][0] / unit,
            "uploaded": profile.uploaded[stage] / memory.sizes.model,
        }
        for title, stage in _STAGES.items()
        if title in planned and stage in profile.peaks
    }
    return {"stages": stages, "refusals": device.counts.refusals}


def _plan_of(context: Context, bench: Bench, gpus: int) -> MemoryPlan:
    return replace(MemoryPlan.of(context.plan, bench.machine), workers=Workers(gpus, 1, 1))


class _UploadProfile(StageProfile):
    def __init__(self, counts: Any) -> None:
        super().__init__(on_gpu=True)
        self._counts, self.uploaded = counts, dict[str, int]()

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        before = self._counts.uploaded
        with super().timing(stage):
            yield
        self.uploaded[stage] = self._counts.uploaded - before


def main() -> None:
    parser = argparse.ArgumentParser(description="Count a search's GPU memory, against its plan.")
    parser.add_argument("model", choices=SHAPES)
    parser.add_argument("--shallower", type=int, default=1)
    parser.add_argument("--gpu-gb", type=float)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", dest="overrides")
    parser.add_argument("--no-caches", action="store_true", help="Count only what is needed.")
    options = parser.parse_args()
    silence_libraries()
    shape = SHAPES[options.model]
    shape = replace(shape, gpu_gb=options.gpu_gb or shape.gpu_gb)
    with _without_caches() if options.no_caches else nullcontext():
        found = count(shape, options.shallower, parse_overrides(options.overrides))
    if options.json:
        print(json.dumps(found))
        return
    print("| Stage | Counted, GB | Planned | Of which needed | Uploaded, in models |")
    for title, figures in found["stages"].items():
        print(f"| {title} | {' | '.join(f'{x:.1f}' for x in figures.values())} |")
    print(f"The device was full {found['refusals']} times.")


if __name__ == "__main__":
    main()
