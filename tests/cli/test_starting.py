"""`raymerge init`, the import of mergekit's files, and the job's schema."""

import json
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import jsonschema
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from typer.testing import CliRunner

from raymerge.cli.commands import app
from raymerge.cli.mergekit import import_mergekit
from raymerge.config.job_file import load_job
from raymerge.config.schema import job_schema
from raymerge.errors import RaymergeError
from raymerge.methods.rules import rule_of
from raymerge.report.progress import Pace
from tests.helpers import merged_weights, plan_of

MERGEKIT = """\
merge_method: ties
base_model: base
models:
  - model: base
  - model: experts/low
    parameters: {weight: 0.4, density: 0.5}
  - model: experts/third
    parameters: {weight: 0.4, density: 0.5}
"""


@pytest.fixture
def init(own_job, monkeypatch):
    monkeypatch.chdir(own_job.parent)

    def init(*arguments, out="first.yaml"):
        CliRunner().invoke(app, ["init", *arguments, "--out", out], catch_exceptions=False)
        return Path(out)

    return init


@pytest.fixture(scope="module")
def validator():
    jsonschema.Draft202012Validator.check_schema(schema := json.loads(job_schema()))
    return jsonschema.Draft202012Validator(schema)


def test_a_first_job_merges_as_it_is_and_searches_once_it_has_data(init, validator):
    shutil.copytree("experts/third", "no: #1/checkpoint-500")
    job = init("base", "experts/low", "no: #1/checkpoint-500", out="jobs/first.yaml")
    validator.validate(yaml.safe_load(job.read_text()))
    assert "$schema=raymerge.schema.json" in job.read_text().splitlines()[0]
    assert Path("jobs/raymerge.schema.json").read_text() == job_schema()
    assert [expert.name for expert in plan_of(job).experts] == ["low", "no-1"]
    Path("jobs/data").mkdir()
    shutil.copy("low/train.jsonl", "jobs/data/low.jsonl")
    shutil.copy("third/train.jsonl", "jobs/data/no-1.jsonl")
    job.write_text(job.read_text().replace("# data:", "data:"))
    plan = plan_of(job, command="search")
    assert plan.job.method.name == "two-sided"
    assert [sorted(task.examples) for task in plan.tasks] == [["test", "validation"]] * 2
    assert all("rows are left out, since" in notice for notice in plan.notices)


def test_init_tells_a_generator_and_refuses_mistakes(init, generation_job):
    expert = str(generation_job.parent / "experts" / "first")
    job = init(str(generation_job.parent / "base"), expert)
    assert load_job(job).job.tasks[0].kind == "generation"
    for arguments, out, message in [
        (["base", "experts/low"], str(job), "would be overwritten"),
        (["base"], "a.yaml", "give a base and its experts"),
        (["base", "experts/low", "./experts/low"], "a.yaml", "given twice"),
        (["base", expert], "a.yaml", "is a llama model"),
        (["base", "experts/lwo"], "a.yaml", "there is no folder"),
    ]:
        with pytest.raises(RaymergeError, match=message):
            init(*arguments, out=out)
    assert not Path("a.yaml").exists()


def test_an_imported_job_has_mergekits_options_and_type(init):
    Path("theirs.yml").write_text(MERGEKIT + "dtype: float32\nout_dtype: float16\n")
    with pytest.raises(RaymergeError, match="raymerge init --mergekit"):
        load_job("theirs.yml")
    plan = plan_of(init("--mergekit", "theirs.yml"))
    assert [expert.name for expert in plan.experts] == ["low", "third"]
    assert plan.anchors["ties"].options == {"density": 0.5, "combine": "mean", "tensors": "all"}
    assert plan.layout.dtype == torch.float16


