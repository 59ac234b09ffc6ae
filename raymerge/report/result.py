"""result.json, and the table of scores that ends a command."""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from rich.table import Table
from rich.text import Text

from raymerge.config.tasks import Split
from raymerge.errors import RaymergeError
from raymerge.evaluation.objective import Objective
from raymerge.evaluation.row_metrics import row_count
from raymerge.methods.space import Space
from raymerge.report.uncertainty import gain
from raymerge.searching.journal import Journal
from raymerge.searching.selection import Choice
from raymerge.storage.paths import read_bytes, write_bytes
from raymerge.storage.remote.bucket import StoragePath

RESULT_FORMAT = 1
Result = dict[str, Any]
_POLISH_SIDES = ("unpolished", "polished")


def write_result(path: StoragePath, result: Result) -> None:
    write_bytes(path, (json.dumps(result, indent=2, ensure_ascii=False) + "\n").encode())


def read_result(out: StoragePath) -> Result | None:
    if (content := read_bytes(path := out / "result.json")) is None:
        return None
    try:
        result = dict(json.loads(content))
        version = result["format"]
    except (KeyError, TypeError, ValueError):
        raise RaymergeError(f"{path} is damaged. Run its command again, to rewrite it.") from None
    if version != RESULT_FORMAT:
        raise RaymergeError(
            f"{path} has format {version}, and this release reads format {RESULT_FORMAT}. "
            "Upgrade raymerge."
        )
    return result


def search_summary(journal: Journal, winner: Choice, space: Space, objective: Objective) -> Result:
    trials = journal.ended
    costs: Counter[str] = Counter()
    for trial in trials:
        costs.update(trial.costs)
    # The first trial has the job's own settings, and may have been stopped short of some rows.
    first = journal.trials[0].row_scores if 0 in journal.trials else {}
    on_its_rows = {task: winner.row_scores[task][: len(scores)] for task, scores in first.items()}
    return {
        "gain": gain(on_its_rows, first, objective),
        "winner": winner.trial.number if winner.trial else _untried(winner),
        "at_bounds": space.at_bounds(winner.trial.point) if winner.trial else [],
        "trials": len(trials),
        "statuses": dict(Counter(trial.status for trial in trials)),
        "rows_scored": sum(row_count(trial.row_scores) for trial in trials),
        "engines_started": len({trial.engine_id for trial in trials} - {None}),
        "seconds": journal.search_seconds,
        "costs": dict(costs),
    }


def _untried(winner: Choice) -> str:
    return "solution" if winner.candidate.change else "anchor"


def sampled_rows(scores: Mapping[str, Result]) -> dict[str, int]:
    """Count the test rows of each model that was scored on fewer than the merge was."""
    counts = {
        name: sum(each["test"].get("rows", {}).values())
        for name, each in scores.items()
        if name != "experts" and each.get("test")
    }
    return {name: count for name, count in counts.items() if count < counts.get("merged", 0)}


def score_table(scores: Mapping[str, Result], split: Split) -> Table | None:
    """Build a table of scores in percent, with a row for each task and a column for each model."""
    columns = {
        model: by_split[split]
        for model, by_split in scores.items()
        # One of the two sides of the polish is the merged model again.
        if by_split.get(split) and (model not in _POLISH_SIDES or by_split != scores["merged"])
    }
    if not columns:
        return None
    table, sampled = (
        Table(f"{split} rows", box=None),
        sampled_rows(scores) if split == "test" else {},
    )
    for heading in columns:
        table.add_column(heading + "*" * (heading in sampled), justify="right")
    for task in dict.fromkeys(task for column in columns.values() for task in column["tasks"]):
        cells = [column["tasks"].get(task) for column in columns.values()]
        table.add_row(Text(task), *("" if cell is None else f"{100 * cell:.1f}" for cell in cells))
    table.add_row(
        "mean", *(f"{100 * column['mean']:.1f}" for column in columns.values()), style="bold"
    )
    return table
