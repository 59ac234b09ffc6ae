"""A search whose evaluation only waits. All else is the product's: Tune, searcher and journal."""

import random
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from raymerge.config.job import Job
from raymerge.config.method import parse_method
from raymerge.evaluation.grading import Grader, ScoreRequest
from raymerge.evaluation.objective import Objective
from raymerge.methods.assembly.candidate import Candidate
from raymerge.runtime.executor import Executor
from raymerge.runtime.executors import open_executor
from raymerge.runtime.problem import Problem
from raymerge.runtime.sizing import Workers
from raymerge.runtime.worker import Outcome, Work
from raymerge.searching.rungs import rung_rows
from raymerge.solvers.bmm.solver import BmmSpace
from raymerge.tasks.example import Example, Prediction
from raymerge.tasks.task import Task

_DEPTH, _BEST_SCALE = 6, 1.2


@dataclass
class WaitingWorker:
    """Stands for both a worker and its set-up. Scales near 1.2 score the best."""

    seconds_a_rung: float
    engine: str = ""
    leaves_process_clean = rereads_layers = True

    def start(self, earlier: object = None) -> "WaitingWorker":
        self.engine = uuid.uuid4().hex[:8]
        return self

    def prepare(self, work: Work, layers: Any, threads: int) -> None:
        self.layers = layers

    def get_ready_for_trials(self) -> None:
        pass

    def close(self) -> None:
        pass

    def score(self, request: ScoreRequest) -> Outcome:
        started, model = time.monotonic(), request.model
        time.sleep(self.seconds_a_rung)
        change: Any = isinstance(model, Candidate) and model.change
        skill = 0.9 - fmean(abs(x - _BEST_SCALE) for block in change.scale for x in block)
        rng = random.Random(repr(change))
        predictions = {
            task: [Prediction(str(rng.random() < skill)) for _ in rows]
            for task, rows in request.asked.rows.items()
        }
        return Outcome(predictions, {"scoring_seconds": time.monotonic() - started}, self.engine)


def waiting_problem(tasks: int = 8, rows: int = 512, **search: Any) -> Problem:
    specs = [{"name": f"task-{number}", "kind": "generation"} for number in range(tasks)]
    job = Job.model_validate({"base": "none", "tasks": specs, "method": "bmm", "search": search})
    examples = [Example({}, "True")] * rows
    by_name = {
        task.name: Task(task, None, None, {"validation": examples}, ()) for task in job.tasks
    }
    rungs = rung_rows(dict.fromkeys(by_name, rows), job.search)
    space, anchor = (
        BmmSpace(job.model_copy(update={"method": parse_method("bmm")}), False, _DEPTH),
        Candidate("tsv", 1.0),
    )
    return Problem(job.search, space, anchor, rungs, Grader(by_name, False), Objective(job))


@contextmanager
def serving(worker: Any, count: int, folder: Path) -> Iterator[Executor]:
    """Yield an executor whose workers are copies of `worker`."""
    with (
        open_executor(
            Job.model_validate({"base": "none", "store": folder}), None, True
        ) as executor,
        executor.serving(worker, Workers(count, 1, 0)),
    ):
        yield executor
