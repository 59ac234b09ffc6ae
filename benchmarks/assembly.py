"""The speed of assembling a candidate, and of making it the live model. On a GPU if there is one.

    python -m benchmarks.assembly solve
    python -m benchmarks.assembly factor
    python -m benchmarks.assembly swap [--base HuggingFaceTB/SmolLM2-135M]

The model is a Llama with 8B's widths unless `--base` names another. Statistics are random, which
changes no time.
"""

import argparse
import importlib
import math
import multiprocessing
import os
import tempfile
import time
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
import torch

from benchmarks import wide_llama
from benchmarks.fresh_engine import FreshEngine
from benchmarks.staging import worker_with
from benchmarks.train_experts import DEFAULT_CACHE
from raymerge.config.job_file import load_job
from raymerge.config.values import ROLES, Grid
from raymerge.evaluation.engines import choose_engine
from raymerge.evaluation.engines.vllm_engine import ENVIRONMENT
from raymerge.methods.assembly.assembler import Assembler
from raymerge.methods.assembly.candidate import Candidate
from raymerge.methods.assembly.layer_arrays import Arrays, LayerArrays
from raymerge.methods.assembly.transfer import as_array, as_tensor
from raymerge.methods.linalg.factor_cache import FactorCache
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.export.writer import export_model
from raymerge.models.layout.layers import Layer
from raymerge.pipeline.planning.planner import make_plan
from raymerge.report.progress import silence_libraries
from raymerge.solvers.bmm.params import BmmParams
from raymerge.solvers.bmm.spectrum import decompose
from raymerge.solvers.two_sided.params import TwoSidedParams
from raymerge.tasks.plan import Plan

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
_KIND, _RIDGE, _ROOM_GB = "activations", 1.0, 8


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    if ON_GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - started


def everywhere(value: float) -> Grid:
    return ((value,) * len(ROLES),)


def solved(scale: float) -> Candidate:
    return Candidate("random", 1.0, BmmParams(everywhere(_RIDGE), everywhere(scale), 0.5))


def blended(scale: float) -> Candidate:
    return Candidate("random", 1.0, TwoSidedParams(everywhere(scale), everywhere(0.9), ()))


def random_layer(plan: Plan, layer: Layer) -> LayerArrays:
    stored = {name: plan.layout.read(plan.base, name, plan.base) for name in layer.shapes}
    base = {name: layer.orient(name, tensor) for name, tensor in stored.items()}

    def changes(names: list[str]) -> Arrays:
        return {name: torch.rand(base[name].shape).mul_(1e-3).numpy() for name in names}

    solved: dict[Hashable, np.ndarray] = {}
    for source, width in {m.source: layer.input_width(n) for n, m in layer.solved.items()}.items():
        inputs = torch.randn(64, width) / 8
        solved["gram", _KIND, source] = (inputs.T @ inputs).numpy()
    solved |= {("residual", _KIND, name): x for name, x in changes(list(layer.solved)).items()}
    solved |= {("solution", name): x for name, x in changes(list(layer.matrices)).items()}
    held = {name: as_array(tensor) for name, tensor in base.items()}
    return LayerArrays(held, {"random": changes(list(base))}, 1.0, solved)


