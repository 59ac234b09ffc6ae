"""How much of its budget a search takes when other programs start or stop partway through.

    python -m benchmarks.keeping_budget text8 --budget 200

Two busy processes for each core leave the search a third of the machine.
"""

import argparse
import multiprocessing
import os
import shutil
import tempfile
import time
from pathlib import Path

from benchmarks.ablation import search
from benchmarks.train_experts import DEFAULT_CACHE, SUITES
from raymerge.report.result import read_result

#: The shares of the budget between which the machine is loaded.
LOADS = {"steady": (0, 0), "slower": (0.4, 9), "faster": (0, 0.4)}


def spin(start: float, end: float) -> None:
    time.sleep(start)
    while time.monotonic() < end:
        pass


def main() -> None:
    parser = argparse.ArgumentParser(description="Run a budgeted search under a changing load.")
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--budget", type=int, required=True, metavar="SECONDS")
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    parser.add_argument("--checkout", type=Path, default=Path(__file__).parent.parent)
    options = parser.parse_args()
    job, budget = options.cache / f"{options.suite}.yaml", options.budget
    print("| Machine | Seconds | Of the budget | Steps | Share of the experts' test score | Cut |")
    for name in options.loads:
        (start, end), started = LOADS[name], time.monotonic()
        times = start * budget, started + end * budget
        others = [
            multiprocessing.Process(target=spin, args=times, daemon=True)
            for _ in range(2 * len(os.sched_getaffinity(0)))
        ]
        for process in others:
            process.start()
        shutil.rmtree(out := options.cache / "keeping-budget" / name, ignore_errors=True)
        with tempfile.TemporaryDirectory(dir=options.cache) as store:
            search(job, out, [f"budget={budget}", f"store={store}"], options.checkout)
            seconds, result = time.monotonic() - started, read_result(out) or {}
        for process in others:
            process.terminate()
        merged, experts = (result["scores"][x]["test"]["mean"] for x in ("merged", "experts"))
        steps, cuts = result.get("polish", {}).get("steps", 0), result.get("budget_cuts", [])
        cells = name, f"{seconds:.0f}", f"{seconds / budget:.0%}", steps, f"{merged / experts:.1%}"
        print(f"| {' | '.join(map(str, cells))} | {' '.join(cuts)} |", flush=True)


if __name__ == "__main__":
    main()
