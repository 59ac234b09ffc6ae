"""What is held at once doesn't grow with the experts, and a budget changes no result."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import raymerge
from raymerge.config.anchor import METHOD_OPTIONS
from raymerge.config.values import ROLES
from raymerge.methods.assembly import assembler
from raymerge.methods.assembly.preparation import Preparation
from raymerge.methods.grams import plan_passes
from raymerge.methods.linalg.factor_cache import FactorCache
from raymerge.methods.rules import rule_named
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.layout.discovery import find_layout
from raymerge.solvers.two_sided.params import TwoSidedParams
from raymerge.storage.lazy import LazySequence
from raymerge.storage.store.artifacts import Store
from raymerge.training.distillation_data import DistillationData
from tests.helpers import (
    CPU,
    ON_CPU,
    candidate_of,
    grams_of,
    inputs_beside_deltas,
    plan_of,
    prepare_layers,
    resident,
    weights_of,
)


class PeakBytes(TorchDispatchMode):
    """Counts each storage that an operation returns, while anything, even a view, holds it."""

    def __init__(self):
        super().__init__()
        self.peak, self._held = 0, {}

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            storage = tensor.untyped_storage()
            self._held[StorageWeakRef(storage)] = storage.nbytes()
        self._held = {ref: size for ref, size in self._held.items() if not ref.expired()}
        self.peak = max(self.peak, sum(self._held.values()))
        return result


@pytest.mark.parametrize("shape", [(60, 40), (40, 60)])
@pytest.mark.parametrize("name", sorted(METHOD_OPTIONS.keys() - {"doge", "slerp"}))
def test_a_method_holds_no_more_for_twenty_experts_than_for_five(name, shape):
    method = rule_named(name)

    def peak(count):
        deltas = LazySequence(lambda _: torch.randn(shape), range(count))
        with PeakBytes() as counted:
            method.merge(deltas, **inputs_beside_deltas(method, count, shape))
        return counted.peak

    torch.manual_seed(0)
    assert 2 * 4 * 60 * 40 <= peak(20) <= 1.1 * peak(5)


@pytest.mark.parametrize("suite", ["text_job", "generation_job"])
def test_grams_are_the_same_in_any_number_of_passes(suite, request):
    plan = plan_of(request.getfixturevalue(suite))
    expert = plan.experts[0]
    at_once = grams_of(plan, expert.checkpoint, expert.calibration[:40])
    for budget in (1, 50_000):
        assert len(plan_passes(plan.layout.layers, budget)) > 1
        in_passes = grams_of(plan, expert.checkpoint, expert.calibration[:40], budget)
        torch.testing.assert_close(in_passes, at_once, atol=0, rtol=0)


@given(st.integers(1, 100_000))
def test_passes_take_each_gram_once_and_keep_to_the_budget(text_job, budget):
    layers = find_layout(Checkpoint(text_job.parent / "base"), generates=False).layers
    sizes = {name: 4 * x.input_width(name) ** 2 for x in layers for name in x.matrices}
    passes = plan_passes(layers, budget)
    sources = {matrix.source for layer in layers for matrix in layer.matrices.values()}
    assert sorted(source for readers in passes for source in readers) == sorted(sources)
    for readers in passes:
        assert len(readers) == 1 or sum(map(sizes.get, readers.values())) <= budget


def test_only_the_missing_layers_of_an_expert_are_collected_again(text_job, tmp_path):
    plan = plan_of(text_job, {"resources.gram_memory_gb": 1e-5})
    store = Store(tmp_path)
    preparation = Preparation.of(plan, store, DistillationData.of(plan, store, ON_CPU))
    preparation.collect_grams(resident(plan).take(torch.float32), 0, plan.experts[0].calibration)
    files = sorted(preparation.gram_artifacts[0].folder.iterdir())
    before = {file: (file.stat().st_ino, file.read_bytes()) for file in files}
    files[1].unlink()
    preparation.collect_grams(resident(plan).take(torch.float32), 0, plan.experts[0].calibration)
    assert files[1].read_bytes() == before.pop(files[1])[1]
    assert before == {file: (file.stat().st_ino, file.read_bytes()) for file in before}


@pytest.mark.parametrize("name", ["average", "task-arithmetic", "dare"])
def test_a_quick_merge_with_nothing_to_score_stores_no_anchor(text_job, tmp_path, name):
    experts = {path.name: str(path) for path in (text_job.parent / "experts").iterdir()}
    keys = {"method": name, "experts": experts, "store": str(tmp_path / "store")}
    raymerge.merge(text_job, tmp_path / "streamed", overrides=keys | {"tasks": []})
    assert not list(tmp_path.glob("store/v1/anchors/*"))
    raymerge.merge(text_job, tmp_path / "stored", overrides=keys)
    assert len(list(tmp_path.glob("store/v1/anchors/*"))) == 1
    streamed, stored = (weights_of(tmp_path / way) for way in ("streamed", "stored"))
    torch.testing.assert_close(streamed, stored, atol=0, rtol=0)


@pytest.mark.parametrize("entries", [1, 150])
def test_weights_made_in_slabs_are_those_made_whole(text_job, entries, monkeypatch):
    def changes(layer):
        keys = [(*kind, name) for name in layer.base for kind in (("solution",), ("response", 0))]
        return {key: torch.randn(layer.base[key[-1]].shape).numpy() for key in keys}

    def assembled():
        made = assembler.Assembler(plan.layout, layers, FactorCache(10**8), CPU)
        return [dict(made.weights(candidate)) for candidate in (solved, blended)]

    torch.manual_seed(0)
    plan = plan_of(text_job)
    layers = [replace(x, solved=x.solved | changes(x)) for x in prepare_layers(plan)]
    solved, grid = candidate_of(plan), ((0.7,) * len(ROLES),)
    blended = replace(solved, change=TwoSidedParams(grid, grid, (0.3,)))
    whole = assembled()
    monkeypatch.setattr(assembler, "_SLAB_ENTRIES", entries)
    torch.testing.assert_close(assembled(), whole, atol=1e-6, rtol=0)
