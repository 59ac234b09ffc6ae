"""mergekit's search on a CPU: `cma` over its genome and its merge, as mergekit-evolve runs them.

Each candidate is written to disk, and read into an engine that stays up. That is the scorer of
raymerge's own trials, so the two sides differ in their merges and their searches alone.
"""

import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import cma
import numpy as np
from mergekit.evo.genome import ModelGenome, ModelGenomeDefinition
from mergekit.merge import run_merge
from mergekit.options import MergeOptions

from raymerge.config.job_file import JobFile
from raymerge.evaluation.grading import EvalRequest, Grader, ScoreRequest
from raymerge.evaluation.objective import Objective
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.pipeline.planning.planner import make_plan
from raymerge.pipeline.setting_up import open_workers
from raymerge.report.progress import Progress
from raymerge.runtime.executor import Executor
from raymerge.runtime.worker import Work, Worker
from raymerge.tasks.plan import Plan

# mergekit-evolve's own.
_FIRST_SIGMA = 1 / 6


@dataclass(frozen=True)
class _Setup:
    plan: Plan
    method: str
    scratch: str

    def genome(self) -> Any:
        plan = self.plan
        models = [str(expert.checkpoint.folder) for expert in plan.experts]
        keys = {"models": models, "base_model": str(plan.base.folder), "merge_method": self.method}
        return ModelGenome(ModelGenomeDefinition.model_validate(keys))

    def merge(self, genotype: np.ndarray, out: str) -> None:
        config = self.genome().genotype_merge_config(genotype)
        # Its genome would round the experts to bfloat16 first, and lose part of their changes.
        config = config.model_copy(update={"dtype": "float32", "out_dtype": "bfloat16"})
        run_merge(config, out, MergeOptions(quiet=True, write_model_card=False, random_seed=0))


def _evaluate(setup: _Setup, worker: Worker, genotype: np.ndarray) -> dict[str, float]:
    plan = worker.plan
    rows = {task.name: range(len(task.examples["validation"])) for task in plan.tasks}
    asked = EvalRequest("validation", rows)
    with tempfile.TemporaryDirectory(dir=setup.scratch) as folder:
        started = time.monotonic()
        setup.merge(genotype, folder)
        merging = time.monotonic() - started
        outcome = worker.score(ScoreRequest(Checkpoint(Path(folder)), asked))
    grader = Grader({task.name: task for task in plan.tasks}, with_proxy_score=False)
    score = Objective(plan.job).mean(grader.grade(asked, outcome.predictions).row_scores)
    return {"score": score, "merge_seconds": merging, **outcome.costs}


def evolve(file: JobFile, method: str, seconds: float, out: Path) -> list[dict[str, Any]]:
    """Search until the first result after `seconds`, write the best model, and return them all."""
    started, plan = time.monotonic(), make_plan(file, "eval")
    found: list[dict[str, Any]] = []
    with (
        tempfile.TemporaryDirectory() as scratch,
        open_workers(plan, Progress(), "local") as bench,
    ):
        setup = _Setup(plan, method, scratch)
        for candidate in _candidates(setup, bench.executor, plan.job.search.seed):
            found.append(candidate | {"at": time.monotonic() - started})
            print(f"Candidate {len(found)}: {found[-1]}", file=sys.stderr)
            if found[-1]["at"] >= seconds:
                break
    setup.merge(np.array(max(found, key=lambda each: each["score"])["genotype"]), str(out))
    return found


def _candidates(setup: _Setup, executor: Executor, seed: int) -> Iterator[dict[str, Any]]:
    start = setup.genome().initial_genotype().flatten().numpy()
    # To cma, a seed of 0 is the clock.
    strategy = cma.CMAEvolutionStrategy(start, _FIRST_SIGMA, {"seed": seed + 1, "verbose": -9})
    while True:
        genotypes, losses = strategy.ask(), {}
        for index, result in executor.map(partial(_evaluate, setup), genotypes, Work.ENGINE):
            losses[index] = -result["score"]
            yield result | {"genotype": genotypes[index].tolist()}
        strategy.tell(genotypes, [losses[index] for index in range(len(genotypes))])
