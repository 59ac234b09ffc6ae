"""The wall time of whole commands, from an empty store, beside mergekit and another checkout.

    python -m benchmarks.whole_commands merge [--against CHECKOUT]
    python -m benchmarks.whole_commands search JOB [--against CHECKOUT] [--set KEY=VALUE…]

`merge` is task arithmetic on three random bfloat16 experts of 1 GB. The sides take turns.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.train_experts import DEFAULT_CACHE

_HERE = Path(__file__).parent.parent
_EXPERTS, _SCALE = ("first", "second", "third"), 0.3
_WEIGHTS = "model*.safetensors"
#: A command that lacks only its output folder, and the folder to run it in.
Side = tuple[list[str], Path]


@torch.no_grad()
def write_merge(folder: Path) -> None:
    """Write the checkpoints, our job and mergekit's, unless they are there."""
    if (folder / "job.yaml").exists():
        return
    config = LlamaConfig(
        vocab_size=32000, hidden_size=2048, intermediate_size=5632, num_hidden_layers=8,
        num_attention_heads=32, num_key_value_heads=16,
    )  # fmt: skip
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name in ("base", *_EXPERTS):
        model.save_pretrained(folder / name)
        for weight in model.parameters():
            weight.add_(torch.empty(weight.shape).uniform_(-0.003, 0.003))
    experts, base = {name: str(folder / name) for name in _EXPERTS}, str(folder / "base")
    models = [{"model": path, "parameters": {"weight": _SCALE}} for path in experts.values()]
    theirs = {"merge_method": "task_arithmetic", "base_model": base, "models": models}
    (folder / "mergekit.yaml").write_text(yaml.safe_dump(theirs | {"dtype": "bfloat16"}))
    ours = {
        "base": base,
        "experts": experts,
        "method": {"name": "task-arithmetic", "scale": _SCALE},
    }
    (folder / "job.yaml").write_text(yaml.safe_dump(ours))


def run_once(command: list[str], folder: Path) -> tuple[float, float]:
    """Return its seconds, and the norm of the model that it wrote, to show that the sides agree."""
    with tempfile.TemporaryDirectory(dir=DEFAULT_CACHE) as scratch:
        variables = {"RAYMERGE_STORE": f"{scratch}/store", "HF_HUB_OFFLINE": "1"}
        started = time.perf_counter()
        subprocess.run(
            [*command, f"{scratch}/out"],
            cwd=folder, env=os.environ | variables, check=True, capture_output=True,
        )  # fmt: skip
        seconds = time.perf_counter() - started
        # mergekit's model is the folder itself.
        files = [x for name in ("out", "out/model") for x in Path(scratch, name).glob(_WEIGHTS)]
        squares = (x.float().square().sum() for file in files for x in load_file(file).values())
        return seconds, float(sum(squares)) ** 0.5


def main() -> None:
    parser = argparse.ArgumentParser(description="Time whole commands, taking turns.")
    parser.add_argument("command", choices=("merge", "search"))
    parser.add_argument("job", type=Path, nargs="?")
    parser.add_argument("--against", type=Path, help="Another checkout of raymerge.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", dest="overrides")
    options = parser.parse_args()
    sides: dict[str, Side] = {}
    DEFAULT_CACHE.mkdir(parents=True, exist_ok=True)
    if (job := options.job) is None:
        write_merge(folder := DEFAULT_CACHE / "three-experts")
        job, theirs = folder / "job.yaml", str(folder / "mergekit.yaml")
        sides["mergekit-yaml"] = [sys.executable, "-m", "mergekit.scripts.run_yaml", theirs], folder
    flags = [f"--set={each}" for each in options.overrides]
    ours = [sys.executable, "-m", "raymerge", options.command, str(job.resolve()), *flags, "--out"]
    # `python -m` takes the package from the folder that it runs in.
    sides |= {"raymerge": (ours, _HERE)} | (
        {"the other": (ours, options.against)} if options.against else {}
    )
    runs = [{name: run_once(*side) for name, side in sides.items()} for _ in range(options.repeats)]
    for name in sides:
        seconds = [turn[name][0] for turn in runs]
        each = ", ".join(f"{spent:.1f}" for spent in seconds)
        print(f"{name}: {median(seconds):.1f} s ({each}). Norm {runs[0][name][1]:.4f}.")


if __name__ == "__main__":
    main()
