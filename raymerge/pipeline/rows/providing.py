"""Runs the sources of rows that a search needs, and keeps their rows in its output folder."""

import json
import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path

from raymerge.config.method import parse_method
from raymerge.pipeline.context import EvalContext
from raymerge.pipeline.planning.calibration import calibration_files
from raymerge.pipeline.planning.planner import Checked, settle_method, task_sources
from raymerge.pipeline.planning.sampling import sampled_plan
from raymerge.pipeline.planning.task_reader import TaskReader
from raymerge.pipeline.rows.needs import Need, with_files
from raymerge.pipeline.rows.pool import SortedPool
from raymerge.pipeline.rows.sources import Record, RowSource, WrittenPrompts
from raymerge.pipeline.workers import open_workers
from raymerge.report.progress import Progress
from raymerge.runtime.executor import Executor
from raymerge.storage import paths
from raymerge.storage.remote.bucket import StoragePath
from raymerge.storage.remote.downloads import download
from raymerge.storage.store.artifacts import Store, digest
from raymerge.tasks.kinds import kind_of
from raymerge.tasks.plan import Plan

ROWS_FOLDER = "rows"
_SHARE_OF_A_BUDGET = 0.25
_ROWS_CHECKED = 64


def row_sources(checked: Checked, needs: list[Need]) -> tuple[Plan, list[RowSource]]:
    """Return the plan of the workers that make rows, and the sources, with their files checked."""
    expected = replace(checked, inputs=with_files(checked.inputs, [(x, Path()) for x in needs]))
    plan = replace(settle_method(expected, "eval").plan, notices=[])
    # Making rows takes minutes, so a fault in the job's own files should show first.
    sampled_plan(settle_method(checked, "eval"), _ROWS_CHECKED)
    reading = task_sources(checked.inputs, plan)
    for file in calibration_files(checked.inputs):
        with checked.inputs.file.blaming(*file.place):
            TaskReader(reading).calibration_examples(file, _ROWS_CHECKED)
    sources: list[RowSource] = [WrittenPrompts([x], reading) for x in needs if x.key == "written"]
    if pooled := [need for need in needs if need.key == "pooled"]:
        sources.append(SortedPool(pooled, reading))
    for source in sources:
        source.check()
    return plan, sources


def provide_rows(
    checked: Checked, needs: list[Need], out: StoragePath, executor: Executor, progress: Progress
) -> Checked:
    """Return the job with a file for each need that could be met."""
    job, (plan, sources) = checked.inputs.file.job, row_sources(checked, needs)
    store = Store(job.store)
    end = progress.started + _SHARE_OF_A_BUDGET * (job.budget or math.inf)
    files, general = list[tuple[Need, Path]](), list[str]()
    with ExitStack() as stack, progress.timing("rows"):

        @cache
        def workers() -> EvalContext:
            requests = [request for source in sources for request in source.longest_requests()]
            # A plain average would be given one worker, since it streams into the export.
            sized = plan.job.model_copy(update={"method": parse_method("tsv")})
            sized_plan = replace(plan, job=sized, calibration_sets=requests)
            return stack.enter_context(open_workers(sized_plan, progress, executor))

        for done, source in enumerate(sources):
            key = digest(store.fingerprint(plan.base), general, source.key(store))
            places = [out / ROWS_FOLDER / f"{x.spec.name}-{key[:8]}.jsonl" for x in source.needs]
            stored = store.recall("written", key)
            if not all(place.exists() for place in places):
                if stored is None:
                    serving, now = workers(), time.monotonic()
                    made = source.provide(
                        serving, general, now + (end - now) / (len(sources) - done)
                    )
                    stored = {
                        "records": json.loads(_as_json(made.records)),
                        "notices": made.notices,
                    }
                    if made.is_whole:
                        store.remember("written", key, stored)
                for place, records in zip(places, stored["records"], strict=True):
                    paths.write_bytes(place, "".join(f"{_as_json(x)}\n" for x in records).encode())
            for notice in stored["notices"] if stored else ():
                progress.give_notice(notice)
            for need, place in zip(source.needs, places, strict=True):
                if (paths.read_bytes(place) or b"").strip():
                    files.append(
                        (need, place.resolve() if isinstance(place, Path) else download(place))
                    )
                    if need.is_guard:
                        rows = kind_of(need.spec).read_rows(files[-1][1], need.spec)
                        general = [f"{row.require('prompt')}" for row in rows]
    inputs = with_files(checked.inputs, files)
    is_even = {file.teacher for file in calibration_files(inputs)} >= inputs.experts.keys()
    return replace(checked, inputs=inputs) if is_even else checked


def _as_json(value: Record | Sequence[object]) -> str:
    # A table's cell may hold a date.
    return json.dumps(value, ensure_ascii=False, default=str)
