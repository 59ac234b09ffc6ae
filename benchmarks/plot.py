"""Test score against wall time, from the runs of benchmarks.ablation.

python -m benchmarks.plot text8 docs/score-against-time.svg
"""

import argparse
from pathlib import Path
from statistics import fmean

import matplotlib
from matplotlib.figure import Figure

from benchmarks.ablation import JOINT, OTHER, Record, read_records
from benchmarks.train_experts import DEFAULT_CACHE, SUITES

LABELS = {
    "default": "raymerge",
    "distillation": "Distillation from TSV",
    "anchor": "TSV",
    JOINT: "Joint training",
    "paper": "BMM, the paper's protocol",
    OTHER: "raymerge 0.1.0",
}


def points(records: list[Record]) -> list[tuple[float, float]]:
    """Return each budget's seconds and score, as means over its seeds."""
    budgets = {each["budget"] for each in records}
    groups = ([each for each in records if each["budget"] == budget] for budget in budgets)
    return sorted(
        (fmean(x["seconds"] for x in group), 100 * fmean(x["test"]["mean"] for x in group))
        for group in groups
    )


def draw(experts: float, records: list[Record]) -> Figure:
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.axhline(100 * experts, color="grey", ls="--", label="Experts")
    for (name, label), marker in zip(LABELS.items(), "oDv^Ps", strict=True):
        if found := points([each for each in records if each["arm"] == name]):
            axes.plot(*zip(*found, strict=True), marker=marker, label=label)
    axes.set(xlim=(0, None), xlabel="Wall time in seconds", ylabel="Mean test accuracy")
    axes.grid(alpha=0.25)
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize="small")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description="Plot test score against wall time.")
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    options = parser.parse_args()
    if not (runs := options.cache / "ablation" / options.suite).is_dir():
        parser.error("Run benchmarks.ablation first.")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "raymerge"}):
        draw(*read_records(runs)).savefig(options.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
