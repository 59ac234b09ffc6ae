"""What a result says, in the numbers and the words that the report gives."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from raymerge.report.result import Result, sampled_rows
from raymerge.report.uncertainty import STANDARD_ERRORS

#: A model is as good as its experts only if the whole interval lies within these points of them.
NEAR = 2.0
_FEW_ITEMS = 10
_MODELS = ("base", "anchor", "unpolished", "merged", "adapter", "experts")
Tone = Literal["good", "bad", "unsure"]


@dataclass(frozen=True)
class Estimate:
    """In points."""

    value: float
    margin: float

    @classmethod
    def of(cls, value: float, error: float) -> "Estimate":
        return cls(100 * value, 100 * STANDARD_ERRORS * error)

    @property
    def ends(self) -> tuple[float, float]:
        return self.value - self.margin, min(100, self.value + self.margin)

    @property
    def tone(self) -> Tone:
        """Whether this difference is good, bad or within the noise."""
        if abs(self.value) <= self.margin:
            return "unsure"
        return "good" if self.value > 0 else "bad"

    @property
    def worst_loss(self) -> float:
        """The greatest loss that this difference's interval allows."""
        return self.margin - self.value

    def against(self, other: str) -> str:
        if round(self.value, 1) == 0:
            return f"level with {other}, to within {self.margin:.1f} points"
        side = "above" if self.value > 0 else "below"
        noise = ", which is within the noise" if self.tone == "unsure" else ""
        return f"{abs(self.value):.1f} ± {self.margin:.1f} points {side} {other}{noise}"


@dataclass(frozen=True)
class TaskLine:
    name: str
    rows: int
    scores: dict[str, Estimate]
    #: The merged model's, over the task's expert, or over the base if it has none.
    gain: Estimate | None
    recovery: float | None


class Scores:
    """On one split."""

    def __init__(self, result: Result, split: str) -> None:
        self._result, self.split = result, split
        self.models = [name for name in _MODELS if self._part("scores", name)]
        if not result.get("polish", {}).get("kept") and "unpolished" in self.models:
            self.models.remove("unpolished")
        self.rows: dict[str, int] = self._part("scores", "merged").get("rows", {})
        self.sampled = sampled_rows(result["scores"]) if split == "test" else {}
        self.means = {name: self._score(name, None) for name in self.models}

    def gain(self, over: str, task: str | None = None) -> Estimate | None:
        """Return the merged model's gain over another, or None if that has no such score."""
        theirs = self._part("scores", over).get("tasks", {})
        if not theirs or (task and task not in theirs):
            return None
        stored = self._part("gains", over)
        stored = stored["tasks"][task] if task else stored
        return Estimate.of(stored["value"], stored["error"])

    @property
    def is_flattered(self) -> bool:
        """Whether the model was chosen on these rows."""
        return self.split == "validation" and bool(self._result.keys() & {"search", "polish"})

    def tasks(self) -> list[TaskLine]:
        """List the tasks, with the greatest loss first."""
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
                self._recovery.get("tasks", {}).get(task),
            )
            for task, rows in self.rows.items()
        ]
        return sorted(lines, key=lambda line: line.gain.value if line.gain else float("inf"))

    def verdict(self) -> tuple[Tone, str]:
        base, experts = self.gain("base"), self.gain("experts")
        if self._result["method"] == "base" and self._result.get("has_mean_base"):
            return "unsure", "In part. Nothing beat the experts' plain average, so it is the model."
        if self._result["method"] == "base":
            return "bad", "No. The base beat every merge on validation rows, so it is the model."
        if self.is_flattered and self.rows.keys() <= self._result.get("agreement", {}).keys():
            return "unsure", (
                "Not shown, since no rows have labels. The figures are agreement with each "
                "task's own model, and not accuracy."
            )
        if base and base.tone == "bad":
            return "bad", "No. The merged model is worse than the base."
        if not base or base.tone == "unsure":
            return "unsure", "Not shown. These rows can't tell the merged model from the base."
        if self.is_flattered:
            return (
                "unsure",
                "Not shown. The model was chosen on these rows, and there are no others.",
            )
        if not experts:
            return "unsure", "In part. The merged model beats the base, and no expert was scored."
        if failed := experts_at_zero(self._result):
            return "unsure", (
                f"In part. The merged model beats the base, but the expert of {', '.join(failed)} "
                "scores 0, so there is no standard to hold it to."
            )
        if experts.tone == "bad":
            return "unsure", "In part. The merged model beats the base, and trails the experts."
        if experts.worst_loss > NEAR:
            return "unsure", (
                "In part. The merged model beats the base, but may be as much as "
                f"{experts.worst_loss:.1f} points below the experts."
            )
        if experts.tone == "good":
            claim = "The merged model beats the experts' mean"
        else:
            claim = f"The merged model beats the base, and is within {NEAR:g} points of the experts"
        if self._result["objective"]["broken_floors"]:
            return "unsure", f"In part. {claim}, but it breaks a floor."
        return "good", f"Yes. {claim}."

    def figures(self) -> str:
        """Give the merged model's score, and how it stands against the base and the experts."""
        mean, rows = self.means["merged"].value, sum(self.rows.values())
        gains = {x: self.gain(x) for x in ("base", "experts") if x != self._result["method"]}
        against = (f"It is {gain.against(f'the {name}')}." for name, gain in gains.items() if gain)
        sentences = [f"It scores {mean:.1f} on {rows:,} {self.split} rows.", *against]
        recovery, behind = self._recovery.get("mean"), gains["experts"]
        if recovery is not None and behind and (experts := self.means["experts"].value) > 0:
            share = 1 + behind.value / experts
            sentences.append(
                f"That is {share:.1%} of the experts' score, and recovers {recovery:.1%} of their "
                "lead over the base."
            )
        return " ".join(sentences)

    @property
    def _recovery(self) -> Mapping[str, Any]:
        return dict(self._result.get("recovery", {}).get(self.split, {}))

    def _score(self, model: str, task: str | None) -> Estimate:
        score, error = self._part("scores", model), self._part("errors", model)
        if task:
            return Estimate.of(score["tasks"][task], error["tasks"][task])
        return Estimate.of(score["mean"], error["mean"])

    def _part(self, key: str, model: str) -> Mapping[str, Any]:
        return dict(self._result[key].get(model, {}).get(self.split, {}))


