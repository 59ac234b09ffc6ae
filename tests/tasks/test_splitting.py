"""One file as calibration, validation and test rows, and rows that two of them share."""

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from raymerge.config.job_file import load_job
from raymerge.config.tasks import USES
from raymerge.errors import RaymergeError
from raymerge.methods.assembly.candidate import Candidate
from raymerge.report.recipe import as_yaml, recipe_of
from raymerge.tasks.kinds import kind_of
from tests.helpers import anchor_of, plan_of
from tests.suites import read_rows, write_rows


def parts_of(path, **keys):
    task = {"name": "a", "kind": "text-classification", "data": str(path), **keys}
    (spec,) = load_job({"base": "b", "tasks": [task]}).job.tasks
    sources = {use: source for use in USES if (source := getattr(spec, use))}
    parts = {use: kind_of(spec).read_rows(source, spec) for use, source in sources.items()}
    return {use: sorted(row.get("text") for row in rows) for use, rows in parts.items()}


@given(st.lists(st.integers(0, 60), min_size=30), st.randoms(use_true_random=False))
def test_every_row_has_one_part_whatever_the_order(tmp_path_factory, numbers, rng):
    rows = [{"text": f"{rng.choice(['row', 'ROW '])} {n}"} for n in [*numbers, *range(8)]]
    parts = parts_of(path := write_rows(tmp_path_factory.getbasetemp() / "all.jsonl", rows))
    assert sorted(text for part in parts.values() for text in part) == sorted(
        r["text"] for r in rows
    )
    kinds = [{text.split()[1] for text in part} for part in parts.values()]
    assert sum(map(len, kinds)) == len(set.union(*kinds))
    rng.shuffle(rows)
    assert parts_of(write_rows(path, rows)) == parts


def test_shares_and_the_seed_are_followed(tmp_path):
    path = write_rows(tmp_path / "all.jsonl", [{"text": f"row {n}"} for n in range(120)])
    other = write_rows(tmp_path / "test.jsonl", [{"text": "apart"}])

    def sizes(**keys):
        return [len(each) for each in parts_of(path, **keys).values()]

    assert sizes() == [60, 30, 30]
    assert sizes(test=str(other)) == [80, 40, 1]
    assert sizes(split={"calibration": 0.25, "validation": 0.75, "test": 0}) == [30, 90]
    assert parts_of(path, split={"seed": 1}) != parts_of(path)
    with pytest.raises(RaymergeError, match=r"split: .*add up to 1.25"):
        sizes(split={"test": 0.5})
    with pytest.raises(RaymergeError, match="leaves none for"):
        parts_of(other)


def test_a_recipe_splits_the_file_as_its_job_did(own_job):
    job = yaml.safe_load(own_job.read_text())
    for task in job["tasks"]:
        task |= dict.fromkeys(USES) | {"data": task["calibration"], "split": {"seed": 5}}
    own_job.write_text(yaml.safe_dump(job))
    plan = plan_of(own_job)
    recipe = own_job.with_name("recipe.yaml")
    recipe.write_text(as_yaml(recipe_of(plan, Candidate(anchor_of(plan).anchor, 1.0), None)))
    assert [task.examples for task in plan_of(recipe).tasks] == [t.examples for t in plan.tasks]


def test_errors_name_data_where_the_job_does(own_job):
    rows = read_rows(own_job.parent / "low/train.jsonl")
    write_rows(own_job.parent / "all.jsonl", [row | {"label": "lwo"} for row in rows])
    keys = {f"tasks.low.{use}": None for use in USES} | {"tasks.low.data": "all.jsonl"}
    with pytest.raises(RaymergeError, match=r"tasks\.0\.data.*the label 'lwo'"):
        plan_of(own_job, keys)


@pytest.mark.parametrize("is_labelled", [True, False])
def test_a_label_free_job_takes_one_file_and_tests_only_on_labels(own_job, is_labelled):
    texts = [f"w{a} w{b} w1 w1 w1 w1 w1 w1" for a in range(12) for b in range(10)]
    rows = [{"text": text} | ({"label": "low"} if is_labelled else {}) for text in texts]
    write_rows(own_job.parent / "all.jsonl", rows)
    keys = {f"tasks.low.{use}": None for use in USES} | {"tasks.low.data": "all.jsonl"}
    plan = plan_of(own_job, keys | {"objective": "label-free"}, "search")
    counts = {split: len(each) for split, each in plan.tasks[0].examples.items()}
    assert counts == ({"validation": 30, "test": 30} if is_labelled else {"validation": 40})
    recipe = own_job.with_name("recipe.yaml")
    recipe.write_text(as_yaml(recipe_of(plan, anchor_of(plan), None)))
    assert plan_of(recipe).tasks[0].examples == plan.tasks[0].examples
