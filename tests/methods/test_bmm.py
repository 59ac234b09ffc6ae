import math

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModel, GPT2Config, GPT2LMHeadModel

from raymerge.cli.demo.data import generate
from raymerge.cli.demo.preparation import BASE
from raymerge.cli.demo.training import train_classifier
from raymerge.errors import RaymergeError
from raymerge.methods.assembly.assembler import Assembler
from raymerge.methods.linalg.factor_cache import FactorCache
from raymerge.solvers.bmm.factorisation import decomposes
from tests import reference
from tests.helpers import CPU, candidate_of, grams_of, merged_weights, plan_of, prepare_layers
from tests.suites import calibration, read_rows, write_rows


@pytest.mark.parametrize(
    ("statistics", "share"), [("activations", 1.0), ("data-free", 0.0), ("mixed", 0.3)]
)
def test_weights_match_a_float64_solve(text_job, statistics, share):
    method = {"anchor": "average", "statistics": statistics, "ridge": 1e-3, "scale": 1.2}
    weights = merged_weights(text_job, {"method": {**method, "mix": 0.3}}, anchor_scale=1.5)
    expected = reference.bmm_task_vectors(
        text_job.parent / "base", calibration(text_job), lambda _: 1e-3, lambda _: 1.2, share, 1.5
    )
    reference.assert_matches(weights, *expected)


def test_llama_weights_match_a_float64_solve(generation_job):
    weights = merged_weights(generation_job)
    expected = reference.bmm_task_vectors(
        generation_job.parent / "base", calibration(generation_job), lambda _: 0.01, lambda _: 1
    )
    reference.assert_matches({k.removeprefix("model."): v for k, v in weights.items()}, *expected)


def test_a_real_checkpoint_matches_a_float64_solve(tmp_path):
    rows = {tmp_path / task: generate(task, 32) for task in ("kept", "origin")}
    for folder, found in rows.items():
        train_classifier(BASE, found, folder, epochs=3)
    experts = {
        folder.name: {
            "checkpoint": str(folder),
            "calibration": write_rows(folder / "rows.jsonl", each),
        }
        for folder, each in rows.items()
    }
    method = {"name": "bmm", "anchor": "average"}
    weights = merged_weights({"base": BASE, "experts": experts, "method": method})
    expected = reference.bmm_task_vectors(BASE, rows, lambda _: 0.01, lambda _: 1)
    reference.assert_matches(weights, *expected)


def test_each_block_and_role_gets_its_own_ridge_and_scale(text_job):
    by_role = {"attention_in": 0.001, "attention_out": 0.01, "mlp_in": 0.1, "mlp_out": 1.0}
    overrides = {"method.ridge": [by_role, 0.5, 0.02], "method.scale": [0.8, 1.3]}

    def ridge(name):
        if ".layer.0." not in name:
            return 0.5 if ".layer.1." in name else 0.02
        parts = {".self.": 0.001, ".attention.output.": 0.01, ".intermediate.": 0.1, "": 1.0}
        return next(value for part, value in parts.items() if part in name)

    expected = reference.bmm_task_vectors(
        text_job.parent / "base",
        calibration(text_job),
        ridge,
        lambda name: 1.3 if ".layer.2." in name else 0.8,
    )
    reference.assert_matches(merged_weights(text_job, overrides), *expected)


@pytest.mark.parametrize("ridge", [1e9, math.inf])
def test_a_huge_ridge_gives_the_anchor(text_job, ridge):
    anchor = merged_weights(text_job, {"method": "tsv"})
    overrides = {"method.anchor": "tsv", "method.ridge": ridge}
    torch.testing.assert_close(merged_weights(text_job, overrides), anchor, atol=1e-7, rtol=0)
    solved = merged_weights(text_job, {"method.anchor": "tsv"})
    assert max((solved[name] - anchor[name]).abs().max() for name in anchor) > 1e-3


def test_any_checkpoint_can_be_the_anchor(text_job):
    overrides = {"method.anchor": {"checkpoint": "experts/low"}, "method.ridge": 1e9}
    expert = AutoModel.from_pretrained(text_job.parent / "experts/low")
    torch.testing.assert_close(merged_weights(text_job, overrides), dict(expert.named_parameters()))


@pytest.mark.parametrize("suite", ["text_job", "generation_job"])
def test_padding_changes_no_gram(suite, request):
    plan = plan_of(request.getfixturevalue(suite))
    expert = plan.experts[-1]
    rows = expert.calibration[:40]
    assert len({len(row["input_ids"]) for row in rows}) > 3
    alone = grams_of(plan, expert.checkpoint, rows, token_budget=1)
    padded = grams_of(plan, expert.checkpoint, rows, token_budget=10**6)
    assert len(alone) >= 4 * plan.layout.depth
    for source, gram in alone.items():
        assert (padded[source] - gram).norm() < 1e-5 * gram.norm(), source


def test_two_tasks_that_share_an_expert_merge_it_once_on_pooled_rows(own_job):
    job = yaml.safe_load(own_job.read_text())
    again = {"name": "again", "expert": "./experts/../experts/low"}
    tasks = [*job["tasks"], job["tasks"][0] | again | {"calibration": "third/train.jsonl"}]
    rows = calibration(own_job)
    rows[own_job.parent / "experts/low"] += read_rows(own_job.parent / "third/train.jsonl")
    expected = reference.bmm_task_vectors(
        own_job.parent / "base", rows, lambda _: 0.01, lambda _: 1
    )
    reference.assert_matches(merged_weights(own_job, {"tasks": tasks}), *expected)


