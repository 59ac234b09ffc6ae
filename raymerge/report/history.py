"""The history of a search, from its trials so far."""

import csv
import io
from collections import Counter
from dataclasses import dataclass

from raymerge.evaluation.row_metrics import row_count
from raymerge.searching.journal import Journal


@dataclass(frozen=True)
class Ending:
    trial: int
    seconds: float
    #: In points.
    objective: float


@dataclass(frozen=True)
class SearchHistory:
    statuses: Counter[str]
    #: Of the trials that were scored on all rows. No other's objective compares with theirs.
    completed: list[Ending]
    #: The anchor's objective in points, once it is chosen.
    anchor: float | None
    seconds: float
    rows_scored: int
    #: Those that the stopped trials didn't reach, and about how long a worker would take on them.
    rows_saved: int
    seconds_saved: float

    @classmethod
    def of(cls, journal: Journal, trials_csv: str) -> "SearchHistory":
        """Read the history. The table gives the objective, which needs the job to compute."""
        completed = [
            Ending(int(row["trial"]), float(row["ended_at"]), 100 * float(row["objective"]))
            for row in csv.DictReader(io.StringIO(trials_csv))
            if row["status"] == "completed"
        ]
        anchor, ended = journal.anchor or {}, journal.ended
        whole = row_count(anchor.get("marks", {}))
        rows = [row_count(trial.row_scores) for trial in ended]
        saved = sum(whole - n for t, n in zip(ended, rows, strict=True) if t.status == "stopped")
        scoring = sum(trial.costs.get("scoring_seconds", 0) for trial in ended)
        return cls(
            Counter(trial.status for trial in ended),
            sorted(completed, key=lambda ending: ending.seconds),
            100 * anchor["objective"] if anchor else None,
            journal.search_seconds,
            sum(rows),
            saved,
            scoring * saved / max(sum(rows), 1),
        )

    def records(self) -> list[Ending]:
        """List the trials that were the best when they ended."""
        best: list[Ending] = []
        for ending in self.completed:
            if not best or ending.objective > best[-1].objective:
                best.append(ending)
        return best
