"""The memory plan, and the jobs in jobs/ that rely on it."""

import re
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.projections import JOBS, MODELS, node, stand_in
from jobs.fetch_rows import SOURCES, write_splits
from raymerge.config.job_file import load_job
from raymerge.errors import RaymergeError
from raymerge.pipeline.check import check_job
from raymerge.pipeline.costs.memory_plan import MemoryPlan
from raymerge.pipeline.costs.scoring import shared_bytes
from raymerge.pipeline.planning.planner import make_plan
from raymerge.pipeline.planning.sketch import sketch_plan
from raymerge.tasks.scorers.libraries import library
from tests.helpers import plan_of, row_scores_of
from tests.suites import SMOL, read_rows

LARGE = {"gpus": 1, "gpu_gb": 80, "memory_gb": 256, "disk_gb": 1000}


@pytest.fixture(scope="module")
def job_8b(tmp_path_factory):
    return stand_in("mergebench-8b", tmp_path_factory.mktemp("8b"))


def checked(job, overrides=None, **machine):
    return "\n".join(check_job(load_job(job, overrides), "the job", True, LARGE | machine))


def test_every_mergebench_job_has_a_projection():
    assert {path.stem for path in JOBS.glob("mergebench*.yaml")} == set(MODELS)


@pytest.mark.parametrize(
    ("name", "count"),
    [("clip-8", 8), ("clip-14", 14), ("clip-20", 20), ("glue-gpt2", 7), ("glue-roberta", 8)],
)
def test_the_papers_suites_are_valid_jobs(name, count, tmp_path):
    (tmp_path / "data").mkdir()
    for classes in ("flowers102", "fer2013"):
        (tmp_path / f"data/{classes}.txt").write_text("one\nother\n")
    (tmp_path / "job.yaml").write_bytes((JOBS / f"{name}.yaml").read_bytes())
    tasks = load_job(tmp_path / "job.yaml").job.tasks
    assert len({task.expert for task in tasks}) == count
    assert all(task.test.split != task.validation.split for task in tasks)


@pytest.mark.parametrize(("name", "size"), [("3b", "3,212,749,824"), ("8b", "8,030,261,248")])
def test_mergebench_fits_one_gpu_in_its_cheaper_forms(name, size, tmp_path):
    said = checked(stand_in(f"mergebench-{name}", tmp_path))
    forms = ("compact moments of rank 512", "changes of rank 64")
    for part in (f"{size} parameters", *forms, "Rounds: moments", "/dev/shm", "the job fits"):
        assert part in said


def test_mergebench_names_tasks_that_lm_eval_has(job_8b):
    tasks = load_job(job_8b).job.tasks
    named = {task.lm_eval.task for task in tasks if task.lm_eval}
    assert len(named) == 14
    assert named <= set(library("lm_eval.tasks").TaskManager().all_subtasks)
    assert {task.name for task in tasks if not task.lm_eval} == set(SOURCES)
    assert len({task.group for task in tasks}) == 5


def test_fetched_rows_are_split_apart_and_can_be_marked(tmp_path):
    check = "import numpy\nassert numpy.isclose(double(2), 4)"
    published = [
        {"prompt": f"Double {n % 8}.", "test_list": ["assert double(1) == 2"], "test": check}
        for n in range(10)
    ]
    write_splits(tmp_path, SOURCES["mbpp-plus"], published)
    prompts = [row["prompt"] for path in tmp_path.glob("*.jsonl") for row in read_rows(path)]
    assert len(prompts) == len(set(prompts)) == 8
    task = {"name": "mbpp", "kind": "generation", "scorer": "code"}
    task["validation"] = str(tmp_path / "validation.jsonl")
    (task,) = plan_of({"base": SMOL, "tasks": [task], "run_code": True}, command="eval").tasks
    predictions = [f"```python\ndef double(x):\n    return {factor} * x\n```" for factor in (2, 3)]
    assert row_scores_of(task, predictions) == [1, 0]


@pytest.mark.parametrize(
    ("overrides", "machine", "shortage", "remedy"),
    [
        ({"method.moments": "dense"}, {}, "moments takes .* `method.moments: compact`", None),
        ({"polish.rank": 0}, {}, "Polish takes .* lower `polish.rank`", {"polish": False}),
        ({"resources.gpu_memory_share": 0.8}, {}, "Scoring takes .*`resources.gpu_memory_s", None),
        ({"resources.gpu_memory_share": 0.2}, {}, "vLLM needs", {"resources.gpus": 2}),
        ({"resources.gpus": 4}, {}, "takes 4 GPU, of 2", None),
        ({"resources.object_store_gb": 300}, {}, "/dev/shm has 256.0 GB", None),
        ({}, {"gpus": 8, "memory_gb": 24}, "lower `resources.workers`", {"resources.workers": 2}),
        ({"method": "bmm"}, {"disk_gb": 250}, "data-free", None),
    ],
)
def test_what_cannot_fit_is_refused_with_a_remedy(job_8b, overrides, machine, shortage, remedy):
    machine = {"gpus": 2} | machine
    with pytest.raises(RaymergeError, match=shortage):
        checked(job_8b, overrides, **machine)
    if remedy:
        assert "the job fits" in checked(job_8b, overrides | remedy, **machine)