def test_transposed_weights_are_solved_on_their_input_side(tmp_path):
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=2, n_positions=8)
    base = GPT2LMHeadModel(config)
    base.save_pretrained(tmp_path / "base")
    weight, deltas = base.transformer.h[0].mlp.c_fc.weight, []
    start = weight.detach().clone()
    for name in "ab":
        deltas.append(0.01 * torch.randn(32, 8))
        weight.data = start + deltas[-1].T
        base.save_pretrained(tmp_path / name)
    experts = {name: str(tmp_path / name) for name in "ab"}
    job = {"base": str(tmp_path / "base"), "experts": experts, "method": {"anchor": "average"}}
    merged = merged_weights(job)["transformer.h.0.mlp.c_fc.weight"]
    grams = [delta.T @ delta / delta.square().sum() for delta in deltas]
    target = deltas[0] @ grams[0] + deltas[1] @ grams[1] + 0.01 * sum(deltas) / 2
    expected = target @ torch.linalg.inv(sum(grams) + 0.01 * torch.eye(8))
    torch.testing.assert_close((merged - start).T, expected, atol=1e-6, rtol=1e-4)


def test_only_changed_matrices_are_solved_again_and_factors_are_shared(text_job):
    first = plan_of(text_job, {"method.ridge": [0.01, 0.01, 0.01]})
    second = plan_of(text_job, {"method.ridge": [0.01, 0.01, 0.1]})
    cache = FactorCache(10**8)
    assembler = Assembler(first.layout, prepare_layers(first), cache, CPU)
    live = dict(assembler.weights(candidate_of(first)))
    assert (cache.misses, cache.hits) == (3 * 4, 3 * 2)  # q, k and v share one factor.
    changed = dict(assembler.weights(candidate_of(second), previous=candidate_of(first)))
    assert set(changed) == set(first.layout.layers[2].solved)
    assert cache.misses == 3 * 4 + 4
    whole = dict(assembler.weights(candidate_of(second)))
    torch.testing.assert_close(live | changed, whole, atol=0, rtol=0)
    with pytest.raises(ValueError, match="formed for scale"):
        dict(assembler.weights(candidate_of(first, anchor_scale=2.0)))


@given(st.lists(st.integers(0, 5), max_size=30), st.integers(0, 4))
def test_the_factor_cache_keeps_the_most_recently_used(keys, room):
    cache, recent, hits = FactorCache(room * 4 * 9), [], 0
    for key in keys:
        factor = cache.factor(key, 1.0, lambda key=key: key * torch.eye(3))
        torch.testing.assert_close(factor @ factor.T, (key + 1.0) * torch.eye(3))
        hits += key in recent
        recent = [key, *(other for other in recent if other != key)][: max(room, 1)]
    assert cache.hits == hits
    assert cache.held_bytes <= cache.budget_bytes


@given(st.integers(0, 6))
def test_a_cache_too_small_for_a_sweep_still_serves_as_many_factors_as_it_holds(room):
    cache = FactorCache(room * 4 * 9)
    for _ in range(3):
        cache.begin_sweep()
        for key in range(6):
            cache.factor(key, 1.0, lambda: torch.eye(3))
    assert cache.hits == 2 * room


def test_an_ill_conditioned_factor_falls_back_to_float64():
    cache = FactorCache(10**6)
    assert cache.factor("a", 1e-2, lambda: torch.ones(4, 4)).dtype == torch.float32
    assert cache.factor("a", 1e-9, lambda: torch.ones(4, 4)).dtype == torch.float64
    with pytest.raises(RaymergeError, match=r"method\.ridge"):
        cache.factor("b", 1e-12, lambda: torch.diag(torch.tensor([1.0, -1e-8])))


@pytest.mark.gpu
def test_a_gpu_assembles_the_same_weights(text_job):
    on_gpu = merged_weights(text_job, device=torch.device("cuda"))
    torch.testing.assert_close(on_gpu, merged_weights(text_job), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("ridge", [1e-4, 1e-2, 1.0])
@pytest.mark.parametrize(("statistics", "share"), [("activations", 1.0), ("data-free", 0.0)])
def test_one_eigendecomposition_serves_any_ridge(text_job, statistics, share, ridge):
    method = {"anchor": "average", "statistics": statistics, "ridge": ridge}
    weights = merged_weights(text_job, {"method": method | {"factorisation": "eigen"}})
    expected = reference.bmm_task_vectors(
        text_job.parent / "base", calibration(text_job), lambda _: ridge, lambda _: 1, share
    )
    # At the smallest ridge, the Grams' own rounding leaves a Cholesky solve 1.1e-4 away too.
    reference.assert_matches(weights, *expected, tolerance=2e-4)


@pytest.mark.parametrize("factorisation", ["cholesky", "eigen"])
def test_narrowed_layers_err_far_less_than_the_export_rounds(generation_job, factorisation):
    keys = {"method": {"name": "bmm", "anchor": "average", "factorisation": factorisation}}
    exact = merged_weights(generation_job, keys)
    narrow = merged_weights(generation_job, keys | {"export.dtype": "bfloat16"})
    for name, weight in exact.items():
        assert narrow[name].dtype == torch.bfloat16
        assert (narrow[name] - weight).norm() <= 1.03 * (weight.bfloat16() - weight).norm()


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, False),
        ({"resources.factor_cache_gb": 1e-6}, True),
        ({"resources.factor_cache_gb": 1e-6, "search.trials": 4}, False),
        ({"resources.factor_cache_gb": 1e-6, "method.statistics": "mixed"}, False),
    ],
)
def test_grams_are_decomposed_where_a_long_search_cannot_cache_factors(text_job, keys, expected):
    keys = {"method.name": "bmm", "search.trials": 200} | keys
    assert decomposes(plan_of(text_job, keys, "search")) == expected
