"""The memory plan, and the jobs in jobs/ that rely on it."""

import re
from contextlib import suppress
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import LlamaConfig

from benchmarks.projections import JOBS, LARGE_MODELS, MODELS, job_of_configs, node, stand_in
from jobs.fetch_rows import SOURCES, write_splits
from raymerge.config.job_file import load_job, parse_overrides
from raymerge.errors import RaymergeError
from raymerge.pipeline.check import check_job
from raymerge.pipeline.costs.memory_plan import MemoryPlan
from raymerge.pipeline.costs.scoring import shared_bytes
from raymerge.pipeline.planning.planner import make_plan
from raymerge.pipeline.planning.sketch import sketch_plan
from raymerge.runtime.machine import Machine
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
    for part in (f"{size} parameters", *forms, "Rounds", "/dev/shm", "the job fits"):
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


def test_five_8b_experts_and_a_judge_fit_one_24_gb_card(job_8b):
    said = checked(job_8b, gpu_gb=24, memory_gb=64)
    assert "the job fits" in said
    assert "sleeps while a judge runs" in said
    assert "sleeps" not in checked(job_8b)


@pytest.mark.parametrize(
    ("config", "experts", "machine", "workers"),
    [
        (LlamaConfig(**MODELS["mergebench-3b"]), 5, (1, 16, 64), "1 × (2 CPU, 1 GPU)"),
        (LARGE_MODELS["70b"], 3, (8, 80, 2000), "2 × (4 CPU, 4 GPU)"),
        (LARGE_MODELS["30b-a3b"], 3, (8, 80, 2000), "8 × (1 CPU, 1 GPU)"),
    ],
    ids=["3b", "70b", "30b-a3b"],
)
def test_other_sizes_fit_their_machines_with_no_keys_set(
    config, experts, machine, workers, tmp_path
):
    gpus, gpu_gb, memory_gb = machine
    plan = sketch_plan(load_job(job_of_configs(config, experts, tmp_path)), "search")
    shape = Machine(max(gpus, 2), gpus, gpu_gb * 1e9, memory_gb * 1e9, memory_gb * 5e8, 4e12)
    memory = MemoryPlan.of(plan, shape)
    assert (memory.shortages(), str(memory.workers)) == ([], workers)


@pytest.fixture(scope="module")
def plain_8b(tmp_path_factory):
    config = LlamaConfig(**MODELS["mergebench-8b"])
    return job_of_configs(config, 2, tmp_path_factory.mktemp("plain"))


def advised(job, overrides, machine):
    """Return a refusal, and the job's overrides once its advice is taken, if it has any."""
    with pytest.raises(RaymergeError) as refusal:
        checked(job, overrides, **machine)
    keys = parse_overrides(re.findall(r"--set (\S+)", str(refusal.value)))
    return str(refusal.value), keys and {k: x for k, x in overrides.items() if k not in keys} | keys


@pytest.mark.parametrize(
    ("overrides", "machine", "shortage", "advice"),
    [
        ({"polish.rank": 0}, {"gpus": 1}, "Polish takes", "polish.rank=64"),
        ({"resources.gpu_memory_share": 0.99}, {}, "Scoring takes", "gpu_memory_share=null"),
        ({"resources.gpu_memory_share": 0.2}, {}, "vLLM needs", "gpu_memory_share=null"),
        (
            {"precision": "float32"},
            {"gpus": 1, "gpu_gb": 24},
            "Scoring takes",
            "precision=bfloat16",
        ),
        ({"resources.gpus": 4}, {}, "takes 4 GPU, of 2", "resources.gpus=null"),
        ({"resources.object_store_gb": 300}, {}, "/dev/shm has 256.0 GB", "object_store_gb=null"),
        ({}, {"gpus": 8, "memory_gb": 32}, "of memory", "resources.workers=4"),
    ],
)
def test_what_cannot_fit_is_refused_with_advice(plain_8b, overrides, machine, shortage, advice):
    machine = {"gpus": 2} | machine
    said, keys = advised(plain_8b, overrides, machine)
    assert shortage in said
    assert said.endswith(advice)
    assert "the job fits" in checked(plain_8b, keys, **machine)


@settings(max_examples=12)
@given(
    st.fixed_dictionaries({
        "gpus": st.sampled_from([1, 2]), "gpu_gb": st.sampled_from([24, 12, 40]),
        "memory_gb": st.sampled_from([64, 16]), "disk_gb": st.sampled_from([1000, 120]),
    }),
    st.sampled_from([
        {"method": "bmm"}, {"method.moments": "dense"}, {"polish.rank": 0}, {"polish.tune": True},
        {"resources.gpu_memory_share": 0.5}, {},
    ]),
)  # fmt: skip
def test_a_job_fits_once_its_advice_is_taken_or_it_is_told_that_nothing_would(
    plain_8b, machine, overrides
):
    with suppress(RaymergeError):
        said = checked(plain_8b, overrides, **machine)
        needs = re.findall(r"^  \S.{15} +\d+ +([\d.]+) GB", said, re.MULTILINE)
        assert f"GPU: {max(needs, key=float)} GB of" in said
        return
    said, keys = advised(plain_8b, overrides, machine)
    if keys:
        assert "the job fits" in checked(plain_8b, keys, **machine)
    else:
        assert "No setting makes it fit" in said
        least = {"method": "task-arithmetic", "polish": False, "resources.workers": 1}
        with pytest.raises(RaymergeError, match="doesn't fit"):
            checked(plain_8b, least, **machine)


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
        return {
            row.estimate.title: row.estimate.device for row in MemoryPlan.of(plan, node(1)).rows
        }

    less, more = map(gpu_bytes, sorted((one, other)))
    assert all(less[stage] <= more[stage] for stage in less)


def test_float64_factors_are_planned_only_for_ridges_that_need_them(job_8b):
    def scoring_bytes(keys):
        keys = {"method.name": "bmm", "method.factorisation": "cholesky", **keys}
        plan = sketch_plan(load_job(job_8b, keys), "search")
        return next(x.estimate.device for x in MemoryPlan.of(plan, node(1)).rows if x.shares)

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
        next(x.gpu for x in MemoryPlan.of(each, node(1)).rows if x.estimate.title == "Teachers")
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
