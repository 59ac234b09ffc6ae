"""trials.csv: a row for each trial that has ended."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean

from raymerge.files import write_text
from raymerge.searching.front import pareto_front
from raymerge.searching.journal import Trial
from raymerge.tasks.objective import Objective

_COSTS = ("suggest_seconds", "assembly_seconds", "swap_seconds", "scoring_seconds")


def write_trials(
    path: Path,
    trials: Sequence[Trial],
    objective: Objective,
    tasks: Iterable[str],
    hyperparameters: Iterable[str],
) -> None:
    columns = ["trial", "status", "score", "rows", "ended_at", *_COSTS, "engine_id"]
    columns += [*hyperparameters, *(f"score.{task}" for task in tasks), "error"]
    columns += ["objective", "on_front"]
    front = {trial.number for trial in pareto_front(trials)}
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    for trial in trials:
        marks = trial.marks
        writer.writerow(
            {
                "trial": trial.number,
                "status": trial.status,
                "score": objective.mean(marks) if marks else None,
                "rows": sum(map(len, marks.values())),
                "ended_at": round(trial.ended_at or 0, 2),
                **{name: round(trial.costs.get(name, 0), 3) for name in _COSTS},
                "engine_id": trial.engine_id,
                **trial.point,
                **{f"score.{task}": fmean(values) for task, values in marks.items()},
                # Behind a word, so that a spreadsheet never takes the text for a formula.
                "error": trial.error and f"failed: {' '.join(trial.error.split())}",
                "objective": objective.value(marks) if marks else None,
                "on_front": int(trial.number in front),
            }
        )
    write_text(path, text.getvalue())
