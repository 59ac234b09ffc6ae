"""Running each method on the GPU and on the CPU, and comparing their weights and scores."""

import tempfile
import traceback
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from raymerge.cli.doctor.isolation import in_new_process
from raymerge.cli.doctor.profile import StageProfile
from raymerge.cli.doctor.random_llama import SMALL, WIDE
from raymerge.config.anchor import METHOD_OPTIONS
from raymerge.config.job_file import JobFile, load_job
from raymerge.config.units import gb
from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.device import accelerator
from raymerge.pipeline.commands import evaluate, run_stages
from raymerge.pipeline.context import Context
from raymerge.pipeline.setting_up import open_run
from raymerge.report.logs import quiet_console, show_debug_lines, versions
from raymerge.report.progress import Progress, silence_libraries
from raymerge.report.result import Result
from raymerge.runtime.executors import has_ray
from raymerge.runtime.local import LocalExecutor
from raymerge.runtime.machine import Machine
from raymerge.storage.counts import counting
from raymerge.tasks.plan import Command

# Adam's first steps and TIES's elections turn rounding into whole signs for a few entries.
_MAX_DIFFERENCE = 0.05
_FEW_STEPS = {
    "method": {"name": "two-sided", "rounds": 2},
    "polish": {"steps": 4, "keep": "always"},
}
_SEARCH = {"search": {"trials": 4, "first_rung": 2, "reduction": 2}}


def examine(is_wide: bool, is_verbose: bool) -> bool:
    """Print what it finds, and return whether every check passed."""
    silence_libraries()
    print(*(f"{name}: {found or 'not installed'}" for name, found in versions().items()), sep="\n")
    with (
        nullcontext() if is_verbose else quiet_console(),
        tempfile.TemporaryDirectory(prefix="raymerge-doctor-") as name,
    ):
        bench = Bench(Path(name))
        print(f"CPU: {bench.machine.cpus} cores, {gb(bench.machine.memory)}")
        for index in range(bench.machine.gpus):
            device = accelerator().get_device_properties(index)
            print(f"GPU {index}: {device.name}, {gb(device.total_memory)}")
        if not bench.machine.gpus:
            print("No GPU, so the CPU has nothing to be compared with.")
        if not bench.can_search:
            print("The trials are left out, since they need Ray and BoTorch.")
        failed = 0
        for title, check in _wide_checks(bench, is_verbose) if is_wide else _checks(bench):
            try:
                print(f"ok      {title}: {check()}", flush=True)
            except Exception as error:  # Each check is worth hearing, whatever ended the last.
                failed += 1
                is_plain = isinstance(error, RaymergeError)
                print(
                    f"FAILED  {title}: {error if is_plain else traceback.format_exc()}", flush=True
                )
    print(f"{failed} check(s) failed." if failed else "Every check passed.")
    return not failed


class Bench:
    """Runs jobs in this process, on the GPU if there is one, with a store for each device."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.machine = folder, Machine.here(folder)
        self.can_search = has_ray() and find_spec("botorch") is not None
        self.gpus = min(self.machine.gpus, 1)

    def run(
        self,
        job: Mapping[str, Any],
        gpus: int,
        searches: bool = False,
        progress: Progress | None = None,
    ) -> tuple[Result, Context]:
        out, executor = self.folder / uuid.uuid4().hex, LocalExecutor(self.machine)
        command: Command = "search" if searches and self.can_search else "merge"
        with open_run(self._file(job, gpus), command, out, progress or Progress(), executor) as run:
            return run_stages(*run, {}), run[0]

    def on_both(self, job: Mapping[str, Any]) -> str:
        """Merge in float32 on each device, and compare the two models and their scores."""
        exact = {**job, "engine": "transformers", "precision": "float32"}
        theirs, reference = self.run(exact, gpus=0)
        if not self.gpus:
            return "it ran"
        ours, context = self.run(exact, self.gpus)
        plan = context.plan
        folders = (
            context.output.folder / "model",
            reference.output.folder / "model",
            plan.base.folder,
        )
        found, expected, base = (
            torch.cat([x.flatten() for _, x in plan.layout.read_all(Checkpoint(folder), plan.base)])
            for folder in folders
        )
        weights = float((found - expected).norm() / (expected - base).norm())
        return _agreement(weights=weights, scores=_loss(ours) / _loss(theirs) - 1)

    def by_default(self, job: Mapping[str, Any]) -> str:
        """Search as a user's job would, and score the export again on the CPU in float32."""
        result, context = self.run(job, self.gpus, searches=True)
        exact = self._file({**job, "engine": "transformers", "precision": "float32"}, gpus=0)
        model, executor = str(context.output.folder / "model"), LocalExecutor(self.machine)
        again = {"scores": {"merged": evaluate(exact, model, executor)["scores"]["model"]}}
        agreement = _agreement(scores=_loss(result) / _loss(again) - 1)
        return f"on {result['engine']} in {result['precision']}, {agreement}"

    def profiled(self, job: Mapping[str, Any]) -> str:
        """Search, and return a table of what each stage took and moved."""
        profile = StageProfile(on_gpu=bool(self.gpus))
        with counting(Counter()) as total:
            _, context = self.run(job, self.gpus, True, profile)
        return profile.table(context, self.machine, total)

    def _file(self, job: Mapping[str, Any], gpus: int) -> JobFile:
        resources = {**job.get("resources", {}), "gpus": gpus, "workers": 1}
        keys = {"resources": resources, "store": self.folder / f"store-{gpus}"}
        return load_job({**job, **keys})


