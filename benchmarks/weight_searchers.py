"""Our searcher against CMA-ES, on a weight for each expert of task arithmetic.

    python -m benchmarks.weight_searchers text8 --generations 8 --trials 40 \\
        --set rows.validation=128 search.first_rung=8

That is mergekit-evolve's genome, with its first point and step size. Both sides merge and score
a candidate with the same code, so that they differ only in how they search.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any
from unittest import mock

import cma

import raymerge
from benchmarks.ablation import scores_on_test, without_test_rows
from benchmarks.train_experts import DEFAULT_CACHE, SUITES
from raymerge.config.job_file import load_job, parse_overrides
from raymerge.evaluation.row_metrics import row_count
from raymerge.methods.assembly.candidate import Candidate
from raymerge.pipeline.context import Context
from raymerge.pipeline.setting_up import open_run
from raymerge.pipeline.solver import stages_of
from raymerge.report.progress import Progress
from raymerge.searching.journal import Journal
from raymerge.solvers.plain.solver import WeightParams
from raymerge.storage.output.folder import JOURNAL

Keys = dict[str, Any]
_METHOD, _FIRST_SIGMA = "task-arithmetic", 1 / 6


def evolve(job: Path, generations: int, keys: Keys, out: Path) -> tuple[float, int]:
    """Write the best candidate, and return its validation score and the rows scored in all."""
    file, found = load_job(job, keys | {"method": _METHOD}), dict[str, float]()
    with open_run(file, "search", out / "search", Progress(), "local") as (context, _):
        plan, state = context.plan, context.first_state()
        for stage in takewhile(lambda x: x.id != "anchor_choice", stages_of(plan)):
            state = stage.run(context, state)
        names, anchor = [expert.name for expert in plan.experts], next(iter(plan.anchors))
        # To cma, a seed of 0 is the clock.
        options = {"seed": plan.job.search.seed + 1, "verbose": -9}
        strategy = cma.CMAEvolutionStrategy([1 / len(names)] * len(names), _FIRST_SIGMA, options)
        for _ in range(generations):
            genotypes, builder = strategy.ask(), context.preparation.anchors[anchor]
            texts = [json.dumps(dict(zip(names, abs(x).tolist(), strict=True))) for x in genotypes]
            asked = [(Candidate(anchor, 1, WeightParams(x, builder)), "validation") for x in texts]
            rows = context.evaluator(state).together("CMA-ES", asked)  # type: ignore[arg-type]
            scores = [state.objective.mean(each) for each in rows.values()]
            strategy.tell(genotypes, [-score for score in scores])
            found.update(zip(texts, scores, strict=True))
    best = max(found, key=found.__getitem__)
    method = {"name": _METHOD, "scale": 1, "weights": json.loads(best)}
    raymerge.merge(job, out, overrides=keys | {"method": method})
    return found[best], len(found) * row_count(next(iter(rows.values())))


def search(job: Path, trials: int, keys: Keys, out: Path) -> tuple[float, int]:
    """Count every row that is scored: the choice of a scale's, the finalists' and the experts'."""
    keys = keys | {"method": _METHOD, "search.trials": trials, "search.blocks": 1}
    with mock.patch.object(Context, "_note_pace") as noted:
        result = raymerge.search(job, out, overrides=keys)
    others = sum(len(x) for call in noted.call_args_list for x in call.args[0].asked.rows.values())
    rows = others + sum(row_count(trial.row_scores) for trial in Journal(out / JOURNAL).ended)
    return result["scores"]["merged"]["validation"]["mean"], rows


def main() -> None:
    parser = argparse.ArgumentParser(description="Search the experts' weights in two ways.")
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--generations", type=int, required=True, help="of CMA-ES")
    parser.add_argument("--trials", type=int, required=True, help="of our searcher")
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", dest="overrides")
    options = parser.parse_args()
    if not (job := options.cache / f"{options.suite}.yaml").is_file():
        parser.error(f"{job} is missing. Run benchmarks.train_experts first.")
    untested = without_test_rows(job)
    arms: dict[str, Callable[[Keys, Path], tuple[float, int]]] = {
        "Ours": partial(search, job, options.trials),
        "CMA-ES": partial(evolve, job, options.generations),
    }
    print("| Searcher | Rows scored | Seconds | Validation | Test |")
    for name, arm in arms.items():
        with tempfile.TemporaryDirectory(dir=options.cache) as folder:
            keys = parse_overrides([*options.overrides, *untested, f"store={folder}/store"])
            started, out = time.monotonic(), Path(folder, "run")
            validation, rows = arm(keys, out)
            seconds, test = time.monotonic() - started, scores_on_test(job, out / "model", [])
        scores = f"{100 * validation:.2f} | {100 * test['mean']:.2f}"
        print(f"| {name} | {rows:,} | {seconds:.0f} | {scores} |", flush=True)


if __name__ == "__main__":
    main()
