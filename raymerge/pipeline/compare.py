"""`raymerge compare`: a search for each method, on one job, and their results side by side."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import yaml
from rich.table import Table
from rich.text import Text

from raymerge.config.anchor import METHOD_OPTIONS, installed_methods
from raymerge.config.job_file import JobFile, load_job
from raymerge.config.solvers import SOLVERS
from raymerge.config.tasks import SPLITS
from raymerge.errors import RaymergeError
from raymerge.pipeline.commands import search
from raymerge.pipeline.planning.sketch import sketch_plan
from raymerge.pipeline.setting_up import checked_plan
from raymerge.pipeline.workers import object_store_for
from raymerge.report.progress import Progress
from raymerge.report.result import Result, write_result
from raymerge.runtime.executors import open_executor
from raymerge.storage.paths import read_bytes
from raymerge.storage.remote.bucket import StoragePath
from raymerge.tasks.plan import Plan

COMPARISON_FORMAT = 1
# The same for every method, or no part of making and tuning it.
_UNTIMED_STAGES = ("check", "references", "test_references", "export", "scores")
log = logging.getLogger(__name__)


def compare_methods(
    job: Path,
    keys: Mapping[str, Any],
    asked: Sequence[str] | None,
    out: StoragePath,
    address: str | None,
) -> Result:
    """Writes compare.json after each method. One that can't be run is listed with the cause."""
    heard: set[str] = set()
    progress, path = Progress(heard), out / "compare.json"
    names = asked or [*METHOD_OPTIONS, *installed_methods(), *reversed(SOLVERS)]
    jobs = _jobs(job, keys, names)
    if not (given := next(iter(jobs.values()))).job.has_validation:
        message = "a comparison needs a `validation` file, or a `data` file to split. Add one."
        raise given.error(("tasks",), message)
    # Faults of the job itself show now, and once.
    first = checked_plan(_job_with(job, keys, "average"), "search", progress)
    earlier = _earlier_rows(path)
    compared: Result = {"format": COMPARISON_FORMAT, "methods": {}}
    room = partial(object_store_for, _sketches(jobs), progress)
    with open_executor(first.job, address, True, room) as executor:
        for number, (name, file) in enumerate(jobs.items(), start=1):
            log.info(f"\nMethod {number} of {len(jobs)}: {name}")
            try:
                result = search(file, out / name, executor, heard=heard)
            except RaymergeError as error:
                log.info(f"{name} is left out: {error}")
                compared["methods"][name] = {"error": str(error)}
                continue
            compared["experts"] = _means(result, "experts")
            compared["agreement"] = list(result.get("agreement", ()))
            compared["methods"][name] = _row(result, earlier.get(name, {}))
            write_result(path, compared | {"methods": earlier | compared["methods"]})
    if "experts" not in compared:
        raise RaymergeError("No method could be run. Correct the causes above.")
    write_result(path, compared | {"methods": earlier | compared["methods"]})
    return compared


def comparison_table(compared: Result) -> Table:
    """Build the table, in the order of the validation scores that a method may be chosen by."""
    table = Table("Method", "Chosen", box=None)
    for heading in ("Validation", "Test", "Seconds"):
        table.add_column(heading, justify="right")

    def scores(row: Result) -> list[str]:
        return ["" if row[split] is None else f"{100 * row[split]:.1f}" for split in SPLITS]

    table.add_row("experts", "", *scores(compared["experts"]), style="bold")
    ran = {name: row for name, row in compared["methods"].items() if "error" not in row}
    for name, row in sorted(ran.items(), key=lambda pair: -pair[1]["validation"]):
        chosen = ", ".join(f"{key} {value}" for key, value in row["chosen"].items())
        table.add_row(name, chosen, *scores(row), f"{row['seconds']:.0f}{'*' * row['reused']}")
    for name in compared["methods"]:
        if name not in ran:
            table.add_row(name, "not run: see above")
    notes = []
    if any(row["reused"] for row in ran.values()):
        notes.append("* Its anchor or some of its statistics were in the store already.")
    if names := compared["agreement"]:
        notes.append(f"Validation counts agreement, which isn't accuracy: {', '.join(names)}.")
    table.caption = Text("\n".join(notes)) if notes else None
    return table


def _jobs(job: Path, keys: Mapping[str, Any], methods: Sequence[str]) -> dict[str, JobFile]:
    jobs: dict[str, JobFile] = {}
    for text in methods:
        try:
            value = yaml.safe_load(text)
        except yaml.YAMLError:
            raise RaymergeError(
                f"--method {text}: this isn't YAML. Write {{name: ties}}."
            ) from None
        file = _job_with(job, keys, value)
        name = file.job.method.name
        repeats = sum(other.job.method.name == name for other in jobs.values())
        jobs[f"{name}-{repeats + 1}" if repeats else name] = file
    return jobs


def _sketches(jobs: Mapping[str, JobFile]) -> Iterator[Plan]:
    for file in jobs.values():
        # A method that can't be run is reported in its turn.
        with suppress(RaymergeError):
            yield sketch_plan(file, "search")


def _job_with(job: Path, keys: Mapping[str, Any], method: Any) -> JobFile:
    """Load the job with another method, and without the keys that belong to its own."""
    replaced = {
        "method": method,
        "preset": None,
        "posterior": None,
        "search.options": None,
        "write_rows": 0,
    }
    file = load_job(job, {**keys, **replaced})
    return file if file.job.method.distils else load_job(job, {**keys, **replaced, "polish": None})


def _row(result: Result, earlier: Result) -> Result:
    chosen = {**result["anchor_options"], "scale": result["anchor_scale"]}
    if result["search"]["method"] != result["anchor"]:
        chosen = {"anchor": result["anchor"], "trial": result["search"]["winner"]}
    if result["search"]["winner"] == "base":
        chosen = {"winner": "base"}
    if "polish" in result:
        chosen["polish"] = "kept" if result["polish"]["kept"] else "dropped"
    row = {"chosen": chosen, **_means(result, "merged")}
    if earlier.items() >= row.items():
        # This run only read the earlier one's work.
        return earlier
    spent = (
        time for stage, time in result["stage_seconds"].items() if stage not in _UNTIMED_STAGES
    )
    reused = bool(result["statistics"]["reused"]) or not result["anchors_built"]
    return row | {"seconds": sum(spent), "reused": reused}


def _means(result: Result, model: str) -> Result:
    return {split: result["scores"][model][split].get("mean") for split in SPLITS}


def _earlier_rows(path: StoragePath) -> dict[str, Result]:
    if (content := read_bytes(path)) is None:
        return {}
    with suppress(ValueError, KeyError, TypeError):
        held = json.loads(content)
        if held["format"] == COMPARISON_FORMAT:
            return dict(held["methods"])
    raise RaymergeError(f"{path} isn't a comparison that this release reads. Choose another --out.")
