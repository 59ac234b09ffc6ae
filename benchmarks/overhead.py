"""How much of a whole search's wall time goes to Ray, Tune and the searcher.

    python -m benchmarks.overhead JOB --set method=bmm

It starts from an empty store. Whatever isn't known to be the merge's own work counts against them.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from unittest import mock

import ray

import raymerge
from raymerge.config.environment import environment
from raymerge.config.job_file import parse_overrides
from raymerge.runtime.tune import trials

Span = tuple[float, float]
_WORK_OF_A_TRIAL = ("assembly_seconds", "swap_seconds", "scoring_seconds")


def covered(spans: Iterable[Span], start: float, end: float) -> float:
    """The seconds between `start` and `end` that lie in any of the spans."""
    total = 0.0
    for first, last in sorted(spans):
        total += max(0, min(last, end) - max(first, start))
        start = max(start, last)
    return total


def profile(job: Path, keys: dict[str, Any], folder: Path) -> dict[str, float]:
    """Seconds, by what they were spent on."""
    spans: dict[str, Span] = {}
    events: list[dict[str, Any]] = []
    shut_down = ray.shutdown

    def timed(name: str, function: Callable[..., Any]) -> Callable[..., None]:
        def call(*arguments: Any, **options: Any) -> None:
            started = time.time()
            function(*arguments, **options)
            spans[name] = started, time.time()

        return call

    def read_timeline_and_shut_down() -> None:
        timed("timeline", lambda: events.extend(ray.timeline()))()
        timed("end", shut_down)()

    with (
        environment({"RAY_PROFILING": "1"}),
        mock.patch("ray.init", timed("start", ray.init)),
        mock.patch("ray.shutdown", read_timeline_and_shut_down),
        mock.patch.object(trials, "run_trials", timed("trials", trials.run_trials)),
    ):
        started = time.time()
        result = raymerge.search(job, folder / "run", overrides=keys | {"store": folder / "store"})
        ended = time.time()
    seconds = {name: last - first for name, (first, last) in spans.items()}
    calls = [
        (event["ts"] / 1e6, (event["ts"] + event["dur"]) / 1e6)
        for event in events
        if event["cat"] == "task:execute"
    ]
    outside = (spans["start"][1], spans["trials"][0]), (spans["trials"][1], spans["timeline"][0])
    working = sum(covered(calls, *each) for each in outside)
    costs = result["search"]["costs"]
    trying = sum(costs[part] for part in _WORK_OF_A_TRIAL) / result["workers"]["count"]
    rest = ended - started - seconds["timeline"] - result["stage_seconds"]["check"]
    rest -= seconds["start"] + seconds["end"] + seconds["trials"] + working
    return {
        "Work: the check": result["stage_seconds"]["check"],
        "Work: stages other than the trials": working,
        "Work: trials": trying,
        "Ray's start and end": seconds["start"] + seconds["end"],
        "Outside the trials, with no worker computing": rest,
        "In the trials, waiting for the searcher": costs["suggest_seconds"],
        "In the trials, all other waiting": seconds["trials"] - trying - costs["suggest_seconds"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Profile a whole search.")
    parser.add_argument("job", type=Path)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", dest="overrides")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        seconds = profile(options.job, parse_overrides(options.overrides), Path(folder))
    total = sum(seconds.values())
    seconds["All but work"] = sum(each for name, each in seconds.items() if "Work" not in name)
    for name, found in (seconds | {"The whole search": total}).items():
        print(f"| {name} | {found:.0f} | {found / total:.1%} |")


if __name__ == "__main__":
    main()
