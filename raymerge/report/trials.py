"""trials.csv: a row for each trial that has ended."""

import csv
import io
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import fmean

from raymerge.evaluation.objective import Objective
from raymerge.evaluation.row_metrics import of_tasks, row_count
from raymerge.searching.front import pareto_front
from raymerge.searching.journal import Trial
from raymerge.storage.files import write_text

_COSTS = ("suggest_seconds", "assembly_seconds", "swap_seconds", "scoring_seconds")
_IDLE_TO_BUSY = 30


class Refresher:
    """Rewrites a file after each change, but takes only a small share of the time for that."""

    def __init__(self, write: Callable[[], None]) -> None:
        self._write, self._is_stale, self._not_before = write, False, 0.0

    def note_change(self) -> None:
        self._is_stale = True
        self.refresh_if_due()

    def refresh_if_due(self) -> None:
        if self._is_stale and time.monotonic() >= self._not_before:
            self.refresh()

    def refresh(self) -> None:
        started = time.monotonic()
        self._write()
        self._is_stale = False
        self._not_before = started + _IDLE_TO_BUSY * (time.monotonic() - started)


def write_trials(
    path: Path,
    trials: Sequence[Trial],
    objective: Objective,
    tasks: Iterable[str],
    hyperparameters: Iterable[str],
) -> None:
    columns = ["trial", "status", "score", "rows", "ended_at", *_COSTS, "engine_id"]
    columns += [*hyperparameters, *(f"score.{task}" for task in tasks), "error"]
    columns += ["objective", "on_front", "training_seconds"]
    front = {trial.number for trial in pareto_front(trials)}
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    for trial in trials:
        row_scores = trial.row_scores
        writer.writerow(
            {
                "trial": trial.number,
                "status": trial.status,
                "score": objective.mean(row_scores) if row_scores else None,
                "rows": row_count(row_scores),
                "ended_at": round(trial.ended_at or 0, 2),
                **{name: round(trial.costs.get(name, 0), 3) for name in _COSTS},
                "engine_id": trial.engine_id,
                **trial.point,
                **{f"score.{task}": fmean(values) for task, values in of_tasks(row_scores).items()},
                # Behind a word, so that a spreadsheet never takes the text for a formula.
                "error": trial.error and f"failed: {' '.join(trial.error.split())}",
                "objective": objective.value(row_scores) if row_scores else None,
                "on_front": int(trial.number in front),
                "training_seconds": round(trial.costs.get("training_seconds", 0), 3),
            }
        )
    write_text(path, text.getvalue())
