"""The default method, its parts and its rivals on one suite: the tables of docs/benchmarks.md.

    python -m benchmarks.ablation text8 --arms default paper --seeds 0 1 2

Runs that have finished are read, not run again. Wall time leaves out the scoring of test rows.
"""

import argparse
import json
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import raymerge
from benchmarks.joint_training import train_jointly
from benchmarks.train_experts import DEFAULT_CACHE, SUITES, WITH_ANSWERS
from raymerge.config.job_file import load_job, parse_overrides
from raymerge.models.checkpoint import Checkpoint
from raymerge.pipeline.planning.planner import make_plan
from raymerge.report.result import Result
from raymerge.runtime.session import ray_session

_SOLVE_ONLY = {"search.trials": 1, "polish": False}


@dataclass(frozen=True)
class Arm:
    keys: dict[str, Any] = field(default_factory=dict)
    #: A timed arm starts from an empty store on seed 0. The others reuse what is there.
    timed: bool = True
    #: One-sided BMM has no expert write the answers, so its Grams would miss their tokens.
    reads_answers: bool = False


ARMS = {
    "default": Arm(),
    "low-rank-polish": Arm({"polish.rank": 16, "search.trials": 1}, timed=False),
    "no-search": Arm(_SOLVE_ONLY, timed=False),
    "one-round": Arm({**_SOLVE_ONLY, "method.rounds": 1}),
    "compact": Arm({**_SOLVE_ONLY, "method.moments": "compact"}, timed=False),
    # On the 8-task suite, these take a fifth less than the default's time, and a third more.
    "short-distillation": Arm({"method": "tsv", "polish.steps": 335}),
    "distillation": Arm({"method": "tsv", "polish.steps": 480}),
    "paper": Arm({"preset": "paper"}, reads_answers=True),
    "bmm": Arm({"method": "bmm"}, timed=False, reads_answers=True),
}
JOINT = "joint-training"


def forget_all_but_test_replies(store: Path) -> None:
    """Those aren't timed. Of a classifier's replies, they alone have no probabilities."""
    for kind in store.glob("v*/*"):
        if kind.name != "replies":
            shutil.rmtree(kind)
    for path in store.glob("v*/replies/*"):
        predictions = [
            prediction for each in json.loads(path.read_text()).values() for prediction in each
        ]
        if any(probabilities for _, probabilities, *_ in predictions):
            path.unlink()


def run_arm(job: Path, out: Path, arm: Arm, keys: dict[str, Any]) -> Result:
    is_timed = arm.timed and keys["search.seed"] == 0 and not out.exists()
    if is_timed:
        forget_all_but_test_replies(keys["store"])
    if arm.reads_answers and job.with_suffix(WITH_ANSWERS).exists():
        job = job.with_suffix(WITH_ANSWERS)
    started = time.monotonic()
    result = raymerge.search(job, out, overrides=arm.keys | keys | {"resources.keep_rounds": True})
    testing = sum(spent for stage, spent in result["seconds"].items() if "test rows" in stage)
    return result | {"wall": time.monotonic() - started - testing if is_timed else None}


def run_joint_training(job: Path, out: Path, keys: dict[str, Any]) -> Result:
    """From the anchor, on the validation rows: the only labelled rows that a merge is given."""
    start = run_arm(job, out / "anchor", Arm({"method": "tsv"}), keys)
    started = time.monotonic()
    plan = make_plan(load_job(job, keys), "eval")
    train_jointly(plan, Checkpoint(out / "anchor" / "model"), out / "model")
    wall = start["wall"] and start["wall"] + time.monotonic() - started
    scored = raymerge.evaluate(job, out / "model", overrides=keys | {"rows.validation": 1})
    trained = {"test": scored["scores"]["model"]["test"], "validation": {}}
    return {"scores": start["scores"] | {"merged": trained}, "wall": wall}


def read_results(runs: Path) -> dict[str, list[Result]]:
    """By arm, in the order of the seeds."""
    found = {name: sorted(runs.glob(f"{name}-[0-9].json")) for name in (*ARMS, JOINT)}
    return {name: [json.loads(p.read_text()) for p in each] for name, each in found.items() if each}


def mean_score(results: list[Result], model: str, split: str = "test") -> float:
    return 100 * fmean(result["scores"][model][split]["mean"] for result in results)


def print_table(results: dict[str, list[Result]]) -> None:
    print("| Arm | Model | Test | Share of the experts' | By seed | Validation | Seconds |")
    for name, found in results.items():
        for model, scores in found[0]["scores"].items():
            test = mean_score(found, model)
            cells = (
                f"{test:.2f}",
                f"{test / mean_score(found, 'experts'):.1%}",
                ", ".join(f"{mean_score([result], model):.2f}" for result in found),
                f"{mean_score(found, model, 'validation'):.2f}" if scores["validation"] else "",
                f"{found[0]['wall']:.0f}" if model == "merged" and found[0]["wall"] else "",
            )
            print(f"| {name} | {model} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description="Run the default, its parts and its rivals.")
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    parser.add_argument("--arms", nargs="*", choices=[*ARMS, JOINT], default=[*ARMS, JOINT])
    parser.add_argument("--seeds", nargs="+", type=int, choices=range(10), default=[0])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", dest="overrides")
    options = parser.parse_args()
    job, runs = options.cache / f"{options.suite}.yaml", options.cache / "ablation" / options.suite
    if not job.is_file():
        parser.error(f"{job} is missing. Run benchmarks.train_experts first.")
    shared = {"store": runs / "store", **parse_overrides(options.overrides)}
    for name in options.arms:
        for seed in options.seeds:
            out, keys = runs / f"{name}-{seed}", shared | {"search.seed": seed}
            if not (record := out.with_suffix(".json")).exists():
                # Started here, so that its start is in no arm's time.
                with ray_session():
                    result = (
                        run_joint_training(job, out, keys)
                        if name == JOINT
                        else run_arm(job, out, ARMS[name], keys)
                    )
                record.write_text(json.dumps(result))
    print_table(read_results(runs))


if __name__ == "__main__":
    main()
