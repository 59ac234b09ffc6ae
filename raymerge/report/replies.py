"""replies.jsonl: what each model answered to each row, and the counts that follow from that."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from raymerge.config.tasks import Split
from raymerge.errors import RaymergeError
from raymerge.evaluation.grading import Grader
from raymerge.storage.files import replacing
from raymerge.storage.paths import read_bytes
from raymerge.storage.remote.bucket import StoragePath
from raymerge.tasks.example import Example, Prediction
from raymerge.tasks.scorers.scorer import before_stop
from raymerge.tasks.task import Task

REPLIES_FORMAT = 1
#: By model, task and row.
Given = Mapping[str, Mapping[str, Mapping[int, Prediction]]]
Line = dict[str, Any]
# A graded reply has to fall by this much to count as gone wrong.
_MIN_LOSS = 0.25
_ROWS_SHOWN = 20


def write_replies(path: Path, grader: Grader, split: Split, given: Given) -> None:
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8", errors="replace") as file:
        for task in given["merged"]:
            for line in _lines(grader, grader.tasks[task], split, given):
                file.write(json.dumps(line, ensure_ascii=False, default=str) + "\n")


def reply_counts(grader: Grader, split: Split, given: Given) -> dict[str, Any]:
    """Return result.json's `replies`: by task and model, the endings or each class's recall."""
    endings, recalls = defaultdict[str, Line](dict), defaultdict[str, Line](dict)
    for model, by_task in given.items():
        for name, predictions in by_task.items():
            task = grader.tasks[name]
            if written := _written(task, split, predictions):
                counts = Counter(sample.ending for sample in written)
                endings[name][model] = {
                    "replies": len(written), "cut": counts["cut"], "loop": counts["loop"],
                    "mean_tokens": fmean(sample.length for sample in written),
                }  # fmt: skip
            found = defaultdict(list)
            for row, prediction in predictions.items():
                example = grader.example(task, split, row)
                for label, is_found in task.kind.recalled(task, example, prediction.answer):
                    found[label].append(is_found)
            for label, hits in sorted(found.items()):
                recalls[name].setdefault(label, {"count": len(hits)})[model] = fmean(hits)
    return {"split": split, "endings": dict(endings), "recall": dict(recalls)}


@dataclass(frozen=True)
class Changes:
    """A task's rows on which the merged model differs from its expert, or else from the base."""

    reference: str
    lost: int
    gained: int
    #: Those that lost most.
    shown: list[Line]


def read_changes(path: StoragePath) -> dict[str, Changes]:
    by_task = defaultdict(list)
    try:
        for line in map(json.loads, (read_bytes(path) or b"").splitlines()):
            if line["format"] != REPLIES_FORMAT:
                raise RaymergeError(f"{path} has format {line['format']}. Upgrade raymerge.")
            by_task[line["task"]].append(line)
        return {task: _changes(lines) for task, lines in by_task.items()}
    except (KeyError, TypeError, ValueError):
        raise RaymergeError(f"{path} is damaged. Run its command again, to rewrite it.") from None


def _changes(lines: list[Line]) -> Changes:
    reference = "experts" if "experts" in lines[0]["models"] else "base"

    def loss(line: Line) -> float:
        return float(line["models"][reference]["score"] - line["models"]["merged"]["score"])

    lost = sorted((line for line in lines if loss(line) >= _MIN_LOSS), key=loss, reverse=True)
    gained = sum(loss(line) <= -_MIN_LOSS for line in lines)
    return Changes(reference, len(lost), gained, lost[:_ROWS_SHOWN])


def _written(task: Task, split: Split, predictions: Mapping[int, Prediction]) -> list[Prediction]:
    rows = task.examples[split]
    wrote = (x for row, x in predictions.items() if not rows[row].loglikelihood_requests)
    return [sample for each in wrote for sample in each.samples] if task.kind.generates else []


def _lines(grader: Grader, task: Task, split: Split, given: Given) -> Iterator[Line]:
    models = {model: by_task[task.name] for model, by_task in given.items() if task.name in by_task}
    scores = {
        model: dict(zip(rows, grader.correctness(task.name, split, rows), strict=True))
        for model, rows in models.items()
    }
    for row in sorted(models["merged"]):
        example = grader.example(task, split, row)
        answer = example.answer
        yield {
            "format": REPLIES_FORMAT,
            "task": task.name,
            "split": split,
            "input": example.text,
            "expected": None if answer is None else task.kind.describe(task, example, answer),
            "models": {
                model: {"score": scores[model][row], **_replies(task, example, rows[row].samples)}
                for model, rows in models.items()
                if row in rows
            },
        }


def _replies(task: Task, example: Example, samples: Iterable[Prediction]) -> Line:
    def reply(sample: Prediction) -> Line:
        if sample.loglikelihoods:
            return {"reply": [total for total, _ in sample.loglikelihoods]}
        answer = task.kind.describe(task, example, before_stop(sample.answer, task.stop))
        more = {"reasoning": sample.reasoning, "tokens": sample.length, "ending": sample.ending}
        return {"reply": answer} | {key: value for key, value in more.items() if value}

    first, *others = map(reply, samples)
    return first | {"other_samples": others} if others else first
