import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import polar

from raymerge.config.anchor import METHOD_OPTIONS
from raymerge.methods.linalg.spectra import svd_from_gram
from raymerge.methods.rules import rule_named
from raymerge.methods.rules.ace import ace
from raymerge.methods.rules.cart import cart
from raymerge.methods.rules.consensus import consensus
from raymerge.methods.rules.dare import dare
from raymerge.methods.rules.dare_ties import dare_ties
from raymerge.methods.rules.doge import doge
from raymerge.methods.rules.fisher import fisher
from raymerge.methods.rules.iso_c import iso_c
from raymerge.methods.rules.iso_cts import iso_cts
from raymerge.methods.rules.magnitudes import least_of_largest
from raymerge.methods.rules.regmean import regmean
from raymerge.methods.rules.ties import ties
from raymerge.methods.rules.tsv import tsv
from raymerge.methods.rules.weighted_tsv import weighted_tsv
from raymerge.methods.rules.wudi import wudi
from tests import reference
from tests.helpers import inputs_beside_deltas, merged_weights
from tests.suites import calibration


def random_deltas(count, rows, columns, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return list(torch.randn(count, rows, columns, generator=generator, dtype=torch.float64))


def test_ties_trims_elects_and_sums():
    rows = [[4, -3, 1, 0.5], [-1, -2, 0.1, 5], [-6, 0.2, 0.3, 2]]
    merged = ties([torch.tensor([row]) for row in rows], density=0.5)
    assert merged.tolist() == [[-6, -5, 0, 7]]


@pytest.mark.parametrize("shape", [(12, 9), (9, 12)])
def test_tsv_follows_its_definition(shape):
    deltas = random_deltas(3, *shape)
    parts = [np.linalg.svd(delta.numpy(), full_matrices=False) for delta in deltas]
    left = polar(np.hstack([part.U[:, :3] for part in parts]))[0]
    right = polar(np.vstack([part.Vh[:3] for part in parts]))[0]
    values = np.concatenate([part.S[:3] for part in parts])
    np.testing.assert_allclose(tsv(deltas), left @ np.diag(values) @ right, atol=1e-10)


def test_iso_c_flattens_the_spectrum_of_the_sum():
    deltas = random_deltas(3, 6, 9)
    total = sum(deltas).numpy()
    expected = np.linalg.svd(total, compute_uv=False).mean() * polar(total)[0]
    np.testing.assert_allclose(iso_c(deltas), expected, atol=1e-10)


@pytest.mark.parametrize("shape", [(30, 20), (20, 30)])
def test_iso_cts_follows_its_definition(shape):
    deltas = [delta.numpy() for delta in random_deltas(2, *shape)]
    left, values, right = np.linalg.svd(sum(deltas), full_matrices=False)
    left, values, right = left[:, :16], values[:16], right[:16]
    found = [np.linalg.svd(d - left @ left.T @ d, full_matrices=False) for d in deltas]
    lefts = polar(np.hstack([left, *(part.U[:, :2] for part in found)]))[0]
    rights = polar(np.vstack([right, *(part.Vh[:2] for part in found)]))[0]
    mean = np.concatenate([values, *(part.S[:2] for part in found)]).mean()
    np.testing.assert_allclose(iso_cts(random_deltas(2, *shape)), mean * lefts @ rights, atol=1e-9)


@pytest.mark.parametrize("method", [iso_c, iso_cts, tsv, cart])
def test_low_rank_changes_gain_no_directions(method):
    pairs = zip(random_deltas(3, 60, 2), random_deltas(3, 2, 40, seed=1), strict=True)
    deltas = [(up @ down).float() for up, down in pairs]
    assert torch.linalg.matrix_rank(method(deltas), rtol=1e-4) == 6


def test_cart_adds_the_leading_differences_to_the_mean():
    deltas = random_deltas(3, 12, 10)
    mean = sum(deltas).numpy() / 3
    parts = [np.linalg.svd(delta.numpy() - mean) for delta in deltas]
    expected = mean + 0.7 * sum(part.U[:, :2] * part.S[:2] @ part.Vh[:2] for part in parts)
    np.testing.assert_allclose(cart(deltas, rank=0.2, strength=0.7), expected, atol=1e-10)


def test_consensus_keeps_the_entries_that_two_experts_claim():
    deltas = [torch.tensor([row]) for row in ([1.0, 5, 2], [1.0, 0.1, -2], [0.1, 0.1, 0.5])]
    torch.testing.assert_close(consensus(deltas), torch.tensor([[2.1, 0, 0.5]]))
    torch.testing.assert_close(consensus(deltas, votes=3), torch.tensor([[0, 0, 0.5]]))


def test_ties_can_average_and_take_cutoffs():
    deltas = [torch.tensor([row]) for row in ([4.0, -3, 1], [2.0, 1, -0.5])]
    assert ties(deltas, 1.0, "mean").tolist() == [[3, -3, 1]]
    assert ties(deltas, cutoffs=[3.5, 0.75]).tolist() == [[6, 1, 0]]


def test_dare_drops_independently_and_keeps_the_expectation():
    ones = [torch.ones(200, 200)] * 2
    merged = dare(ones, [1, 2], drop=0.75)
    shares = [float((merged == value).float().mean()) for value in (0, 4, 8)]
    assert shares == pytest.approx([9 / 16, 6 / 16, 1 / 16], abs=0.01)
    assert merged.equal(dare_ties(ones, [1, 2], drop=0.75))
    assert not merged.equal(dare(ones, [1, 3], drop=0.75))


def test_fisher_weighs_each_entry_and_averages_the_unused():
    deltas = [torch.tensor([1.0, 1.0]), torch.tensor([5.0, 5.0])]
    merged = fisher(deltas, [torch.tensor([3e-9, 0]), torch.tensor([1e-9, 0])])
    torch.testing.assert_close(merged, torch.tensor([2.0, 3.0]))


@pytest.mark.parametrize(("sizes", "is_mixed"), [((1, 1.1, 1.2), False), ((0.02, 0.2, 2), True)])
def test_ace_follows_its_definition(sizes, is_mixed):
    deltas = [size * d.numpy() for size, d in zip(sizes, random_deltas(3, 14, 10), strict=True)]
    energies = np.array([np.square(delta).sum() for delta in deltas])
    assert (np.log(energies).var() / np.log(energies).mean() ** 2 > 0.3) == is_mixed
    centred = [delta - delta.mean(axis=0) for delta in deltas]
    traces = [np.square(each).sum() if is_mixed else 1 for each in centred]
    plain = [each.T @ each / trace for each, trace in zip(centred, traces, strict=True)]
    ridged = [each + 0.01 / trace * np.eye(10) for each, trace in zip(plain, traces, strict=True)]
    prior = np.tile(sum(plain).mean(axis=0), (10, 1)) / (energies.mean() if is_mixed else 1)
    cross = sum(v @ a for v, a in zip(centred, ridged, strict=True))
    expected = cross @ np.linalg.inv(sum(ridged) + prior)
    if is_mixed:
        rest = sum(u @ (s - sum(ridged) / 3) for u, s in zip(deltas, plain, strict=True))
        left, values, right = np.linalg.svd(expected + rest)
        expected = expected + values[:3].mean() * left[:, :3] @ right[:3]
    merged = ace(list(map(torch.from_numpy, deltas)), epsilon=0.01)
    np.testing.assert_allclose(merged, expected, atol=1e-9)


def test_doge_takes_the_steps_that_autograd_does():
    deltas = [0.01 * delta for delta in random_deltas(3, 18, 12)]
    weights = [0.07 / delta.norm() for delta in deltas]
    lefts = torch.cat([torch.linalg.svd(delta).U[:, :4] for delta in deltas], dim=1)
    basis = torch.linalg.svd(lefts).U[:, :2]
    change = torch.zeros_like(deltas[0], requires_grad=True)
    optimizer = torch.optim.Adam([change], lr=1e-4)
    for _ in range(50):
        optimizer.zero_grad()
        merged = sum(c * (delta + change) for c, delta in zip(weights, deltas, strict=True))
        sum((d * (d - merged)).sum(dim=1).square().sum() for d in deltas).backward()
        change.grad -= basis @ basis.T @ change.grad
        optimizer.step()
    terms = [(delta + change.detach()) * (delta.abs() >= 0.01) for delta in deltas]
    expected = sum(c * term for c, term in zip(weights, terms, strict=True))
    torch.testing.assert_close(doge(deltas, steps=50, cutoffs=[0.01] * 3), expected)


@given(st.lists(st.integers(1, 50), min_size=1, max_size=4), st.floats(0.01, 1), st.booleans())
def test_the_cutoff_over_many_tensors_is_exact(sizes, density, has_ties):
    tensors = [random_deltas(1, size, 3, seed)[0].float() for seed, size in enumerate(sizes)]
    tensors = [tensor.round() if has_ties else tensor for tensor in tensors]
    ordered = torch.cat(tensors).flatten().abs().sort(descending=True).values
    assert least_of_largest(tensors, density) == ordered[max(1, round(density * len(ordered))) - 1]


def test_wudi_takes_the_steps_that_autograd_does():
    deltas = [0.01 * delta for delta in random_deltas(3, 6, 9)]
    merged = sum(deltas).clone().requires_grad_()
    optimizer = torch.optim.Adam([merged], lr=1e-5)
    for _ in range(300):
        optimizer.zero_grad()
        sum(((merged - d) @ d.T).square().sum() / d.square().sum() for d in deltas).backward()
        optimizer.step()
    torch.testing.assert_close(wudi(deltas), merged.detach(), atol=1e-9, rtol=0)


def test_regmean_on_real_activations(text_job):
    rows = calibration(text_job)
    start = reference.load_weights(text_job.parent / "base")
    experts = [reference.load_weights(folder) for folder in rows]
    grams = [reference.activation_grams(folder, each) for folder, each in rows.items()]
    expected = {name: np.mean([e[name] for e in experts], axis=0) - start[name] for name in start}
    for name in grams[0]:
        shrunk = [0.9 * gram[name] + 0.1 * np.diag(np.diag(gram[name])) for gram in grams]
        cross = sum((e[name] - start[name]) @ g for e, g in zip(experts, shrunk, strict=True))
        expected[name] = cross @ np.linalg.inv(sum(shrunk))
    weights = merged_weights(text_job, {"method": {"name": "regmean", "alpha": 0.9}})
    reference.assert_matches(weights, start, expected)


def test_regmean_averages_inputs_that_no_row_excites():
    deltas = random_deltas(2, 3, 2)
    merged = regmean(deltas, [torch.diag(torch.tensor([scale, 0.0])) for scale in (1, 3)])
    torch.testing.assert_close(merged[:, 0], (deltas[0] + 3 * deltas[1])[:, 0] / 4)
    torch.testing.assert_close(merged[:, 1], sum(deltas)[:, 1] / 2)


def test_task_arithmetic_sums_every_tensor(text_job):
    summed = merged_weights(text_job, {"method": "task-arithmetic"}, anchor_scale=0.5)
    averaged = merged_weights(text_job, {"method": "average"}, anchor_scale=1.5)
    torch.testing.assert_close(summed, averaged)


@given(
    st.sampled_from(sorted(METHOD_OPTIONS)),
    st.lists(st.booleans(), min_size=1, max_size=5),
    st.integers(1, 6),
    st.integers(1, 6),
)
def test_methods_survive_unchanged_experts_and_keep_their_inputs(name, changed, rows, columns):
    method = rule_named(name)
    changed = changed[: method.max_models]
    drawn = random_deltas(len(changed), rows, columns)
    deltas = [delta.float() * is_changed for delta, is_changed in zip(drawn, changed, strict=True)]
    before = [delta.clone() for delta in deltas]
    merged = method.merge(deltas, **inputs_beside_deltas(method, len(deltas), (rows, columns)))
    assert merged.shape == (rows, columns)
    assert merged.isfinite().all()
    # These may drop every entry of so small a matrix, or centre its one row away.
    thins = name in ("dare", "dare-ties", "della", "consensus", "ace", "model-stock")
    may_vanish = thins and any(changed)
    assert may_vanish or bool(merged.any()) == any(changed)
    torch.testing.assert_close(deltas, before, atol=0, rtol=0)


@pytest.mark.parametrize("rank", [24, 3])
def test_the_gpus_svd_agrees_with_lapacks(rank):
    generator = torch.Generator().manual_seed(0)
    left, right = (torch.randn(x, rank, generator=generator) for x in (40, 24))
    matrix = left * torch.logspace(0, -3, rank) @ right.T
    left, singular, right = svd_from_gram(matrix)
    torch.testing.assert_close(singular, torch.linalg.svdvals(matrix))
    torch.testing.assert_close(left * singular @ right, matrix)
    for square in (left.T @ left, right @ right.T):
        torch.testing.assert_close(square, torch.eye(24))


@pytest.mark.parametrize("seed", range(5))
def test_weighted_tsv_keeps_a_broad_expert_whole(seed):
    torch.manual_seed(seed)
    broad, narrow, none = torch.randn(24, 18), 0.05 * torch.randn(24, 18), torch.zeros(24, 18)
    torch.testing.assert_close(weighted_tsv([none, broad, none]), broad, atol=1e-4, rtol=0)
    assert not weighted_tsv([none, none]).any()
    ours, plain = ((rule([broad, narrow, none]) - broad).norm() for rule in (weighted_tsv, tsv))
    assert ours < 1.5 * narrow.norm() < 0.2 * plain


def test_weighted_tsv_is_tsv_for_changes_of_one_size_that_lose_no_directions():
    torch.manual_seed(0)
    deltas = [torch.randn(24, 4).double() @ torch.randn(4, 18).double() for _ in range(3)]
    deltas = [delta / delta.norm() for delta in deltas]
    torch.testing.assert_close(weighted_tsv(deltas), tsv(deltas))
