"""report.html, from what a run's folder holds. The run may still be going."""

from collections.abc import Mapping
from functools import partial
from importlib import resources

import jinja2

from raymerge.config.units import duration
from raymerge.errors import RaymergeError
from raymerge.report.charts import Axis
from raymerge.report.findings import (
    NEAR,
    Estimate,
    by_loss,
    experts_at_zero,
    exported_method,
    provided_rows,
    sampled_models,
    scored_splits,
    tasks_without,
    time_by_stage,
)
from raymerge.report.history import SearchHistory
from raymerge.report.importance import MIN_TRIALS, influences
from raymerge.report.replies import Changes, read_changes
from raymerge.report.result import Result, read_result
from raymerge.searching.journal import Journal
from raymerge.storage.output.folder import JOURNAL, REPLIES, REPORT
from raymerge.storage.paths import read_bytes, write_bytes
from raymerge.storage.remote.bucket import StoragePath


def write_report(out: StoragePath) -> StoragePath:
    journal = Journal(out / JOURNAL)
    if journal.header is None:
        raise RaymergeError(f"{out} holds no run. Give the --out of a search or a merge.")
    table = (read_bytes(out / "trials.csv") or b"").decode(errors="replace")
    try:
        history = SearchHistory.of(journal, table)
    except (KeyError, TypeError, ValueError):
        raise RaymergeError(
            f"{out / 'trials.csv'} has been changed. Run the search again, which rewrites it."
        ) from None
    page = render(out.name, read_result(out), journal, history, read_changes(out / REPLIES))
    write_bytes(out / REPORT, page.encode(errors="replace"))
    return out / REPORT


def render(
    name: str,
    result: Result | None,
    journal: Journal,
    history: SearchHistory,
    changes: Mapping[str, Changes] | None = None,
) -> str:
    is_search = bool(journal.header and journal.header["command"] == "search")
    pages = jinja2.Environment(
        loader=jinja2.FunctionLoader(_template),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters["duration"] = lambda seconds: duration(seconds).replace(" ", "\N{NO-BREAK SPACE}")
    return pages.get_template("report.html").render(
        name=name,
        result=result,
        splits=scored_splits(result) if result else [],
        experts_at_zero=experts_at_zero(result) if result else [],
        history=history if is_search else None,
        influences=influences(journal.ended),
        min_trials=MIN_TRIALS,
        stages=time_by_stage(result) if result else [],
        method=result and exported_method(result),
        provided_rows=provided_rows,
        sampled_models=sampled_models,
        tasks_without=partial(tasks_without, result or {}),
        changes=changes if result else None,
        by_loss=by_loss,
        near=NEAR,
        Axis=Axis,
        Estimate=Estimate,
    )


def _template(name: str) -> str:
    return (resources.files(__package__) / "templates" / name).read_text(encoding="utf-8")
