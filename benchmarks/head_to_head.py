"""raymerge's search against mergekit's, on the same experts, validation rows, cores and time.

    python -m benchmarks.head_to_head --minutes 20 --set rows.validation=64

Each arm starts from an empty store, and is timed from its job file to its model on disk. mergekit
gets as long as the longest of the others took. Arms that have finished are read, not run again.
"""

import argparse
import json
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import raymerge
from benchmarks.evolution import evolve
from benchmarks.train_experts import DEFAULT_CACHE, SUITES
from raymerge.config.job_file import load_job, parse_overrides

Keys = dict[str, Any]
Record = dict[str, Any]
_SUITE = "generation5"
# It reads no calibration rows, so it has no more data than mergekit has.
_DATA_FREE = {"name": "bmm", "anchor": {"name": "average", "scale": 1}, "statistics": "data-free"}
# The default, cut to fit mergekit's time. Its candidates need no solve, so they can come fastest.
_TWO_SIDED = {
    "method": {"name": "two-sided", "rounds": 1},
    "polish": False,
    "rows.calibration": 512,
    "search.first_rung": 2,
}


def merge_once(job: Path, keys: Keys, out: Path) -> Record:
    """With no search, so it needs no rows at all."""
    experts = {task.name: task.expert for task in load_job(job).job.tasks}
    raymerge.merge(job, out, overrides=keys | {"tasks": [], "experts": experts})
    return {"candidates": 1}


def search(job: Path, keys: Keys, out: Path) -> Record:
    result = raymerge.search(job, out, overrides=keys)
    trials = result["search"]
    return {
        "candidates": trials["trials"],
        "searching": trials["seconds"],
        "validation": result["scores"]["merged"]["validation"]["mean"],
        "costs": trials["costs"],
        "stages": result["seconds"],
    }


def search_with_mergekit(job: Path, keys: Keys, method: str, seconds: float, out: Path) -> Record:
    found = evolve(load_job(job, keys), method, seconds, out / "model")
    return {
        "candidates": len(found),
        "searching": found[-1]["at"],
        "validation": max(each["score"] for each in found),
        "costs": {key: sum(each[key] for each in found) for key in found[0] if "_seconds" in key},
        "course": found,
    }


def recorded(out: Path, arm: Callable[[Path], Record]) -> Record:
    if not (path := out.with_suffix(".json")).exists():
        shutil.rmtree(out, ignore_errors=True)
        started = time.monotonic()
        record = arm(out)
        path.write_text(json.dumps(record | {"wall": time.monotonic() - started}))
    return dict(json.loads(path.read_text()))


def test_scores(job: Path, keys: Keys, model: Path, _: Path) -> Record:
    scores = raymerge.evaluate(job, model, overrides=keys | {"rows.validation": 1})["scores"]
    return dict(scores["model"]["test"])


def print_row(name: str, record: Record, test: Record) -> None:
    count, searching = record["candidates"], record.get("searching")
    cells = (
        f"{record['wall']:.0f}",
        f"{count}",
        f"{3600 * count / record['wall']:.0f}" if searching else "",
        f"{3600 * count / searching:.0f}" if searching else "",
        f"{100 * record['validation']:.1f}" if searching else "",
        f"{100 * test['mean']:.1f}",
        ", ".join(f"{100 * each:.1f}" for each in test["tasks"].values()),
    )
    print(f"| {name} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description="Run raymerge's search and mergekit's.")
    parser.add_argument("--minutes", type=float, required=True, help="of raymerge's trials")
    parser.add_argument("--genome", default="task_arithmetic", help="mergekit's merge method")
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", dest="overrides")
    options = parser.parse_args()
    job, runs = options.cache / f"{_SUITE}.yaml", options.cache / "head-to-head"
    if not job.is_file():
        parser.error(f"{job} is missing. Run benchmarks.train_experts first.")
    runs.mkdir(exist_ok=True)
    given = parse_overrides(options.overrides)
    untested = {f"tasks.{task}.test": None for task in SUITES[_SUITE].tasks}

    def keys(arm: str) -> Keys:
        shutil.rmtree(store := runs / f"{arm}-store", ignore_errors=True)
        return {"method": dict(_DATA_FREE), "store": store} | untested | given

    timed = {"search.time": 60 * options.minutes}
    two_sided = keys("two-sided") | _TWO_SIDED | {"search.time": 60 * options.minutes / 3}
    records = {
        "merge": recorded(runs / "merge", partial(merge_once, job, keys("merge"))),
        "search": recorded(runs / "search", partial(search, job, keys("search") | timed)),
        "two-sided": recorded(runs / "two-sided", partial(search, job, two_sided)),
    }
    name, seconds = f"mergekit-{options.genome}", max(record["wall"] for record in records.values())
    rival = partial(search_with_mergekit, job, keys(name), options.genome, seconds)
    records[name] = recorded(runs / name, rival)
    print("| Arm | Seconds | Candidates | An hour | In its search | Validation | Test | By task |")
    for name, record in records.items():
        scoring = partial(test_scores, job, given, runs / name / "model")
        print_row(name, record, recorded(runs / f"{name}-test", scoring))


if __name__ == "__main__":
    main()
