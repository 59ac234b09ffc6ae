"""What users optimise, and the grades that it is made of."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raymerge.config.job import Job
from raymerge.config.tasks import TaskSpec
from raymerge.evaluation.objective import Objective
from raymerge.evaluation.row_metrics import RowMetrics
from raymerge.tasks.proxy_scores import answer_proxy_score, class_proxy_score

EXPERTS = {"a": [1, 1, 1, 1], "b": [1, 1, 0, 0], "c": [1, 1, 1, 0]}
MERGED = {"a": [1, 1, 1, 0], "b": [1, 1, 0, 0], "c": [1, 0, 0, 0]}


def objective_of(objective="mean", *task_keys):
    keys = dict(zip("abc", task_keys, strict=False))
    tasks = [TaskSpec(name=name, kind="generation", **keys.get(name, {})) for name in "abc"]
    return Objective(Job(base="b", tasks=tasks, objective=objective), EXPERTS)


def test_the_mean_is_taken_within_groups_first():
    def mean(*keys):
        return objective_of("mean", *keys).mean({"a": [1, 1], "b": [0], "c": [1, 0, 0, 0]})

    assert mean() == pytest.approx(1.25 / 3)
    assert mean({"weight": 2}) == pytest.approx(2.25 / 4)
    assert mean({"group": "x", "weight": 3}, {"group": "x"}, {"group": "y"}) == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("name", "value"), [("mean", 1.5 / 3), ("normalised", (0.75 + 1 + 1 / 3) / 3), ("worst", 1 / 3)]
)
def test_each_objective(name, value):
    assert objective_of(name).value(MERGED) == pytest.approx(value)


def test_a_task_overrides_the_floor_of_the_job():
    assert objective_of({"floor": 0.8}).broken_floors(MERGED) == ["a", "c"]
    assert objective_of({"floor": 0.8}, {"floor": 0.75}).broken_floors(MERGED) == ["c"]
    assert objective_of({"floor": 0.8}).value(MERGED) < objective_of().value(MERGED)


def test_the_tasks_that_lag_are_those_under_their_floors_or_else_the_worst():
    assert objective_of({"floor": 0.8}).lagging(MERGED) == ["a", "c"]
    assert objective_of("worst").lagging(MERGED) == ["c"]
    assert objective_of({"floor": 0.3}).lagging(MERGED) == []


def test_easy_or_hard_rows_neither_keep_nor_break_a_floor():
    objective = objective_of({"name": "worst", "floor": 1})
    first = {name: row_scores[:2] for name, row_scores in EXPERTS.items()}
    last = {name: row_scores[2:] for name, row_scores in EXPERTS.items()}
    assert objective.value(first) == objective.value(last, dict.fromkeys("abc", 2)) == 1


def test_closeness_ranks_models_whose_marks_are_equal():
    near, far = (RowMetrics(MERGED, {name: [value] * 4 for name in "abc"}) for value in (0.9, 0.8))
    for name in ("mean", "worst"):
        assert objective_of(name).standing(near) > objective_of(name).standing(far)


def test_closeness_follows_its_definitions():
    expert, given = [math.log(0.5)] * 2, [math.log(0.2), math.log(0.8)]
    assert class_proxy_score(expert, expert) == 1
    assert class_proxy_score(given, expert) == pytest.approx(1 - 0.3**2)
    assert class_proxy_score([0, -math.inf], [-math.inf, 0]) == 0
    assert answer_proxy_score(given) == pytest.approx(0.4)


def test_mere_confidence_gains_no_closeness():
    """The model agrees with a certain expert on four rows of five."""

    def proxy_score(sure):
        given = [math.log(sure), math.log(1 - sure)]
        return 4 * class_proxy_score(given, [0, -math.inf]) + class_proxy_score(
            given, [-math.inf, 0]
        )

    assert proxy_score(0.8) > max(proxy_score(0.7), proxy_score(0.99))


@pytest.mark.parametrize(
    ("kind", "objective", "leader"),
    [
        ("text-classification", "mean", "close"),
        ("text-classification", "worst", "right"),
        ("text-classification", {"floor": 0.1}, "right"),
        ("generation", "mean", "right"),
    ],
)
def test_closeness_outweighs_marks_only_in_a_mean_of_classifiers(kind, objective, leader):
    job = Job(base="b", tasks=[TaskSpec(name="t", kind=kind)], objective=objective)
    models = {
        "right": RowMetrics({"t": [1, 1, 1, 1]}, {"t": [0.8] * 4}),
        "close": RowMetrics({"t": [1, 1, 1, 0]}, {"t": [0.9] * 4}),
    }
    standing = Objective(job, {"t": [1] * 4}).standing
    assert max(models, key=lambda name: standing(models[name])) == leader


@given(st.lists(st.floats(max_value=0) | st.just(math.nan), min_size=2, max_size=2))
def test_a_broken_model_has_a_closeness_too(given):
    assert 0 <= class_proxy_score(given, [math.log(0.5)] * 2) <= 1
    assert 0 <= answer_proxy_score([max(value, -1e300) for value in given]) <= 1
