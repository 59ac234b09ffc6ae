"""mergekit's search on a CPU: `cma` over its genome and its merge, as mergekit-evolve runs them.

Each candidate is written to disk, and read into an engine that stays up. That is the scorer of
raymerge's own trials, so the two sides differ in their merges and their searches alone.
"""

import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cma
import numpy as np
from mergekit.evo.genome import ModelGenome, ModelGenomeDefinition
from mergekit.merge import run_merge
from mergekit.options import MergeOptions

from raymerge.checkpoints.reading import Checkpoint
from raymerge.cluster.hardware import hardware_for
from raymerge.cluster.pool import ActorPool
from raymerge.cluster.scorers import ScorerSetup
from raymerge.cluster.session import ray_session
from raymerge.grading import Grader, Questionnaire
from raymerge.job_file import JobFile
from raymerge.planning.planner import make_plan
from raymerge.progress import Progress
from raymerge.scorer import Request, Scorer
from raymerge.tasks.objective import Objective

# mergekit-evolve's own.
_FIRST_SIGMA = 1 / 6


@dataclass(frozen=True)
class _Setup:
    scoring: ScorerSetup
    method: str
    scratch: str

    def genome(self) -> Any:
        plan = self.scoring.plan
        models = [str(expert.checkpoint.folder) for expert in plan.experts]
        keys = {"models": models, "base_model": str(plan.base.folder), "merge_method": self.method}
        return ModelGenome(ModelGenomeDefinition.model_validate(keys))

    def merge(self, genotype: np.ndarray, out: str) -> None:
        config = self.genome().genotype_merge_config(genotype)
        # Its genome would round the experts to bfloat16 first, and lose part of their changes.
        config = config.model_copy(update={"dtype": "float32", "out_dtype": "bfloat16"})
        run_merge(config, out, MergeOptions(quiet=True, write_model_card=False, random_seed=0))


class _Evaluator:
    def __init__(self, setup: _Setup) -> None:
        self._setup = setup
        self._scorer: Scorer | None = None

    def call(self, genotype: np.ndarray) -> dict[str, float]:
        plan = self._setup.scoring.plan
        self._scorer = self._scorer or self._setup.scoring.start()
        rows = {task.name: range(len(task.examples["validation"])) for task in plan.tasks}
        asked = Questionnaire("validation", rows)
        with tempfile.TemporaryDirectory(dir=self._setup.scratch) as folder:
            started = time.monotonic()
            self._setup.merge(genotype, folder)
            merging = time.monotonic() - started
            outcome = self._scorer.score(Request(Checkpoint(Path(folder)), asked))
        grader = Grader({task.name: task for task in plan.tasks}, with_closeness=False)
        score = Objective(plan.job).mean(grader.grade(asked, outcome.replies).marks)
        return {"score": score, "merge_seconds": merging, **outcome.costs}


def evolve(file: JobFile, method: str, seconds: float, out: Path) -> list[dict[str, Any]]:
    """Search until the first result after `seconds`, and write the best model. Gives each one."""
    started, progress = time.monotonic(), Progress()
    plan = make_plan(file, "eval")
    found: list[dict[str, Any]] = []
    with (
        tempfile.TemporaryDirectory() as scratch,
        ray_session() as embedded,
        hardware_for(plan, progress, embedded) as (fleet, settings),
    ):
        setup = _Setup(ScorerSetup.of(plan, settings, fleet, layers=[]), method, scratch)
        with ActorPool(_Evaluator, setup, fleet) as pool:
            for candidate in _candidates(setup, pool, plan.job.search.seed):
                found.append(candidate | {"at": time.monotonic() - started})
                progress.say(f"Candidate {len(found)}: {found[-1]}")
                if found[-1]["at"] >= seconds:
                    break
    setup.merge(np.array(max(found, key=lambda own: own["score"])["genotype"]), str(out))
    return found


def _candidates(setup: _Setup, pool: ActorPool, seed: int) -> Iterator[dict[str, Any]]:
    start = setup.genome().initial_genotype().flatten().numpy()
    # To cma, a seed of 0 is the clock.
    strategy = cma.CMAEvolutionStrategy(start, _FIRST_SIGMA, {"seed": seed + 1, "verbose": -9})
    while True:
        genotypes, losses = strategy.ask(), {}
        for index, result in pool.map([(own,) for own in genotypes]):
            losses[index] = -result["score"]
            yield result | {"genotype": genotypes[index].tolist()}
        strategy.tell(genotypes, [losses[index] for index in range(len(genotypes))])
