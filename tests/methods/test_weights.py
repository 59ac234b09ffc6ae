"""Weights and options by expert, depth and component, and the methods that mergekit has too."""

import math

import pytest
import torch
import yaml

import raymerge
from raymerge.config.anchor import METHOD_OPTIONS
from raymerge.errors import RaymergeError
from raymerge.methods.rules.breadcrumbs import breadcrumbs
from raymerge.methods.rules.della import della
from raymerge.methods.rules.localize_and_stitch import localize_and_stitch
from raymerge.methods.rules.model_stock import model_stock
from raymerge.methods.rules.multi_slerp import multi_slerp
from raymerge.methods.rules.sce import sce
from raymerge.methods.rules.slerp import slerp
from tests.helpers import merged_weights, plan_of, weights_of
from tests.methods.test_anchors import few_enough_tasks, quick, start_and_deltas

QUERY = "encoder.layer.{}.attention.self.query.weight"


def rows(*given):
    return [torch.tensor([row], dtype=torch.float32) for row in given]


def test_a_sum_takes_each_experts_weight_at_a_scale_of_one(text_job, tmp_path):
    method = {"name": "task-arithmetic", "weights": {"low": 0.7, "third": -0.3}}
    raymerge.merge(text_job, tmp_path / "first", overrides={"method": method})
    raymerge.merge(tmp_path / "first/recipe.yaml", tmp_path / "again")
    start, (low, third, pair) = start_and_deltas(text_job)
    for name, found in weights_of(tmp_path / "again").items():
        expected = start[name] + 0.7 * low[name] - 0.3 * third[name] + pair[name]
        torch.testing.assert_close(found, torch.from_numpy(expected).float())


def test_a_weight_varies_by_component_by_block_and_by_gradient(text_job):
    varied = {"*.key.*": [5, 6, 7], "attention": {"gradient": [0, 1]}, "norms": 2, "rest": 3}
    weights = {"low": varied, "third": 0, "pair": 0}
    found = merged_weights(text_job, {"method": {"name": "task-arithmetic", "weights": weights}})
    start, (low, *_) = start_and_deltas(text_job)
    expected = {QUERY.format(layer): layer / 2 for layer in range(3)}
    expected |= {QUERY.format(1).replace("query", "key"): 6, "pooler.dense.weight": 3}
    expected |= {"encoder.layer.1.output.LayerNorm.weight": 2}
    for name, weight in expected.items():
        wanted = torch.from_numpy(start[name] + weight * low[name]).float()
        torch.testing.assert_close(found[name], wanted)


@pytest.mark.parametrize("name", sorted(METHOD_OPTIONS))
def test_every_method_heeds_its_weights(text_job, name):
    keys = {"rows.calibration": 16} | few_enough_tasks(text_job, name)
    plain, alike, other = (
        merged_weights(text_job, keys | {"method": quick(name) | weights})
        for weights in ({}, {"weights": {"low": 1}}, {"weights": {"low": 0.2}})
    )
    torch.testing.assert_close(alike, plain)
    assert not other[QUERY.format(1)].allclose(plain[QUERY.format(1)], atol=1e-5)


def test_each_expert_has_its_own_density(text_job):
    method = {
        "name": "ties",
        "density": {"low": [0, 0.5, 1]},
        "weights": {"third": 0, "pair": 0},
    }
    found, (start, _) = merged_weights(text_job, {"method": method}), start_and_deltas(text_job)
    for name, share in zip(map(QUERY.format, range(3)), (0, 0.5, 1), strict=True):
        assert (found[name].numpy() != start[name]).mean() == pytest.approx(share, abs=0.01)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("{name: ties, weights: {lwo: 1}}", "no expert is named 'lwo'. Did you mean 'low'"),
        ("{name: ties, weights: {base: 1}}", "no expert is named 'base'"),
        ("{name: ties, weights: {low: {mpl: 1}}}", "'mpl' is no component.*'mlp'"),
        ("{name: ties, weights: {low: .nan}}", "finite number"),
        ("{name: ties, density: {low: 2}}", "less than or equal to 1"),
        ("{name: ties, density: {low: 1}, trim: model}", "one `density` for all"),
        ("{name: sce, density: {low: 1}}", "one `density` for all"),
        ("{name: slerp}", "takes 2 models. Use multi-slerp"),
    ],
)
def test_weights_that_cannot_be_meant_are_refused(text_job, method, message):
    with pytest.raises(RaymergeError, match=message):
        plan_of(text_job, {"method": yaml.safe_load(method)})


def test_slerp_keeps_to_the_arc():
    (base,) = rows([1, 0])
    expected = rows([math.cos(math.pi / 6), math.sin(math.pi / 6)])[0]
    torch.testing.assert_close(base + slerp(rows([0, 0], [-1, 1]), base, [2, 1]), expected)
    torch.testing.assert_close(multi_slerp(rows([1, 0], [0, 3]), base), rows([2**0.5] * 2)[0])


def test_model_stock_shrinks_the_mean_by_the_experts_angle():
    deltas = rows([2, 0], [1, 3**0.5])
    torch.testing.assert_close(model_stock(deltas), 2 / 3 * sum(deltas) / 2)


def test_breadcrumbs_keeps_the_band_below_the_outliers():
    merged = breadcrumbs(rows([1, -9, 3, 2, -4]), density=0.4, outliers=0.2)
    assert merged.tolist() == [[0, 0, 3, 0, -4]]


def test_sce_selects_by_variance_and_weighs_by_size():
    merged = sce(rows([1, 3, 4, 1], [1.1, 1, -2, 0.9]), density=0.5)
    torch.testing.assert_close(merged, rows([0, (25 * 3 + 5 * 1) / 30, 4, 0])[0])


def test_localize_and_stitch_averages_the_claims():
    merged = localize_and_stitch(rows([4, 3, 1, 0], [2, 0, 1, -5]), density=0.5)
    assert merged.tolist() == [[3, 3, 0, -5]]


def test_della_drops_small_entries_more_often_and_keeps_the_expectation():
    delta = torch.tensor([1.0, 2.0, 3.0]).repeat(20_000, 1)
    merged = della([delta], [0], drop=0.5, spread=0.2)
    torch.testing.assert_close(
        (merged == 0).float().mean(0), torch.tensor([0.7, 0.5, 0.3]), atol=0.02, rtol=0
    )
    torch.testing.assert_close(merged.mean(0), delta[0], atol=0, rtol=0.04)
