"""Search a suite from each anchor, and print a table of the scores.

    python -m benchmarks.run_suite text8 --anchors tsv iso-c --statistics activations data-free

Each search is `raymerge search` on the job that benchmarks.train_experts wrote. Searches that
have finished are read, not run again.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import raymerge
from benchmarks.train_experts import DEFAULT_CACHE, SUITES
from raymerge.config.anchor import METHOD_OPTIONS
from raymerge.config.job_file import parse_overrides
from raymerge.runtime.session import ray_session
from raymerge.storage.store.artifacts import digest

Result = dict[str, Any]
ANCHORS = ["average", "task-arithmetic", "ties", "tsv", "wudi", "iso-c", "regmean"]


def run_search(job: Path, runs: Path, overrides: dict[str, Any]) -> Result:
    name = f"{overrides['method.anchor']}-{overrides['method.statistics']}-{digest(overrides)[:8]}"
    out = runs / name
    if not (out / "result.json").exists():
        started = time.monotonic()
        raymerge.search(job, out, overrides=overrides)
        print(f"{out}: {time.monotonic() - started:.0f} s", flush=True)
    result: Result = json.loads((out / "result.json").read_text())
    return result


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |")


def print_scores(label: str, scores: Result) -> None:
    test, validation = scores["test"], scores["validation"]
    percents = (*test["tasks"].values(), test["mean"], validation["mean"])
    print_row(label, *(f"{100 * value:.1f}" for value in percents))


def print_tables(results: dict[tuple[str, str], Result]) -> None:
    experts = next(iter(results.values()))["scores"]["experts"]
    print_row("Model", *experts["test"]["tasks"], "Test mean", "Validation mean")
    print_scores("Experts", experts)
    for anchor in dict.fromkeys(anchor for anchor, _ in results):
        found = {kind: result for (name, kind), result in results.items() if name == anchor}
        first = next(iter(found.values()))
        print_scores(f"`{anchor}`, scale {first['anchor_scale']:g}", first["scores"]["anchor"])
        for kind, result in found.items():
            kept = " (anchor kept)" if result["search"]["winner"] == "anchor" else ""
            print_scores(f"BMM, {kind}{kept}", result["scores"]["merged"])
    print()
    parts = ("suggest", "assembly", "swap", "scoring")
    print_row("Search", "Trials", "Completed", "Rows a trial", *parts, "Factor hits", "Seconds")
    for (anchor, kind), result in results.items():
        search = result["search"]
        trials, costs = search["trials"], search["costs"]
        print_row(
            f"{anchor}, {kind}",
            trials,
            search["statuses"].get("completed", 0),
            round(search["rows_scored"] / trials),
            *(f"{costs[f'{part}_seconds'] / trials:.2f} s" for part in parts),
            f"{costs['factor_hits'] / (costs['factor_hits'] + costs['factor_misses']):.0%}",
            round(search["seconds"]),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description="Search a suite from each anchor.")
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    parser.add_argument("--anchors", nargs="+", choices=METHOD_OPTIONS, default=ANCHORS)
    parser.add_argument("--statistics", nargs="+", default=["activations", "data-free"])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", dest="overrides")
    options = parser.parse_args()
    job = options.cache / f"{options.suite}.yaml"
    if not job.is_file():
        parser.error(f"{job} is missing. Run benchmarks.train_experts first.")
    shared = parse_overrides(options.overrides)
    with ray_session():
        results = {
            (anchor, kind): run_search(
                job,
                options.cache / "runs" / options.suite,
                {"method.anchor": anchor, "method.statistics": kind, **shared},
            )
            for anchor in options.anchors
            for kind in options.statistics
        }
    print_tables(results)


if __name__ == "__main__":
    main()
