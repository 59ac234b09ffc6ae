"""The append-only record of a run. All else about a search is rebuilt from it."""

import json
from dataclasses import dataclass, field
from typing import Any

from raymerge.errors import RaymergeError
from raymerge.evaluation.row_metrics import RowMetrics, join_row_metrics
from raymerge.storage.output.appending import append_at, read_whole
from raymerge.storage.remote.bucket import StoragePath
from raymerge.tasks.metrics.metric import RowScores

#: The second added `chose`, and its trials may follow the polish.
JOURNAL_FORMAT = 2
Record = dict[str, Any]


@dataclass
class Trial:
    number: int
    point: dict[str, float]
    #: running, completed, stopped (by ASHA) or failed.
    status: str = "running"
    #: The scores on the rows that each rung added.
    rungs: list[RowMetrics] = field(default_factory=list)
    costs: dict[str, float] = field(default_factory=dict)
    engine_id: str | None = None
    ended_at: float | None = None
    error: str | None = None

    @property
    def row_metrics(self) -> RowMetrics:
        return join_row_metrics(self.rungs)

    @property
    def row_scores(self) -> RowScores:
        return self.row_metrics.row_scores


def row_metrics_in(record: Record) -> RowMetrics:
    return RowMetrics(record["marks"], record["closeness"])


class Journal:
    def __init__(self, path: StoragePath) -> None:
        self.path = path
        self.header: Record | None = None
        self.anchor: Record | None = None
        self.trials: dict[int, Trial] = {}
        #: What a budget has chosen since the run began.
        self.choices: Record = {}
        self.search_seconds = 0.0
        self.test_scorings = 0
        #: Each rung's trial, and the rungs that it had then reached, in the order of their results.
        self.reports: list[tuple[Trial, int]] = []
        content = read_whole(path)
        # A machine that loses its power may keep a write's length, and not all of its content.
        if b"\0" in content[(last_line := content.rfind(b"\n", 0, -1) + 1) :]:
            content = content[:last_line]
        # A line with no end is a write that was cut short, and is dropped at the next append.
        self._whole_bytes = content.rfind(b"\n") + 1
        for number, line in enumerate(content[: self._whole_bytes].splitlines(), start=1):
            try:
                self._apply(json.loads(line))
            except (ValueError, KeyError, TypeError):
                raise RaymergeError(
                    f"{path}:{number}: this record is damaged. Delete it and the lines after it "
                    "to resume from there."
                ) from None

    @property
    def ended(self) -> list[Trial]:
        return [trial for trial in self.trials.values() if trial.status != "running"]

    @property
    def polished_steps(self) -> int | None:
        """The steps of the polish that the scored trials changed, or None if it isn't recorded."""
        return self.choices.get("polished_steps") if self.reports else None

    def append(self, event: str, **fields: Any) -> None:
        line = (json.dumps({"event": event, **fields}, separators=(",", ":")) + "\n").encode()
        append_at(self.path, self._whole_bytes, line)
        self._whole_bytes += len(line)
        self._apply(json.loads(line))

    def _apply(self, record: Record) -> None:
        match record["event"]:
            case "started":
                if record["format"] not in (1, JOURNAL_FORMAT):
                    raise RaymergeError(
                        f"{self.path} has format {record['format']}, and this release reads "
                        f"format {JOURNAL_FORMAT}. Upgrade raymerge."
                    )
                self.choices, self.reports = {}, []
                self.header, self.anchor, self.trials, self.search_seconds = record, None, {}, 0.0
            case "chose":
                self.choices |= record["choices"]
            case "anchor":
                self.anchor = record
            case "suggested":
                self.trials[record["trial"]] = Trial(
                    record["trial"], record["point"], costs={"suggest_seconds": record["seconds"]}
                )
            case "rung":
                trial = self.trials[record["trial"]]
                trial.rungs.append(row_metrics_in(record))
                self.reports.append((trial, len(trial.rungs)))
                trial.engine_id = record["engine_id"]
                for name, cost in record["costs"].items():
                    trial.costs[name] = trial.costs.get(name, 0) + cost
            case "ended":
                trial = self.trials[record["trial"]]
                trial.status, trial.ended_at = record["status"], record["at"]
                trial.error = record.get("error")
            case "tested":
                self.test_scorings += 1
            case unknown:
                raise ValueError(unknown)
        self.search_seconds = record.get("at", self.search_seconds)
