"""Test score against wall time, from the timed runs of benchmarks.ablation.

python -m benchmarks.plot text8 docs/score-against-time.svg
"""

import argparse
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.ablation import JOINT, mean_score, read_results
from benchmarks.train_experts import DEFAULT_CACHE, SUITES
from raymerge.report.result import Result

RIVALS = {
    "distillation": "Distillation from the anchor",
    JOINT: "Joint training",
    "paper": "BMM, the paper's protocol",
}


def default_stages(results: dict[str, list[Result]]) -> dict[str, tuple[float, float]]:
    """Seconds and score where the default could have ended. Each leaves out the later stages."""
    default, first = results["default"][0], results["one-round"][0]

    def without(*later: str) -> float:
        stages = default["seconds"].items()
        spent = (s for name, s in stages if name.startswith(later) and "test rows" not in name)
        return float(default["wall"] - sum(spent))

    unsearched = ("Polish", "Trials", "Finalists")
    return {
        "Anchor": (without(*unsearched, "Round"), mean_score([default], "anchor")),
        "1 round": (first["wall"], mean_score([first], "merged")),
        "8 rounds": (without(*unsearched), mean_score(results["no-search"][:1], "merged")),
        "Search": (without("Polish"), mean_score([default], "unpolished")),
        "Polish": (default["wall"], mean_score([default], "merged")),
    }


def draw(results: dict[str, list[Result]]) -> Figure:
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.axhline(mean_score(results["default"], "experts"), color="grey", ls="--", label="Experts")
    stages = default_stages(results)
    axes.plot(*zip(*stages.values(), strict=True), "o-", color="black", label="The default")
    for name, point in stages.items():
        axes.annotate(name, point, xytext=(-5, 5), textcoords="offset points", ha="right")
    for (name, label), scorer in zip(RIVALS.items(), "D^P", strict=True):
        if found := results.get(name):
            axes.plot(found[0]["wall"], mean_score(found[:1], "merged"), scorer, ms=8, label=label)
    axes.set(xscale="log", xlabel="Wall time in seconds", ylabel="Mean test accuracy")
    ticks = [50, 100, 200, 500, 1000, 2000]
    axes.set_xticks(ticks, labels=list(map(str, ticks)))
    axes.minorticks_off()
    axes.grid(alpha=0.25)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize="small")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description="Plot test score against wall time.")
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    options = parser.parse_args()
    results = read_results(options.cache / "ablation" / options.suite)
    if missing := {"default", "one-round", "no-search"} - results.keys():
        parser.error(f"Run benchmarks.ablation with --arms {' '.join(sorted(missing))} first.")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "raymerge"}):
        draw(results).savefig(options.picture, metadata={"Date": None})
    for name, (seconds, score) in default_stages(results).items():
        print(f"{name}: {score:.2f} at {seconds:.0f} s")


if __name__ == "__main__":
    main()
