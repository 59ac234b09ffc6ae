"""The chat suite, with each model's KL from the Instruct model and its replies that loop.

    python -m benchmarks.chat --data DIR --budget 1080     # after `benchmarks.train_kinds chat3`

Each run starts from an empty store, and sees neither test rows nor the prompts of that KL.
"""

import argparse
import math
import tempfile
from pathlib import Path
from typing import Any

import yaml

import raymerge
from benchmarks.general_skill import GeneralSkill, loaded
from benchmarks.no_data import Job, searched
from benchmarks.train_experts import DEFAULT_CACHE, write_rows
from benchmarks.train_kinds import SMOL
from raymerge.report.progress import silence_libraries

ARMS = {
    "default": [],
    "blend-trials": ["polish.first=true"],
    "tuned": ["polish.tune=true"],
    "distillation": ["method={name: weighted-tsv, scale: 1}", "polish=true"],
}


def tested(suite: Job, model: Path, store: Path) -> dict[str, Any]:
    """Return the result of a merge that leaves a model as it is, which scores its experts too."""
    anchor = {"checkpoint": str(model), "scale": 1}
    method = {"name": "bmm", "anchor": anchor, "ridge": math.inf, "statistics": "data-free"}
    keys = {"rows.validation": 1, "resources.workers": 1, "store": str(store)}
    with tempfile.TemporaryDirectory() as folder:
        return raymerge.merge(suite | {"method": method}, Path(folder, "run"), overrides=keys)


def figures(result: dict[str, Any], model: str) -> list[str]:
    """Return each task's test score, the mean, its share, its recovery and the loops."""
    scores = {name: each["test"] for name, each in result["scores"].items()}
    mean, experts, base = (scores[name]["mean"] for name in (model, "experts", "base"))
    points = (f"{100 * score:.1f}" for score in (*scores[model]["tasks"].values(), mean))
    shares = (f"{(mean - floor) / (experts - floor):.1%}" for floor in (0, base))
    loops = sum(task[model]["loop"] for task in result["replies"]["endings"].values())
    return [*points, *shares, str(loops)]


def main() -> None:
    parser = argparse.ArgumentParser(description="Merge a chat model and two fine-tunes.")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=["default"])
    parser.add_argument("--budget", type=int, default=2400, metavar="SECONDS")
    options = parser.parse_args()
    silence_libraries()
    suite = yaml.safe_load((options.cache / "chat3.yaml").read_text())
    folder, general = options.cache / "chat", GeneralSkill(options.data)
    tasks = [task | {"test": None} for task in suite["tasks"]]
    tasks[0]["calibration"] = write_rows(folder / "prompts.jsonl", general.other_rows)

    def show(*cells: object) -> None:
        print(f"| {' | '.join(map(str, cells))} |", flush=True)

    names = (task["name"] for task in tasks)
    show("Model", "Seconds", *names, "Mean", "Share", "Recovery", "Loops", "KL")
    for arm in options.arms:
        out, keys = folder / f"{arm}-{options.budget}", [*ARMS[arm], "resources.workers=1"]
        seconds = searched(suite | {"tasks": tasks, "budget": options.budget}, out, keys)
        result = tested(suite, out / "model", folder / "store")
        divergence = general.divergence(loaded(out / "model"))
        show(arm, f"{seconds:.0f}", *figures(result, "merged"), divergence)
    show("Experts", "", *figures(result, "experts"), 0)
    show("Base", "", *figures(result, "base"), general.divergence(loaded(SMOL)))


if __name__ == "__main__":
    main()
