"""A search's peak memory against its plan, on a Llama with 8B's widths. Linux only.

    python -m benchmarks.memory --experts 5

Memory is the anonymous pages of every process of the run, and what it adds to shared memory.
Pages of mapped files don't count, since the kernel drops them when it needs room.
"""

import argparse
import re
import shutil
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks import wide_llama
from benchmarks.train_experts import DEFAULT_CACHE
from raymerge.config.job_file import load_job, parse_overrides
from raymerge.config.units import gb
from raymerge.pipeline.check import describe
from raymerge.pipeline.memory_plan import MemoryPlan
from raymerge.pipeline.planning.planner import make_plan
from raymerge.report.progress import silence_libraries
from raymerge.runtime.machine import Machine

_SECONDS_BETWEEN_SAMPLES = 0.1


def _bytes_of(field: str, file: str) -> int:
    with suppress(OSError):
        if found := re.search(rf"^{field}:\s+(\d+) kB", Path(file).read_text(), re.MULTILINE):
            return 1024 * int(found[1])
    return 0


def watch(command: list[str]) -> int:
    """Runs it, and gives its peak. Each of its lines is shown with the peak since the last."""
    shared_before = _bytes_of("Shmem", "/proc/meminfo")
    samples: list[tuple[int, int]] = []
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as run:

        def sample() -> None:
            with suppress(psutil.NoSuchProcess):
                while run.poll() is None:
                    family = (run, *run.children(recursive=True))
                    found = sum(_bytes_of("RssAnon", f"/proc/{each.pid}/status") for each in family)
                    samples.append((found, _bytes_of("Shmem", "/proc/meminfo") - shared_before))
                    time.sleep(_SECONDS_BETWEEN_SAMPLES)

        threading.Thread(target=sample, daemon=True).start()
        seen = 0
        for line in run.stderr:
            found, shared = max(samples[max(seen - 1, 0) :], key=sum, default=(0, 0))
            seen = len(samples)
            print(f"[{gb(found)} + {gb(shared)} shared] {line}", end="", flush=True)
    if run.returncode:
        sys.exit("The search failed.")
    return max(map(sum, samples))


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare a search's peak memory with its plan.")
    parser.add_argument("--experts", type=int, default=5)
    parser.add_argument("--narrower", type=int, choices=(1, 2, 4, 8), default=1)
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", dest="overrides")
    options = parser.parse_args()
    silence_libraries()
    folder = options.cache / f"wide-llama-{options.narrower}"
    job = wide_llama.build(folder, options.experts, options.narrower)
    store, out = folder / "store", job.with_suffix("")
    for earlier in (store, out):
        shutil.rmtree(earlier, ignore_errors=True)
    # A finished run would drop its rounds, which count towards the disk that it needs.
    overrides = ["resources.keep_rounds=true", *options.overrides]
    plan = make_plan(load_job(job, parse_overrides(overrides)), "search")
    planned = MemoryPlan.of(plan, Machine.here(store))
    print(*describe(planned), sep="\n", flush=True)
    started = time.monotonic()
    command = [sys.executable, "-m", "raymerge", "search", str(job), "--out", str(out)]
    peak = watch([*command, *(f"--set={each}" for each in overrides)])
    stored = sum(file.stat().st_size for file in store.rglob("*") if file.is_file())
    print(
        f"Peak {peak / 1e9:.2f} GB, {peak / planned.peak_memory:.1%} of the plan's "
        f"{planned.peak_memory / 1e9:.2f}. Store {gb(stored)}. {time.monotonic() - started:.0f} s."
    )
    shutil.rmtree(store)


if __name__ == "__main__":
    main()