def scored_splits(result: Result) -> list[Scores]:
    """List the splits that have rows. The first is the one that the verdict rests on."""
    return [x for split in ("test", "validation") if (x := Scores(result, split)).rows]


def sampled_models(result: Result) -> str:
    """Return the footnote of the models that were scored on a sample, if there are any."""
    if not (fewer := sampled_rows(result["scores"])):
        return ""
    whole = sum(result["scores"]["merged"]["test"]["rows"].values())
    return f"* Scored on a sample of {min(fewer.values()):,} of the {whole:,} test rows."


def experts_at_zero(result: Result) -> list[str]:
    """Name the tasks on which their own experts got nothing right, on either split."""
    splits = result["scores"].get("experts", {}).values()
    scores = (item for split in splits for item in split.get("tasks", {}).items())
    return list(dict.fromkeys(task for task, score in scores if score <= 0))


def tasks_without(result: Result, split: str) -> list[str]:
    """Name the tasks that have no such rows. That none has test rows is said elsewhere."""
    scores = result["scores"]["merged"]
    names = [
        *result.get("tasks", []),
        *(x for score in scores.values() for x in score.get("tasks", [])),
    ]
    scored, standing_in = scores.get(split, {}).get("tasks", {}), result.get("agreement", {})
    covered = {*scored, *standing_in, *(standing_in.values() if split == "validation" else ())}
    lacking = [name for name in dict.fromkeys(names) if name not in covered]
    return lacking if scored or split == "validation" else []


def provided_rows(result: Result) -> str:
    """Say which tasks have calibration rows that the user didn't give them."""
    sentences = {
        "written": "A model wrote calibration prompts for {}.",
        "pooled": "The pool gave rows to {}.",
    }
    given = result.get("provided_rows", {}).items()
    tasks = {key: [task for task, keys in given if key in keys] for key in sentences}
    return " ".join(
        sentences[key].format(", ".join(names)) for key, names in tasks.items() if names
    )


def exported_method(result: Result) -> str:
    """Name the exported model's method. The first release stored the searched one."""
    is_anchor = result.get("search", {}).get("winner") == "anchor"
    return str(result["anchor" if is_anchor and result["anchor"] != "checkpoint" else "method"])


def time_by_stage(result: Result) -> list[tuple[str, float]]:
    """List each stage's seconds in the order of the run. The first release timed only its bars."""
    by_id = result.get("stage_seconds", {})
    titled = {stage.replace("_", " ").capitalize(): spent for stage, spent in by_id.items()}
    seconds = Counter(titled or result["seconds"])
    if (rest := result["wall_seconds"] - seconds.total()) > 0:
        seconds["Between stages"] += rest
    return list(seconds.items())


def by_loss(classes: Mapping[str, Mapping[str, float]], reference: str) -> list[str]:
    """Order classes by their fall in recall, which counts for less where they have few items."""

    def change(name: str) -> float:
        count = classes[name]["count"]
        return (classes[name]["merged"] - classes[name][reference]) * count / (count + _FEW_ITEMS)

    return sorted(classes, key=change)