def test_every_line_that_init_suggests_works_as_written(init):
    """One expert has no head, and so no task."""
    shutil.copytree("base", "headless")
    job = init("base", "experts/low", "headless")
    Path("data").mkdir()
    for name, task in (("low", "low"), ("headless", "third")):
        shutil.copy(f"{task}/train.jsonl", f"data/{name}.jsonl")
    shutil.copy("low/train.jsonl", "logs.jsonl")
    job.write_text(re.sub(r"# (?=[a-z]+: )", "", job.read_text()))
    plan = plan_of(job, command="search")
    assert (plan.job.budget, plan.job.objective.floor) == (1800, 0.95)
    assert all(expert.calibration for expert in plan.experts)


def test_linear_gives_the_shared_weight_to_a_base_that_is_not_listed(tmp_path):
    text = "merge_method: linear\nbase_model: b\nparameters: {weight: 1}\nmodels: [{model: e}]"
    (tmp_path / "theirs.yml").write_text(text)
    method = import_mergekit(tmp_path / "theirs.yml", None).method
    assert method == {"name": "average", "weights": {"e": 1, "base": 1}}


@pytest.mark.parametrize(
    ("method", "parameters", "expected"),
    [
        ("task_arithmetic", "{lambda: 2}", [3.2, -0.8, 0.8, 0]),
        ("task_arithmetic", "{normalize: true}", [2, -0.5, 0.5, 0]),
        ("ties", "{}", [2, -2, 0, 0]),
        ("ties", "{normalize: false}", [1.6, -0.8, 0, 0]),
    ],
)
def test_imported_weights_mean_what_they_do_in_mergekit(tmp_path, method, parameters, expected):
    """By its formulas, with a weight of 0.4 for each of these changes."""
    changes = [torch.tensor([3, -2, 0.5, 0]), torch.tensor([1, 1, 0.5, 0])]
    path = tmp_path / "theirs.yml"
    path.write_text(f"{MERGEKIT.replace('ties', method)}parameters: {parameters}\n")
    anchor = load_job({"base": "b", "method": import_mergekit(path, None).method}).job.method.anchor
    options = {key: each for key, each in anchor.options.items() if key != "tensors"}
    merged = anchor.scale * rule_of(anchor).merge(changes, **options)
    torch.testing.assert_close(merged, torch.tensor(expected, dtype=torch.float32))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ties", "karcher", "we have no karcher"),
        ("ties", "passthrough", "never stacked"),
        ("ties", "slerp", "slerp takes `base_model` and one other"),
        ("models:", "slices:", "slices: .*never stacked"),
        ("base_model: base\n", "", "Give the experts' base"),
        ("0.5}", "[1, 1.7]}", "parameters.density: it is out of range"),
        ("weight: 0.4", "weight: [{filter: mlp, value: 1}]", "weight of low: some tensors have"),
        ("weight: 0.4", "weight: much", "'much' isn't a number"),
        ("third", "low", "experts/low is given twice"),
        ("models:", "chat_template: chatml\nmodels:", "chat_template: name a model"),
        ("models:", "tokenizer: {pad_to_multiple_of: 8}\nmodels:", "pad_to_multiple_of: we have"),
        ("models:", "parameters: {lambda: [1, 2]}\nmodels:", "lambda: it can't vary"),
    ],
)
def test_what_cannot_be_imported_is_refused_by_name(tmp_path, old, new, message):
    (tmp_path / "theirs.yml").write_text(MERGEKIT.replace(old, new))
    with pytest.raises(RaymergeError, match=f"theirs.yml: .*{message}"):
        import_mergekit(tmp_path / "theirs.yml", None)


