"""Our methods against FusionBench's and mergekit's: weight by weight, and in processor time.

    python -m benchmarks.peers --data DIR --fusion-bench PYTHON --mergekit PYTHON

Each side runs on one thread, in one process, with its imports done. The peers' results are kept.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import load_file

from benchmarks.peers.cases import CASES, FUSION_BENCH, MERGEKIT, Case
from benchmarks.peers.checkpoints import TEMPLATES, make_checkpoints
from benchmarks.staging import run_until
from benchmarks.train_experts import DEFAULT_CACHE
from raymerge.config.job_file import load_job
from raymerge.models.device import DeviceSettings
from raymerge.pipeline.planning.planner import make_plan
from raymerge.report.progress import silence_libraries
from raymerge.storage.store.artifacts import digest

Weights = dict[str, torch.Tensor]
CPU = torch.device("cpu")
_SCRIPTS = {FUSION_BENCH: "run_fusion_bench.py", MERGEKIT: "run_mergekit.py"}


def job_of(case: Case, folder: Path, store: str) -> dict[str, Any]:
    classes = json.loads((folder / "experts.json").read_text())
    experts = {name: {"checkpoint": str(folder / "experts" / name)} for name in classes}
    base = folder / ("clip" if case.rows else "tower")
    job = {"base": str(base), "experts": experts, "method": case.ours, "store": store}
    tasks = [
        {"name": name, "expert": name, "kind": "image-classification", "classes": each}
        | {"templates": TEMPLATES, "calibration": str(folder / f"rows-{case.rows}" / name)}
        for name, each in classes.items()
    ]
    return job | ({"tasks": tasks, "rows": {"calibration": case.rows}} if case.rows else {})


def our_merge(job: dict[str, Any]) -> Weights:
    """Compute all that `raymerge merge` does, from the check to the export."""
    plan = make_plan(load_job(job), "merge")
    context, state = run_until(
        plan, "solution_layers", DeviceSettings("transformers", "float32", False)
    )
    positions, merged = range(len(plan.layout.layers)), state.winner.candidate
    weights = (item for at in positions for item in context.layer_weights(merged, at).items())
    return {f"vision_model.{name.removeprefix('vision_model.')}": each for name, each in weights}


def run_ours(case: Case, folder: Path) -> tuple[Weights, float]:
    unsigned = mock.patch("torch.randint", lambda _, shape, **__: torch.ones(shape))
    with tempfile.TemporaryDirectory() as store, unsigned if case.unsigned else nullcontext():
        started = time.process_time()
        return our_merge(job_of(case, folder, store)), time.process_time() - started


def run_theirs(case: Case, folder: Path, python: Path) -> tuple[Weights, float]:
    out = folder / "merges" / f"{digest(case.theirs, case.options)}.safetensors"
    if not (record := out.with_suffix(".seconds")).exists():
        out.parent.mkdir(exist_ok=True)
        script = Path(__file__).with_name(_SCRIPTS[case.peer])
        arguments = [folder, case.theirs, json.dumps(case.options), str(case.rows), out]
        offline = os.environ | {"HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1", "PYTHONPATH": ""}
        ran = subprocess.run(
            [python, script, *map(str, arguments)],
            capture_output=True, text=True, env=offline, cwd=out.parent,
        )  # fmt: skip
        if ran.returncode:
            raise SystemExit(f"{case.peer} failed on {case.label}:\n{ran.stderr[-2000:]}")
        record.write_text(ran.stdout.split()[-1])
    return load_file(out), float(record.read_text())


def differences(ours: Weights, theirs: Weights, base: Weights) -> list[str]:
    """As shares of the peer's change to the base: for linear weights, and for the other tensors."""
    linear = [key for key in base if key.endswith(("proj.weight", "fc1.weight", "fc2.weight"))]
    cells = []
    for keys in (linear, base.keys() - linear):
        gap, change = (
            float(torch.cat([(theirs[key] - other[key]).flatten() for key in keys]).norm())
            for other in (ours, base)
        )
        cells.append(f"{gap / change:.1g}" if change else "theirs unchanged")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare each method with its peers'.")
    parser.add_argument("--data", type=Path, required=True, help="holds images/")
    parser.add_argument("--fusion-bench", type=Path, required=True, metavar="PYTHON")
    parser.add_argument("--mergekit", type=Path, required=True, metavar="PYTHON")
    parser.add_argument("--cache", type=Path, default=DEFAULT_CACHE)
    parser.add_argument("--methods", nargs="+", help="only these of ours")
    options = parser.parse_args()
    silence_libraries()
    torch.set_num_threads(1)
    folder = options.cache.resolve() / "peers"
    if not (folder / "experts.json").exists():
        make_checkpoints(options.data, folder)
    pythons = {FUSION_BENCH: options.fusion_bench.absolute(), MERGEKIT: options.mergekit.absolute()}
    base = load_file(folder / "tower" / "model.safetensors")
    del base["visual_projection.weight"]
    run_ours(CASES[0], folder)
    print("| Method | Peer | Linear weights | Other tensors | Ours, s | Theirs, s | Speed |")
    for case in CASES:
        if case.ours["name"] in (options.methods or [case.ours["name"]]):
            theirs, their_time = run_theirs(case, folder, pythons[case.peer])
            ours, our_time = run_ours(case, folder)
            times = f"{our_time:.2f}", f"{their_time:.2f}", f"{their_time / our_time:.1f}×"
            cells = case.label, case.peer, *differences(ours, theirs, base), *times
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
