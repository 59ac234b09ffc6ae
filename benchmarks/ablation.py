"""The default method, its parts and its rivals on one suite, each as a whole command.

    python -m benchmarks.ablation text8 --arms default --seeds 0 1 2
    python -m benchmarks.ablation text8 --arms default distillation --budgets 110 220 660

Each run starts from an empty store and is given no test rows. Its model is scored afterwards.
Runs that have finished are read, not run again.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from typing import Any

import yaml

import raymerge
from benchmarks import train_kinds
from benchmarks.joint_training import train_jointly
from benchmarks.train_experts import DEFAULT_CACHE, SUITES, WITH_ANSWERS
from raymerge.config.job_file import load_job, parse_overrides
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.pipeline.planning.planner import make_plan

Record = dict[str, Any]
JOINT, OTHER = "joint-training", "other"
_BEST_START = "method={name: weighted-tsv, scale: 1}"
ARMS = {
    "default": [],
    "anchor": ["method={name: tsv, scale: 1}"],
    "tsv": ["method=tsv"],
    "unpolished": ["polish=false"],
    "low-rank-polish": ["polish.rank=64"],
    "tuned": ["polish.tune=true"],
    "distillation": [_BEST_START, "polish=true"],
    **{
        f"distillation-at-{factor}": [_BEST_START, f"polish.rate_factor={factor}"]
        for factor in ("0.5", "1", "2")
    },
    "paper": ["preset=paper"],
    "bmm": ["method=bmm"],
    JOINT: ["method=tsv"],
    OTHER: [],
}
# One-sided BMM has no expert write the answers, so its Grams would miss their tokens.
_READS_ANSWERS = ("paper", "bmm")


def without_test_rows(job: Path) -> list[str]:
    return [f"tasks.{x['name']}.test=null" for x in yaml.safe_load(job.read_text())["tasks"]]


def search(job: Path, out: Path, keys: list[str], checkout: Path) -> None:
    # `python -m` takes the package from the folder that it runs in.
    command = [sys.executable, "-m", "raymerge", "search", str(job), f"--out={out}"]
    subprocess.run(
        [*command, *(f"--set={x}" for x in keys)], cwd=checkout, check=True, stdout=sys.stderr
    )


def run_arm(name: str, job: Path, out: Path, keys: list[str], checkout: Path) -> float:
    """Return the seconds from the command's start to its end."""
    if name in _READS_ANSWERS and job.with_suffix(WITH_ANSWERS).exists():
        job = job.with_suffix(WITH_ANSWERS)
    with tempfile.TemporaryDirectory(dir=out.parent) as store:
        started = time.monotonic()
        search(job, out, [*ARMS[name], *keys, *without_test_rows(job), f"store={store}"], checkout)
    if name == JOINT:
        plan = make_plan(load_job(job, parse_overrides(keys)), "eval")
        train_jointly(plan, Checkpoint((out / "model").rename(out / "anchor")), out / "model")
    return time.monotonic() - started


def scores_on_test(job: Path, model: Path | str, keys: list[str]) -> dict[str, Any]:
    # One worker, so that it has all the cores.
    overrides = parse_overrides([*keys, "rows.validation=1", "resources.workers=1"])
    return dict(raymerge.evaluate(job, model, overrides=overrides)["scores"]["model"]["test"])


def score_references(job: Path, keys: list[str]) -> Record:
    """Return the test scores of the experts, and of the base under their heads."""
    with tempfile.TemporaryDirectory() as folder:
        unmerged = [*keys, "method={name: task-arithmetic, scale: 0}", "rows.validation=1"]
        overrides = parse_overrides([*unmerged, "resources.workers=1", f"store={folder}/store"])
        scores = raymerge.merge(job, Path(folder, "run"), overrides=overrides)["scores"]
    return {name: scores[name]["test"] for name in ("experts", "base")}


def read_records(runs: Path) -> tuple[float, list[Record]]:
    """Return the experts' mean test score, and the runs."""
    experts = json.loads((runs / "references.json").read_text())["experts"]["mean"]
    return experts, [json.loads(path.read_text()) for path in sorted(runs.glob("*-[0-9].json"))]


def main() -> None:
    parser = argparse.ArgumentParser(description="Run the default, its parts and its rivals.")
    parser.add_argument("suite", choices=[*SUITES, *train_kinds.SUITES])
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    parser.add_argument("--arms", nargs="*", choices=ARMS, default=["default"])
    parser.add_argument("--budgets", nargs="+", type=int, default=[0], metavar="SECONDS")
    parser.add_argument("--seeds", nargs="+", type=int, choices=range(10), default=[0])
    parser.add_argument("--against", type=Path, help=f"The checkout that the arm `{OTHER}` runs.")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", dest="overrides")
    options = parser.parse_args()
    job, runs = options.cache / f"{options.suite}.yaml", options.cache / "ablation" / options.suite
    if not job.is_file():
        parser.error(f"{job} is missing. Train the suite's experts first.")
    if OTHER in options.arms and not options.against:
        parser.error(f"The arm `{OTHER}` needs --against.")
    runs.mkdir(parents=True, exist_ok=True)
    for name, budget, seed in product(options.arms, options.budgets, options.seeds):
        if not (file := (out := runs / f"{name}-{budget}-{seed}").with_suffix(".json")).exists():
            keys = [
                *options.overrides,
                f"search.seed={seed}",
                *[f"budget={budget}s"] * bool(budget),
            ]
            checkout = options.against if name == OTHER else Path(__file__).parent.parent
            record = {"arm": name, "budget": budget, "seed": seed}
            record["seconds"] = run_arm(name, job, out, keys, checkout)
            record["test"] = scores_on_test(job, out / "model", options.overrides)
            file.write_text(json.dumps(record))
    if not (file := runs / "references.json").exists():
        file.write_text(json.dumps(score_references(job, options.overrides)))
    (experts, records), base = read_records(runs), json.loads(file.read_text())["base"]["mean"]
    print("| Arm | Budget | Seed | Seconds | Test | Share of the experts' | Recovery |")
    for each in records:
        test, cells = each["test"]["mean"], (each["arm"], each["budget"] or "", each["seed"])
        shares = (f"{(test - floor) / (experts - floor):.1%}" for floor in (0, base))
        row = (*cells, f"{each['seconds']:.0f}", f"{100 * test:.2f}", *shares)
        print(f"| {' | '.join(map(str, row))} |")


if __name__ == "__main__":
    main()
