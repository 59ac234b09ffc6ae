"""The keys and settings that messages advise can be used as they are written."""

import ast
import re
from pathlib import Path

import pytest
import yaml

import raymerge
from raymerge.config.job import Job
from raymerge.config.job_file import load_job
from raymerge.report.summary import show
from tests.helpers import plan_of


def advised_settings():
    """Each `key: value` and dotted `key` in the source's strings that starts at a job's top."""
    for path in Path(raymerge.__file__).parent.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = [node.value for node in nodes if isinstance(node, ast.Expr)]
        for node in nodes:
            if isinstance(node, ast.Constant) and node not in docstrings:
                for key, value in re.findall(r"`([\w.]+)(?:: ([^`]+))?`", str(node.value)):
                    if key.split(".")[0] in Job.model_fields and (value or "." in key):
                        yield key, value


@pytest.mark.parametrize(("key", "value"), sorted(set(advised_settings())))
def test_an_advised_setting_is_taken_and_changes_no_method_unasked(key, value):
    try:
        job = load_job({"base": "b"}, {key: yaml.safe_load(value or "1")}).job
    except raymerge.RaymergeError as error:
        assert not value
        assert "unknown key" not in str(error)
    else:
        assert key == "method" or job.method.name == "two-sided"


@pytest.mark.parametrize("keys", [{"method": {"anchor": "average"}}, {"method.ridge": 0.1}])
def test_a_method_with_no_name_is_the_default_for_the_jobs_data(text_job, keys):
    unnamed = {"method": None} | keys
    data_free = {f"tasks.{task}.calibration": None for task in range(3)}
    full, bare = (plan_of(text_job, unnamed | each, "search") for each in ({}, data_free))
    assert (full.job.method.name, bare.job.method.name) == ("two-sided", "bmm")
    first, second = (x.job.method.model_dump(include={"ridge", "scale"}) for x in (full, bare))
    assert first == second
    anchors = ["average"] * 2 if "method" in keys else ["weighted-tsv", "tsv"]
    assert [x.job.method.anchor.name for x in (full, bare)] == anchors


def test_the_advice_for_missing_calibration_rows_works(text_job):
    keys = {"tasks.low.calibration": None, "method": "regmean", "polish": True}
    with pytest.raises(raymerge.RaymergeError, match="no calibration rows") as refusal:
        plan_of(text_job, keys)
    for setting in re.findall(r"`(\w+: [^`]+)`", str(refusal.value)):
        keys |= yaml.safe_load(setting)
    assert plan_of(text_job, keys).job.method.statistics == "data-free"


def test_a_plain_methods_mistake_is_named_as_the_job_has_it():
    with pytest.raises(raymerge.RaymergeError, match=r"job: method\.ridge: unknown key"):
        load_job({"base": "b", "method": {"name": "ties", "ridge": 1}})


def test_a_winner_at_its_bounds_is_told_of_only_the_ranges_that_it_has(capsys):
    search = {"winner": 1, "trials": 2, "at_bounds": ["scale.0"], "front": []}
    show({"scores": {"merged": {}}, "search": search})
    assert "A wider `search.scale`, with another --out" in capsys.readouterr().out
