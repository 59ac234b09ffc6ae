"""A search's time and peak memory by stage, against its plan, on a random Llama. Linux only.

    python -m benchmarks.memory wide|small|1b [--experts 5]

Memory is the anonymous pages of every process of the run, and what it adds to shared memory.
Pages of mapped files don't count, since the kernel drops them when it needs room.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from benchmarks import wide_llama
from benchmarks.train_experts import DEFAULT_CACHE
from raymerge.cli.doctor.random_llama import RandomLlama
from raymerge.config.job_file import load_job, parse_overrides
from raymerge.config.units import gb
from raymerge.pipeline.check import describe
from raymerge.pipeline.costs.memory_plan import MemoryPlan
from raymerge.pipeline.planning.planner import make_plan
from raymerge.pipeline.solver import stages_of
from raymerge.report.progress import silence_libraries
from raymerge.runtime.machine import Machine

_SECONDS_BETWEEN_SAMPLES = 0.1
_ROWS = {"calibration": 16, "validation": 4, "test": 4}
#: Each with its polish's rank.
_LLAMAS = {
    "small": (RandomLlama(768, 2688, 12, 8192, torch.bfloat16, _ROWS, 12, prompt_words=64), 0),
    "1b": (RandomLlama(2048, 8192, 32, 32000, torch.bfloat16, _ROWS, 16, is_tied=True), 64),
}


def _bytes_of(field: str, file: str) -> int:
    with suppress(OSError):
        if found := re.search(rf"^{field}:\s+(\d+) kB", Path(file).read_text(), re.MULTILINE):
            return 1024 * int(found[1])
    return 0


def watch(command: list[str]) -> Iterator[tuple[str, float, int]]:
    """Run a verbose command, and yield each stage's name, seconds and peak as it ends."""
    shared_before, samples = _bytes_of("Shmem", "/proc/meminfo"), [0]
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as run:

        def sample() -> None:
            with suppress(psutil.NoSuchProcess):
                while run.poll() is None:
                    family = (run, *run.children(recursive=True))
                    found = sum(_bytes_of("RssAnon", f"/proc/{each.pid}/status") for each in family)
                    samples.append(found + _bytes_of("Shmem", "/proc/meminfo") - shared_before)
                    time.sleep(_SECONDS_BETWEEN_SAMPLES)

        threading.Thread(target=sample, daemon=True).start()
        said = []
        for line in run.stderr:
            said.append(line)
            if ended := re.search(r"Stage (\w+) took ([\d.]+) s", line):
                yield ended[1], float(ended[2]), max(samples)
                del samples[:-1]
    if run.returncode:
        sys.exit("".join(said[-40:]))


def two_sided_job(name: str, folder: Path, experts: int) -> Path:
    """Return a short default search, since more rounds, trials or steps take no more memory."""
    (llama, rank), path = _LLAMAS[name], folder / f"{experts}-experts.yaml"
    if not path.exists():
        keys = {
            "method": {"rounds": 1, "anchor": {"name": "average", "scale": 1}, "rank": 128},
            "polish": {"steps": 2, "rank": rank, "keep": "always"},
            "search": {"trials": 2, "finalists": 1},
            "resources": {"workers": 1},
            "engine": "transformers",
            "store": "store",
        }
        path.write_text(json.dumps(replace(llama, experts=experts).generation_job(folder) | keys))
    return path


def planned_peaks(planned: MemoryPlan) -> dict[str, float]:
    """Return the plan's memory by stage. One that is brief shows only what the last one left."""
    rows = {x.estimate.title: planned.totals(x)[1] + planned.shared(x) for x in planned.rows}
    peaks = {
        stage.id: max(rows[part.title] for part in estimate.memory)
        for stage, estimate in zip(stages_of(planned.plan), planned.estimates, strict=True)
        if estimate.memory
        and stage.id not in ("references", "finalists")
        and "layers" not in stage.id
    }
    return peaks | {"trials": rows["Scoring"], "scores": rows["Scoring"]}


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare a search's peak memory with its plan.")
    parser.add_argument("model", choices=("wide", *_LLAMAS))
    parser.add_argument("--experts", type=int, default=5)
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", dest="overrides")
    options = parser.parse_args()
    silence_libraries()
    if options.model == "wide":
        job = wide_llama.build(options.cache / "wide-llama-1", options.experts)
    else:
        job = two_sided_job(options.model, options.cache / options.model, options.experts)
    store, out = job.parent / "store", job.with_suffix("")
    for earlier in (store, out):
        shutil.rmtree(earlier, ignore_errors=True)
    # A finished run would drop its rounds, which count towards the disk that it needs.
    overrides = ["resources.keep_rounds=true", *options.overrides]
    plan = make_plan(load_job(job, parse_overrides(overrides)), "search")
    planned = MemoryPlan.of(plan, Machine.here(store))
    print(*describe(planned), sep="\n", flush=True)
    started, peaks = time.monotonic(), planned_peaks(planned)
    command = [sys.executable, "-m", "raymerge", "search", str(job), f"--out={out}", "--verbose"]
    for stage, seconds, peak in watch([*command, *(f"--set={each}" for each in overrides)]):
        against = (limit := peaks.get(stage)) and f", {peak / limit:.0%} of {limit / 1e9:.2f}"
        print(f"{stage}: {seconds:.0f} s, {peak / 1e9:.2f} GB{against or ''}", flush=True)
    stored = sum(file.stat().st_size for file in store.rglob("*") if file.is_file())
    print(f"The store took {gb(stored)}, and the search {time.monotonic() - started:.0f} s.")
    shutil.rmtree(store)


if __name__ == "__main__":
    main()