def test_a_slerp_of_one_slice_is_imported_with_its_filters_and_gradients(init, validator):
    text = """
        merge_method: slerp
        base_model: experts/low
        slices:
          - sources:
              - {model: experts/low, layer_range: [0, 3]}
              - {model: experts/third, layer_range: [0, 3]}
        parameters:
          t: [{filter: query, value: [0, 1]}, {value: 1}]
    """
    Path("theirs.yml").write_text(textwrap.dedent(text))
    job = init("--mergekit", "theirs.yml")
    validator.validate(yaml.safe_load(job.read_text()))
    low, third = (load_file(f"experts/{name}/model.safetensors") for name in ("low", "third"))
    merged, name = merged_weights(job), "encoder.layer.{}.attention.self.{}.weight"
    for layer, matrix, source in ((0, "query", low), (2, "query", third), (0, "key", third)):
        key = name.format(layer, matrix)
        torch.testing.assert_close(merged[key], source[f"bert.{key}"])
    Path("theirs.yml").write_text(textwrap.dedent(text.replace("3]", "2]")))
    with pytest.raises(RaymergeError, match="2 of 3 layers"):
        init("--mergekit", "theirs.yml", out="other.yaml")


def test_slices_as_mergekit_evolve_writes_them_give_each_block_its_weights(init):
    def part(layers, low, third):
        own = {"experts/low": low, "experts/third": third}
        return {
            "sources": [
                {"model": name, "layer_range": layers, "parameters": {"weight": weight}}
                for name, weight in own.items()
            ]
        }

    config = {
        "merge_method": "linear",
        "slices": [part([0, 1], 1, 0), part([1, 3], [0, 1], [1, 0])],
    }
    Path("theirs.yml").write_text(yaml.safe_dump(config))
    low, third = (load_file(f"experts/{name}/model.safetensors") for name in ("low", "third"))
    merged, name = merged_weights(init("--mergekit", "theirs.yml")), "encoder.layer.{}.output.dense"
    sources = {name.format(0): low, name.format(1): third, name.format(2): low}
    for key, source in (sources | {"embeddings.LayerNorm": low, "pooler.dense": third}).items():
        assert not torch.allclose(low[f"bert.{key}.weight"], third[f"bert.{key}.weight"])
        torch.testing.assert_close(merged[f"{key}.weight"], source[f"bert.{key}.weight"])
    config["slices"].reverse()
    Path("theirs.yml").write_text(yaml.safe_dump(config))
    with pytest.raises(RaymergeError, match="each layer once and in order"):
        import_mergekit(Path("theirs.yml"), None)


def test_the_schema_admits_our_jobs_and_recipes(validator, text_job, text_run):
    jobs = [*(Path(__file__).parents[2] / "jobs").glob("*.yaml")]
    assert jobs
    for job in [*jobs, text_job, text_run / "recipe.yaml"]:
        validator.validate(yaml.safe_load(job.read_text()))


@pytest.mark.parametrize(
    "keys",
    [
        {"method": "ties", "polish": True, "objective": "label-free", "trackers": ["wandb"]},
        {"method": {"name": "ties", "density": 0.1}, "search": {"time": "2h", "trials": None}},
        {"method": {"anchor": "tsv", "ridge": [0.1, 1]}, "only": {"layers": "1-3"}, "posterior": 3},
        {"trackers": {"mlflow": None, "wandb": {"project": "a"}}, "only": {"components": "mlp"}},
        {"method": "tise"},
        {"method": {"name": "bmm", "anchor": {"name": "ties", "density": 2}}},
        {"serach": {}},
        {"search": {"trials": 0}},
        {"trackers": ["neptune"]},
        {"tasks": [{"name": "a"}]},
    ],
)
def test_the_schema_agrees_with_the_reader(validator, keys):
    try:
        is_read = bool(load_job(job := {"base": "b", **keys}))
    except RaymergeError:
        is_read = False
    assert validator.is_valid(job) == is_read


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "raymerge", "--help"]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.split("|")[-1].strip() for line in finished.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"torch", "ray", "transformers", "pydantic", "boto3", "numpy"}


@given(st.integers(0, 100), st.integers(1, 20), st.integers(6, 40))
def test_the_time_left_leaves_out_a_slow_start(start, each, steps):
    pace, limited = Pace(50, None), Pace(50, start + each * (steps + 1))
    for done in range(1, steps + 1):
        left, minimum = pace.step(start + each * done), limited.step(start + each * done)
    assert (left, minimum) == pytest.approx((each * (50 - steps), each))