def test_layers_that_outgrow_memory_are_planned_onto_disk(job_8b):
    plan = sketch_plan(load_job(job_8b), "search")
    roomy, small = (MemoryPlan.of(plan, replace(node(1), memory=size)) for size in (256e9, 48e9))
    assert not roomy.spilled
    assert small.spilled > 50e9
    assert small.disk == pytest.approx(roomy.disk + small.spilled + small.scratch)
    assert not small.shortages()


@settings(max_examples=6)
@given(st.floats(0.1, 30), st.floats(0.1, 30))
def test_a_larger_budget_never_plans_less(job_8b, one, other):
    def gpu_bytes(budget):
        keys = {f"resources.{name}_gb": budget for name in ("gram_memory", "factor_cache")}
        plan = sketch_plan(load_job(job_8b, {"method": "bmm", **keys}), "search")
        return {row.estimate.title: row.gpu for row in MemoryPlan.of(plan, node(1)).rows}

    less, more = map(gpu_bytes, sorted((one, other)))
    assert all(less[stage] <= more[stage] for stage in less)


def test_float64_factors_are_planned_only_for_ridges_that_need_them(job_8b):
    def scoring_bytes(keys):
        keys = {"method.name": "bmm", "method.factorisation": "cholesky", **keys}
        plan = sketch_plan(load_job(job_8b, keys), "search")
        return next(row.gpu for row in MemoryPlan.of(plan, node(1)).rows if row.estimate.engine)

    default = scoring_bytes({})
    assert scoring_bytes({"method.ridge": 1e-4}) == default
    for keys in ({"method.ridge": 1e-6}, {"search.ridge": [1e-6, 1]}):
        assert scoring_bytes(keys) >= default + 4 * 14336**2


def test_the_configs_give_the_layout_that_the_weights_do(text_job, generation_job):
    for job in (text_job, generation_job):
        assert sketch_plan(load_job(job), "search").layout == plan_of(job).layout


def test_a_large_model_is_searched_from_one_anchor(text_job, monkeypatch):
    file = load_job(text_job, {"method": "ties"})
    assert len(make_plan(file, "search").anchors) > 1
    monkeypatch.setattr("raymerge.pipeline.planning.anchor_choice._MAX_WEIGHTS_FOR_SEVERAL", 1)
    assert len(make_plan(file, "search").anchors) == 1


def test_only_vllm_spans_gpus(text_job):
    with pytest.raises(RaymergeError, match=r"Lower `resources\.gpus` to 1"):
        checked(text_job, {"resources.gpus": 2}, gpus=2)


@pytest.mark.parametrize(
    ("architecture", "precision"),
    [("LlamaForCausalLM", "float16"), ("Gemma2ForCausalLM", "float32")],
)
def test_a_gpu_without_bfloat16_gets_a_type_that_it_has(job_8b, architecture, precision):
    plan = sketch_plan(load_job(job_8b), "search")
    plan = replace(plan, layout=replace(plan.layout, architecture=architecture))
    settings = MemoryPlan.of(plan, replace(node(1), has_bfloat16=False)).settings
    assert (settings.precision, settings.mixes_precision) == (precision, False)
    assert MemoryPlan.of(plan, node(1)).settings.precision == "bfloat16"


def test_a_float16_base_is_planned_with_the_float32_student_that_it_gets(job_8b):
    plan = sketch_plan(load_job(job_8b), "search")
    half = replace(plan, layout=replace(plan.layout, dtype=torch.float16))
    usual, larger = (
        next(x.gpu for x in MemoryPlan.of(each, node(1)).rows if "moments" in x.estimate.title)
        for each in (plan, half)
    )
    # Four bytes for each weight, and two for autocast's copy, in place of two.
    assert larger - usual == pytest.approx(4 * plan.layout.parameter_count)


def test_the_shipped_clusters_hold_the_8b_job(job_8b):
    memory = MemoryPlan.of(sketch_plan(load_job(job_8b), "search"), node(1))
    assert not memory.shortages()
    for name in ("aws.yaml", "rayjob.yaml"):
        text = (JOBS.parent / "deploy" / name).read_text()
        assert int(re.search(r"object-store-memory\D+(\d+)", text)[1]) > shared_bytes(memory.sizes)
