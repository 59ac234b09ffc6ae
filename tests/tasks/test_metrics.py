"""Metrics that aren't means, against scikit-learn, SciPy and seqeval."""

from functools import partial
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from seqeval.metrics.sequence_labeling import get_entities
from sklearn import metrics

from benchmarks.coverage import CASES, coverage
from raymerge.tasks.entities import entities
from raymerge.tasks.metrics.auroc import Auroc
from raymerge.tasks.metrics.confusion import Confusion, ConfusionMetric
from raymerge.tasks.metrics.correlation import Correlation
from raymerge.tasks.metrics.jackknife import grouped_jackknife
from raymerge.tasks.metrics.metric import padded_error

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
PAIRS = st.lists(st.tuples(st.integers(0, 3), st.integers(0, 4)), min_size=1, max_size=30)
REFERENCES = {
    "macro-f1": partial(metrics.f1_score, average="macro"),
    "micro-f1": partial(metrics.f1_score, average="micro"),
    "balanced-accuracy": metrics.balanced_accuracy_score,
    "mcc": metrics.matthews_corrcoef,
}


@pytest.mark.parametrize("name", REFERENCES)
@given(PAIRS)
def test_a_metric_of_classes_is_scikit_learns(name, pairs):
    rows = [Confusion.of([expected], [predicted]) for expected, predicted in pairs]
    found = fmean(ConfusionMetric(name).row_scores(rows))
    assert found == pytest.approx(REFERENCES[name](*zip(*pairs, strict=True)), abs=1e-9)


@pytest.mark.parametrize("name", ["macro-f1", "micro-f1"])
@given(st.lists(st.tuples(*[st.sets(st.integers(0, 4))] * 2), min_size=1, max_size=20))
def test_a_metric_of_several_labels_is_scikit_learns(name, pairs):
    rows = [Confusion.of(sorted(expected), sorted(predicted), 6) for expected, predicted in pairs]
    tables = ([[at in row for at in range(6)] for row in side] for side in zip(*pairs, strict=True))
    assert fmean(ConfusionMetric(name).row_scores(rows)) == pytest.approx(REFERENCES[name](*tables))


@pytest.mark.parametrize("classes", [2, 4])
def test_auroc_is_scikit_learns_with_ties(classes):
    rng = np.random.default_rng(0)
    labels, counts = rng.integers(0, classes, 80), rng.integers(1, 1000, (10, classes))
    chances = (counts / counts.sum(axis=1, keepdims=True))[rng.integers(0, 10, 80)]
    found = fmean(Auroc().row_scores(list(zip(labels, np.log(chances), strict=True))))
    given = chances[:, 1] if classes == 2 else chances
    assert found == pytest.approx(metrics.roc_auc_score(labels, given, multi_class="ovr"))


@pytest.mark.parametrize("by_rank", [False, True])
def test_a_correlations_row_scores_are_its_jackknife(by_rank):
    rng, reference = np.random.default_rng(0), stats.spearmanr if by_rank else stats.pearsonr
    x = rng.integers(0, 6, 300)
    rows = np.stack([x, x + 2 * rng.normal(size=300)], axis=1)
    found, whole = Correlation(by_rank).row_scores(rows.tolist()), reference(*rows.T)[0]
    without = np.array([reference(*np.delete(rows, at, 0).T)[0] for at in range(300)])
    assert fmean(found) == pytest.approx(whole)
    assert found == pytest.approx(300 * whole - 299 * without, abs=0.12)


@given(st.lists(st.sampled_from(["O", *(f"{x}-{y}" for x in "BIES" for y in ("a", "b-c"))])))
def test_entities_are_seqevals(tags):
    assert [(name, start, end - 1) for name, start, end in entities(tags)] == get_entities(tags)


def test_groups_give_a_means_own_error():
    values = np.random.default_rng(0).normal(size=2000).tolist()
    found = grouped_jackknife(fmean, values)
    assert fmean(found) == pytest.approx(fmean(values))
    assert padded_error(found) == pytest.approx(padded_error(values), rel=0.3)


@pytest.mark.parametrize("name", CASES)
def test_intervals_hold_the_truth_about_as_often_as_they_say(name):
    shares = coverage(name, rows=250, repeats=100, population=12_000)
    assert shares.min() >= 0.87
    assert shares.mean() < 1