def compare_solves(plan: Plan) -> None:
    """On the first layer, since every layer costs the same."""
    layer = plan.layout.layers[0]
    arrays = random_layer(plan, layer)
    assembler = Assembler(plan.layout, [arrays], FactorCache(_ROOM_GB * 10**9), DEVICE)
    square = torch.randn(4096, 4096, device=DEVICE)
    operations = sum(2 * math.prod(layer.shapes[n]) * layer.input_width(n) for n in layer.solved)

    def plainly() -> None:
        for name, matrix in layer.solved.items():
            gram = as_tensor(arrays.solved["gram", _KIND, matrix.source]).to(DEVICE, copy=True)
            gram.diagonal().add_(_RIDGE)
            residual = as_tensor(arrays.solved["residual", _KIND, name]).to(DEVICE)
            change = torch.linalg.solve(gram, residual, left=False)
            change += as_tensor(arrays.anchors["random"][name]).to(DEVICE)
            change.add_(as_tensor(arrays.base[name]).to(DEVICE)).to(plan.layout.dtype)

    ways: dict[str, Callable[[], object]] = {
        "Cold": lambda: deque(assembler.weights(solved(1.0)), 0),
        "Cached factors": lambda: deque(assembler.weights(solved(1.1)), 0),
        "torch.linalg.solve": plainly,
    }
    times, rate = {}, 0.0
    for name, work in ways.items():
        times[name] = seconds(work)
        # The best of tries spread over the run, so that a slow moment can't flatter the shares.
        fastest = min(seconds(lambda: square @ square) for _ in range(4))
        rate = max(rate, 2 * len(square) ** 3 / fastest)
    print(f"Matrix products: {rate / 1e9:.0f} GFLOP/s. A layer: {operations / 1e12:.2f} TFLOP.")
    for name, spent in times.items():
        print(f"{name}: {spent:.1f} s, {operations / spent / rate:.0%} of that rate")


def compare_factorisations() -> None:
    """On one Gram of 8B's hidden width, since both costs grow with its cube."""
    inputs = torch.randn(8192, 4096, device=DEVICE)
    gram = inputs.T @ inputs
    gram /= gram.trace()
    product = min(seconds(lambda: gram @ gram) for _ in range(3))
    factor = min(seconds(lambda: FactorCache(0).factor("any", 0.01, gram.clone)) for _ in range(3))
    eigen = seconds(lambda: decompose(gram))
    print(f"A product {product:.2f} s, a factor {factor:.2f} s, a decomposition {eigen:.1f} s.")


def _start_afresh(plan: Plan, folder: Path) -> float:
    """Its seconds leave out this process's start and its imports."""
    settings, model = choose_engine(plan.job, plan.layout, ON_GPU)[0], Checkpoint(folder)
    importlib.import_module("vllm.entrypoints.llm")
    return seconds(lambda: FreshEngine(settings, replace(plan, base=model, tokenizer=model)))


def compare_swaps(plan: Plan) -> None:
    layers = [random_layer(plan, layer) for layer in plan.layout.layers]
    worker = worker_with(plan, choose_engine(plan.job, plan.layout, ON_GPU)[0], layers)
    worker.load(blended(1.0))
    swaps = [worker.load(blended(1 + number / 100)) for number in range(1, 10)]
    for part in swaps[0]:
        spent = [swap[part] for swap in swaps]
        print(f"{part}: median {median(spent):.2f}, from {min(spent):.2f} to {max(spent):.2f}")
    assembler = Assembler(plan.layout, layers, FactorCache(0), DEVICE)
    weights = [(name, tensor.cpu()) for name, tensor in assembler.weights(blended(1.0))]
    with (
        tempfile.TemporaryDirectory(dir=DEFAULT_CACHE) as parent,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh,
    ):
        folder = Path(parent) / "model"
        writing = seconds(
            lambda: export_model(folder, weights, plan.base, plan.layout, plan.base, {})
        )
        started = time.perf_counter()
        engine = fresh.submit(_start_afresh, plan, folder).result()
        process = time.perf_counter() - started
    print(f"Writing {writing:.1f} s. New engine {engine:.1f} s; {process:.1f} s with its process.")


def main() -> None:
    parser = argparse.ArgumentParser(description="Time assembly, or a swap of weights.")
    parser.add_argument("part", choices=("solve", "factor", "swap"))
    parser.add_argument("--base")
    options = parser.parse_args()
    if options.part == "factor":
        compare_factorisations()
        return
    silence_libraries()
    # vLLM is imported here before an engine of ours can set these.
    os.environ.update(ENVIRONMENT)
    job = wide_llama.build(DEFAULT_CACHE / "wide-llama-1", experts=1)
    keys: dict[str, object] = {"engine": "vllm", "resources.gpu_memory_share": 0.3}
    if options.base:
        keys |= {"base": options.base, "tasks.0.expert": options.base}
    plan = make_plan(load_job(job, keys), "eval")
    (compare_solves if options.part == "solve" else compare_swaps)(plan)


if __name__ == "__main__":
    main()
