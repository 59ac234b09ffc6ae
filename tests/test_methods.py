import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import polar

from raymerge.methods import METHODS
from raymerge.methods.iso_c import iso_c
from raymerge.methods.regmean import regmean
from raymerge.methods.ties import ties
from raymerge.methods.tsv import tsv
from raymerge.methods.wudi import wudi
from tests import reference
from tests.local import merged_weights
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
    grams = [reference.activation_grams(folder, own) for folder, own in rows.items()]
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
    st.sampled_from(sorted(METHODS)),
    st.lists(st.booleans(), min_size=1, max_size=5),
    st.integers(1, 6),
    st.integers(1, 6),
)
def test_methods_survive_unchanged_experts_and_keep_their_inputs(name, changed, rows, columns):
    method = METHODS[name]
    drawn = random_deltas(len(changed), rows, columns)
    deltas = [delta.float() * is_changed for delta, is_changed in zip(drawn, changed, strict=True)]
    before = [delta.clone() for delta in deltas]
    grams = [[torch.eye(columns)] * len(deltas)] if method.needs_grams else []
    merged = method.merge(deltas, *grams, **({"steps": 3} if name == "wudi" else {}))
    assert merged.shape == (rows, columns)
    assert merged.isfinite().all()
    assert bool(merged.any()) == any(changed)
    torch.testing.assert_close(deltas, before, atol=0, rtol=0)
