"""A search whose evaluation only waits. All else is the product's: Tune, searcher and journal."""

import random
import time
import uuid
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from raymerge.assembly.candidate import Candidate
from raymerge.cluster.trial_actor import Problem
from raymerge.grading import Grader
from raymerge.job import Job
from raymerge.scorer import Outcome, Request
from raymerge.searching.rungs import rung_rows
from raymerge.searching.space import BmmSpace
from raymerge.tasks.example import Example, Reply
from raymerge.tasks.objective import Objective
from raymerge.tasks.task import Task

_DEPTH, _BEST_SCALE = 6, 1.2


@dataclass
class WaitingScorer:
    """It stands for both a worker's set-up and its scorer. Scales near 1.2 score the best."""

    seconds_a_rung: float
    engine: str = ""

    def start(self) -> "WaitingScorer":
        self.engine = uuid.uuid4().hex[:8]
        return self

    def score(self, request: Request) -> Outcome:
        started, model = time.monotonic(), request.model
        time.sleep(self.seconds_a_rung)
        change: Any = isinstance(model, Candidate) and model.change
        skill = 0.9 - fmean(abs(x - _BEST_SCALE) for block in change.scale for x in block)
        rng = random.Random(repr(change))
        replies = {
            task: [Reply(str(rng.random() < skill)) for _ in rows]
            for task, rows in request.asked.rows.items()
        }
        return Outcome(replies, {"scoring_seconds": time.monotonic() - started}, self.engine)


def waiting_problem(scorer: Any, tasks: int = 8, rows: int = 512, **search: Any) -> Problem:
    specs = [{"name": f"task-{number}", "kind": "generation"} for number in range(tasks)]
    job = Job.model_validate({"base": "none", "tasks": specs, "method": "bmm", "search": search})
    examples = [Example({}, "True")] * rows
    by_name = {own.name: Task(own, None, None, {"validation": examples}, ()) for own in job.tasks}
    rungs = rung_rows(dict.fromkeys(by_name, rows), job.search)
    space, anchor = BmmSpace(job, False, _DEPTH), Candidate("tsv", 1.0)
    return Problem(scorer, job.search, space, anchor, rungs, Grader(by_name, False), Objective(job))
