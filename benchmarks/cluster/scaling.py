"""How busy the driver keeps many workers, whose evaluation only waits.

python -m benchmarks.cluster.scaling
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from statistics import fmean, quantiles
from typing import Any

import psutil
import torch

from benchmarks.cluster.audit import records_of
from benchmarks.cluster.waiting import WaitingWorker, serving, waiting_problem
from raymerge.config.environment import environment
from raymerge.report.trials import Refresher, write_trials
from raymerge.runtime.problem import Problem
from raymerge.runtime.tune.trials import run_trials
from raymerge.searching.dispatcher import TrialBudget
from raymerge.searching.journal import Journal
from raymerge.searching.searcher import BayesianSearcher
from raymerge.storage.output.folder import JOURNAL

_TRIALS_A_SAMPLE = 200


def run(problem: Problem, out: Path, workers: int, trials: int, rung_seconds: float) -> None:
    journal, driver = Journal(out / JOURNAL), psutil.Process()
    columns = list(problem.grader.tasks), problem.space.dimensions
    table = Refresher(
        lambda: write_trials(out / "trials.csv", journal.ended, problem.objective, *columns)
    )

    def on_ended(_: object) -> None:
        table.note_change()
        if (ended := len(journal.ended)) % _TRIALS_A_SAMPLE == 0:
            sizes = driver.memory_info().rss / 1e6, (out / JOURNAL).stat().st_size / 1e6
            print(
                "{} trials: driver {:.0f} MB, journal {:.2f} MB".format(ended, *sizes), flush=True
            )

    with (
        environment({"RAY_OVERRIDE_RESOURCES": json.dumps({"CPU": workers})}),
        serving(WaitingWorker(rung_seconds), workers, out) as executor,
    ):
        budget = TrialBudget(trials, None)
        run_trials(problem, executor, journal, budget, on_ended, table.refresh_if_due)


def busy_share(rungs: list[dict[str, Any]], start: float, end: float, workers: int) -> float:
    spans = ((rung["at"] - rung["costs"]["scoring_seconds"], rung["at"]) for rung in rungs)
    busy = sum(max(0, min(last, end) - max(first, start)) for first, last in spans)
    return float(busy / (workers * (end - start)))


def report(problem: Problem, out: Path, workers: int) -> None:
    records, trials = records_of(out), list(Journal(out / JOURNAL).trials.values())
    rungs, asked = ([r for r in records if r["event"] == name] for name in ("rung", "suggested"))
    first_results = {rung["engine_id"]: rung["at"] for rung in reversed(rungs)}
    all_up, last = max(first_results.values()), asked[-1]["at"]
    print(f"A trial waits {fmean(t.costs['scoring_seconds'] for t in trials):.1f} s on average.")
    print(f"{len(first_results)} actors started. The last gave its first result at {all_up:.0f} s.")
    print(f"Busy from then to the last suggestion: {busy_share(rungs, all_up, last, workers):.1%}")
    print(f"Busy over the whole search: {busy_share(rungs, 0, rungs[-1]['at'], workers):.1%}")
    stalls = [each["seconds"] for each in asked[-100:]]
    print(
        f"Tune's wait for each of the last 100 points: {fmean(stalls):.3f} s on average,", end=" "
    )
    print(
        f"{quantiles(stalls, n=20)[-1]:.3f} s at the 95th percentile, {max(stalls):.3f} s at most"
    )
    searcher = BayesianSearcher(problem.space, problem.objective, len(problem.rungs), 0)
    torch.set_num_threads(1)
    for name, known, count in (
        ("After a resume", trials[: len(trials) * 9 // 10], 1),
        ("With the kernel fitted again", trials, 1),
        *(("Between such fits", trials, count) for count in (1, workers // 3, 85)),
    ):
        started = time.monotonic()
        searcher.suggest_many(known, count)
        print(f"{name}, {count} point(s): {time.monotonic() - started:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure how busy the driver keeps its workers.")
    parser.add_argument("--workers", type=int, default=32)
    parser.add_argument("--trials", type=int, default=1100)
    parser.add_argument("--rung-seconds", type=float, default=7.2, help="A trial has 1.4 rungs.")
    options = parser.parse_args()
    problem = waiting_problem()
    with tempfile.TemporaryDirectory() as folder:
        run(problem, Path(folder), options.workers, options.trials, options.rung_seconds)
        report(problem, Path(folder), options.workers)


if __name__ == "__main__":
    main()
