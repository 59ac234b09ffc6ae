"""Imported mergekit configurations against mergekit's own models, on a tiny random Llama.

    python -m benchmarks.peers.imports [FILE …]      # with mergekit installed

With FILEs, it only counts those that import.
"""

import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import yaml
from safetensors.torch import load_file

import raymerge
from raymerge.cli.doctor.random_llama import SMALL
from raymerge.cli.first_job import write_first_job
from raymerge.cli.mergekit import import_mergekit
from raymerge.report.logs import quiet_console

_VARIED = [
    {"filter": "self_attn", "value": [0, 0.5, 0.3, 1]},
    {"filter": "mlp", "value": [1, 0.2]},
    {"value": 0.4},
]
_OWN: list[dict[str, Any]] = [
    {"weight": _VARIED, "density": [0.9, 0.3], "gamma": 0.05},
    {"weight": [0.2, 0.7], "density": 0.5},
    {"weight": -0.1, "density": [{"filter": "up_proj", "value": 0.2}]},
]
_WHOLE = [{**own, "density": 1} for own in _OWN]
#: The method, its shared parameters, and those of each expert. None leaves out `base_model`.
_CASES: list[tuple[str, dict[str, Any] | None, list[dict[str, Any]]]] = [
    ("linear", None, _OWN),
    ("linear", {"weight": 0.3}, _OWN),
    ("task_arithmetic", {"normalize": True, "lambda": 0.8}, _OWN),
    ("ties", {}, _OWN),
    ("ties", {"normalize": False, "rescale": True}, _OWN),
    ("breadcrumbs", {}, _OWN),
    ("breadcrumbs_ties", {"density": 0.7}, _OWN),
    *((name, {}, _WHOLE) for name in ("dare_linear", "dare_ties", "della", "della_linear")),
    *((name, {}, [{"weight": 1, "density": 0.5}]) for name in ("dare_linear", "della_linear")),
    ("slerp", {"t": _VARIED}, [{}]),
    ("nuslerp", {}, _OWN[:2]),
    ("nuslerp", None, _OWN[:2]),
    ("multislerp", {}, _OWN),
    ("multislerp", None, _OWN),
    ("model_stock", {}, [{}] * 3),
    ("sce", {"select_topk": 0.3}, [{}] * 3),
]


def _sliced() -> dict[str, Any]:
    slices = [
        {
            "sources": [
                {"model": "base", "layer_range": layers},
                *(
                    {"model": f"expert-{at}", "layer_range": layers, "parameters": own}
                    for at, own in enumerate(_OWN[turn:] + _OWN[:turn])
                ),
            ]
        }
        for turn, layers in enumerate(([0, 1], [1, 3], [3, 4]))
    ]
    keys = {"merge_method": "task_arithmetic", "base_model": "base", "dtype": "float32"}
    return keys | {"slices": slices}


def weights(folder: str) -> torch.Tensor:
    held = {k: x for file in Path(folder).glob("*.safetensors") for k, x in load_file(file).items()}
    return torch.cat([held[key].flatten() for key in sorted(held)])


def compare(number: int, config: dict[str, Any]) -> str:
    from mergekit.config import MergeConfiguration
    from mergekit.merge import run_merge
    from mergekit.options import MergeOptions

    options = MergeOptions(copy_tokenizer=False, quiet=True, write_model_card=False)
    run_merge(MergeConfiguration.model_validate(config), f"theirs-{number}", options)
    Path("theirs.yml").write_text(yaml.safe_dump(config))
    write_first_job(import_mergekit(Path("theirs.yml"), None), Path("job.yaml"), False)
    raymerge.merge("job.yaml", f"ours-{number}", overrides={"store": "store"})
    ours, theirs = (
        weights(x) - weights("base") for x in (f"ours-{number}/model", f"theirs-{number}")
    )
    gap, size = (ours - theirs).norm() / theirs.norm(), ours.norm() / theirs.norm()
    return f"differs by {gap:.1e}, at {size:.3f} of its size"


def main() -> None:
    if files := sys.argv[1:]:
        refused = 0
        for file in files:
            try:
                import_mergekit(Path(file), None)
            except raymerge.RaymergeError as error:
                refused += 1
                print(error)
        print(f"{len(files) - refused} of {len(files)} import.")
        return
    with tempfile.TemporaryDirectory() as folder, quiet_console():
        os.chdir(folder)
        replace(SMALL, layers=4, experts=3).generation_job(Path(folder))
        for number, (method, shared, own) in enumerate(_CASES):
            models = [{"model": f"expert-{at}", "parameters": x} for at, x in enumerate(own)]
            config: dict[str, Any] = {"merge_method": method, "models": models, "dtype": "float32"}
            config |= {} if shared is None else {"base_model": "base", "parameters": shared}
            print(f"{method} {'with no base' if shared is None else ''}: {compare(number, config)}")
        print(f"task_arithmetic in three slices: {compare(len(_CASES), _sliced())}")


if __name__ == "__main__":
    main()
