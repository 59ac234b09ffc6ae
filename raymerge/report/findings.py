"""What a result says, in the numbers and the words that the report gives."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from raymerge.report.result import Result

#: Standard errors to each side of a 95% interval.
_REACH = 1.96
_MODELS = ("base", "anchor", "unpolished", "merged", "experts")
Tone = Literal["good", "bad", "unsure"]


@dataclass(frozen=True)
class Estimate:
    """In points. A result from before errors were stored has no margin."""

    value: float
    margin: float | None

    @classmethod
    def of(cls, value: float, error: float | None) -> "Estimate":
        return cls(100 * value, None if error is None else 100 * _REACH * error)

    @property
    def ends(self) -> tuple[float, float]:
        return self.value - (self.margin or 0), min(100, self.value + (self.margin or 0))

    @property
    def tone(self) -> Tone:
        """Of a difference."""
        if self.margin is None or abs(self.value) <= self.margin:
            return "unsure"
        return "good" if self.value > 0 else "bad"

    def against(self, other: str) -> str:
        if round(self.value, 1) == 0:
            return f"level with {other}"
        margin = "" if self.margin is None else f" ± {self.margin:.1f}"
        side = "above" if self.value > 0 else "below"
        noise = ", which is within the noise" if margin and self.tone == "unsure" else ""
        return f"{abs(self.value):.1f}{margin} points {side} {other}{noise}"


@dataclass(frozen=True)
class TaskLine:
    name: str
    rows: int
    scores: dict[str, Estimate]
    #: The merged model's, over the task's expert, or over the base if it has none.
    gain: Estimate | None


class Scores:
    """On one split."""

    def __init__(self, result: Result, split: str) -> None:
        self._result, self.split = result, split
        self.models = [name for name in _MODELS if self._part("scores", name)]
        if not result.get("polish", {}).get("kept") and "unpolished" in self.models:
            self.models.remove("unpolished")
        self.rows: dict[str, int] = self._part("scores", "merged").get("rows", {})
        self.means = {name: self._score(name, None) for name in self.models}

    def gain(self, over: str, task: str | None = None) -> Estimate | None:
        """The merged model's. None if the other has no such score."""
        theirs = self._part("scores", over).get("tasks", {})
        if not theirs or (task and task not in theirs):
            return None
        if stored := self._part("gains", over):
            stored = stored["tasks"][task] if task else stored
            return Estimate.of(stored["value"], stored["error"])
        if not task and theirs.keys() != self.rows.keys():
            return None
        return Estimate(self._score("merged", task).value - self._score(over, task).value, None)

    def tasks(self) -> list[TaskLine]:
        """The greatest loss first."""
        lines = [
            TaskLine(
                task,
                rows,
                {
                    model: self._score(model, task)
                    for model in self.models
                    if task in self._part("scores", model)["tasks"]
                },
                self.gain("experts", task) or self.gain("base", task),
            )
            for task, rows in self.rows.items()
        ]
        return sorted(lines, key=lambda line: line.gain.value if line.gain else float("inf"))

    def verdict(self) -> tuple[Tone, str]:
        base, experts = self.gain("base"), self.gain("experts")
        if base and base.tone == "bad":
            return "bad", "No. The merged model is worse than the base."
        if base and base.tone == "unsure":
            return "unsure", "Not shown. These rows can't tell the merged model from the base."
        if not experts or experts.margin is None:
            return "unsure", "This result can't say how far it is from the experts."
        if experts.tone == "bad":
            return "unsure", "In part. The merged model beats the base, and trails the experts."
        if experts.tone == "good":
            return "good", "Yes. The merged model beats the experts."
        return "good", "Yes. The merged model beats the base, and is within noise of the experts."

    def _score(self, model: str, task: str | None) -> Estimate:
        score, error = self._part("scores", model), self._part("errors", model)
        if task:
            return Estimate.of(score["tasks"][task], error.get("tasks", {}).get(task))
        return Estimate.of(score["mean"], error.get("mean"))

    def _part(self, key: str, model: str) -> Mapping[str, Any]:
        return dict(self._result.get(key, {}).get(model, {}).get(self.split, {}))


def time_by_stage(result: Result) -> list[tuple[str, float]]:
    """In the order of the run, with rounds, rungs and each model's scoring taken together."""
    seconds: Counter[str] = Counter()
    for stage, own in result["seconds"].items():
        stage = re.sub(r"^Round .*", "Rounds", stage.split(",")[0])
        stage = re.sub(r"^(?!Experts).* on (validation|test) rows", "Final scores", stage)
        seconds[{"Anchors": "Choosing the anchor"}.get(stage, stage)] += own
    if (rest := result.get("wall_seconds", 0) - seconds.total()) > 0:
        seconds["Between stages"] += rest
    return list(seconds.items())