def _checks(bench: Bench) -> Iterator[tuple[str, Callable[[], str]]]:
    job = SMALL.generation_job(bench.folder / "generation")
    cases: dict[str, dict[str, Any]] = {
        name: {"method": {"name": name, **({"steps": 4} if "steps" in options else {})}}
        for name, options in METHOD_OPTIONS.items()
    }
    cases["bmm"] = {"method": {"statistics": "mixed"}}
    cases["two-sided, with a polish"] = _FEW_STEPS
    cases["two-sided, compact, with a LoRA polish"] = {
        "method": {"rounds": 2, "moments": "compact"},
        "polish": {"steps": 4, "keep": "always", "rank": 4},
    }
    cases["classifiers, with posterior draws"] = SMALL.classification_job(
        bench.folder / "heads"
    ) | {
        "method": "bmm",
        "posterior": {"samples": 2, "beta": 1e4},
    }
    for title, keys in cases.items():
        yield title, partial(bench.on_both, job | keys)
    half = {"precision": "bfloat16", "export": {"dtype": "bfloat16"}}
    yield "the default method", partial(bench.by_default, job | _FEW_STEPS | _SEARCH | half)


def _wide_checks(bench: Bench, is_verbose: bool) -> Iterator[tuple[str, Callable[[], str]]]:
    job = WIDE.generation_job(bench.folder / "generation") | _SEARCH
    cases: dict[str, dict[str, Any]] = {
        "two-sided": {
            "method": {"rounds": 2, "anchor": "tsv", "moments": "compact"},
            "polish": {"steps": 8, "rank": 64},
        },
        # As a search of full length would choose.
        "bmm": {"method": {"name": "bmm", "anchor": "average", "factorisation": "eigen"}},
    }
    for title, keys in cases.items():
        check = partial(_profiled, bench, job | keys, is_verbose)
        # On a GPU, vLLM starts no engine in a process that holds any of an earlier one's memory.
        yield title, partial(in_new_process, check) if find_spec("vllm") else check


def _profiled(bench: Bench, job: Mapping[str, Any], is_verbose: bool) -> str:
    if is_verbose:
        show_debug_lines()
    with nullcontext() if is_verbose else quiet_console():
        return bench.profiled(job)


def _loss(result: Result) -> float:
    """Return a figure that, unlike an accuracy, moves with any change in the model's outputs."""
    if posterior := result.get("posterior"):
        return float(posterior["test"]["draws"]["log_loss"])
    (perplexity,) = result["scores"]["merged"]["test"]["perplexity"].values()
    return float(perplexity)


def _agreement(**differences: float) -> str:
    text = " and ".join(f"{name} differ by {abs(share):.2%}" for name, share in differences.items())
    if not all(abs(share) <= _MAX_DIFFERENCE for share in differences.values()):
        raise RaymergeError(f"{text} from the CPU's, and {_MAX_DIFFERENCE:.0%} is the limit.")
    return text
