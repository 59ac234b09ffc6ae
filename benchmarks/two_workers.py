"""Two one-core workers against one, in the rounds, the polish and the final scores.

    python -m benchmarks.two_workers

Two cores seldom do twice the work of one, so the ceiling is measured too: two runs of one worker
each, side by side.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import torch
from safetensors.torch import load_file

from raymerge.cli.doctor.random_llama import RandomLlama
from raymerge.report.progress import silence_libraries

_STAGES = ("rounds", "polish", "scores")
_ROWS = {"calibration": 128, "validation": 16, "test": 384}
_LLAMA = RandomLlama(256, 896, 4, 2048, torch.float32, _ROWS, 4, experts=3, prompt_words=64)


def merges(job: Path, names: list[str], flags: list[str]) -> dict[str, float]:
    """Run merges side by side, and return their mean seconds by stage."""
    command = [sys.executable, "-m", "raymerge", "merge", job.name, *flags]
    runs = [
        subprocess.Popen(
            [*command, f"--out={name}", f"--set=store={name}-store"],
            cwd=job.parent,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        for name in names
    ]
    if any(run.wait() for run in runs):
        sys.exit((job.parent / names[0] / "run.log").read_text())
    results = [json.loads((job.parent / name / "result.json").read_text()) for name in names]
    return {stage: fmean(each["stage_seconds"][stage] for each in results) for stage in _STAGES}


def weights(model: Path) -> torch.Tensor:
    return torch.cat([x.flatten() for x in load_file(model / "model.safetensors").values()])


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare two workers with one.")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", dest="overrides")
    flags = [f"--set={each}" for each in parser.parse_args().overrides]
    silence_libraries()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        keys = {
            "method": {"name": "two-sided", "rounds": 2, "anchor": "average"},
            "polish": {"steps": 16, "keep": "always"},
            "engine": "transformers",
            "precision": "float32",
            "resources": {"workers": 1, "cpus": 1},
        }
        (job := folder / "job.yaml").write_text(json.dumps(_LLAMA.generation_job(folder) | keys))
        one = merges(job, ["one"], flags)
        apart = merges(job, ["left", "right"], flags)
        two = merges(job, ["two"], [*flags, "--set=resources.workers=2"])
        for stage in _STAGES:
            gain, ceiling = one[stage] / two[stage], 2 * one[stage] / apart[stage]
            print(
                f"{stage}: {one[stage]:.1f} s on one and {two[stage]:.1f} s on two. "
                f"{gain:.2f}×, which is {gain / ceiling:.0%} of the ceiling of {ceiling:.2f}×."
            )
        ours, theirs, base = (weights(folder / x) for x in ("two/model", "one/model", "base"))
        print(f"The models differ by {(ours - theirs).norm() / (theirs - base).norm():.1e}.")


if __name__ == "__main__":
    main()
