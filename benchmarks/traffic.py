"""The bytes that a search moves, on a small Llama in 8B's proportions with five experts.

    python -m benchmarks.traffic [--method bmm] [--simulated]

`--simulated` runs on the tests' second device, with 80 GB scaled to the model.
"""

import argparse
import importlib
import tempfile
from pathlib import Path
from typing import Any

import torch

from raymerge.cli.doctor.examination import Bench
from raymerge.cli.doctor.random_llama import RandomLlama
from raymerge.config.job_file import parse_overrides
from raymerge.report.logs import quiet_console
from raymerge.report.progress import silence_libraries

_MODELS_A_GPU = 5


def narrowed_8b(narrower: int, shallower: int = 1) -> RandomLlama:
    """Return Llama-3.1-8B with its widths and its depth divided, and its vocabulary by both."""
    return RandomLlama(
        4096 // narrower, 14336 // narrower, 4, 128256 // narrower // shallower, torch.bfloat16,
        {"calibration": 16, "validation": 8, "test": 8}, 32 // shallower, experts=5, prompt_words=4,
    )  # fmt: skip


def job_in_8b_forms(llama: RandomLlama, folder: Path, method: str) -> dict[str, Any]:
    """Return a default search, in the forms that its defaults take at 8B."""
    job = llama.generation_job(folder) | {"engine": "transformers"}
    if method == "bmm":
        return job | {"method": "bmm", "resources": {"factor_cache_gb": model_bytes(job) / 8e9}}
    forms = {"moments": "compact", "rank": llama.hidden // 8}
    return job | {"method": forms, "polish": {"rank": max(1, llama.hidden // 64)}}


def model_bytes(job: dict[str, Any]) -> int:
    return (Path(job["base"]) / "model.safetensors").stat().st_size


def main() -> None:
    parser = argparse.ArgumentParser(description="Count the bytes that a search moves.")
    parser.add_argument("--method", choices=("two-sided", "bmm"), default="two-sided")
    parser.add_argument("--narrower", type=int, default=32)
    parser.add_argument("--shallower", type=int, default=4)
    parser.add_argument("--simulated", action="store_true")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", dest="overrides")
    options = parser.parse_args()
    silence_libraries()
    # As at 8B, where they would take 140 GB.
    forms = vars(importlib.import_module("raymerge.solvers.two_sided.forms"))
    forms["_MAX_RESPONSE_BYTES"] = 0
    forms["_RESPONSE_RANK"] = max(forms["_RESPONSE_RANK"] // options.narrower, 1)
    with tempfile.TemporaryDirectory() as name, quiet_console():
        llama = narrowed_8b(options.narrower, options.shallower)
        job = job_in_8b_forms(llama, Path(name), options.method)
        for key, value in parse_overrides(options.overrides).items():
            section, _, inner = key.partition(".")
            job[section] = {**job.get(section, {}), inner: value} if inner else value
        if options.simulated:
            device = importlib.import_module("tests.simulated_device")
            device.memory.total = _MODELS_A_GPU * model_bytes(job)
        print(Bench(Path(name)).profiled(job))


if __name__ == "__main__":
    main()
