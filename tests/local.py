"""The numeric core in the test's own process, with no Ray."""

from pathlib import Path

import torch

from raymerge.assembly.assembler import Assembler
from raymerge.assembly.candidate import Candidate, Solve
from raymerge.assembly.preparation import Preparation
from raymerge.checkpoints.export import export_model
from raymerge.engines.protocol import EngineSettings
from raymerge.grading import Grader, Questionnaire
from raymerge.job_file import load_job
from raymerge.on_demand import OnDemand
from raymerge.planning.planner import make_plan
from raymerge.scorer import Request, Scorer
from raymerge.statistics.factor_cache import FactorCache
from raymerge.statistics.grams import collect_grams
from raymerge.statistics.store import Store
from raymerge.tasks.example import Reply
from raymerge.teaching.course import Course
from raymerge.two_sided.rounds import Iterate, best_step, plan_rounds
from tests.suites import write_rows

CPU = torch.device("cpu")


def plan_of(job, overrides=None, purpose="merge"):
    return make_plan(load_job(job, overrides), purpose)


def job_of_rows(folder, base, rows, **keys):
    """A job of one generation task, with these as its validation rows."""
    task = {"name": "task", "kind": "generation", "max_new_tokens": 6, **keys}
    task["validation"] = str(
        rows if isinstance(rows, Path) else write_rows(folder / "v.jsonl", rows)
    )
    return {"base": str(base), "tasks": [task], "run_code": True}


def marks_of(task, texts):
    """The marks of these replies to the task's validation rows, or all to its only row."""
    rows = task.examples["validation"]
    asked = Questionnaire("validation", {task.name: [at % len(rows) for at in range(len(texts))]})
    grades = Grader({task.name: task}, False).grade(asked, {task.name: list(map(Reply, texts))})
    return grades.marks[task.name]


def grams_of(plan, expert, rows, budget=1e9, **options):
    found = collect_grams(
        expert, plan.base, plan.layout, plan.layout.layers, rows, CPU, budget, **options
    )
    return {source: gram for _, grams in found for source, gram in grams.items()}


def prepare_layers(plan, anchor_scale=1.0, device=CPU):
    course = course_of(plan) if plan.job.method.anchor.learns else None
    preparation = Preparation.of(plan, Store(plan.job.store), device.type == "cuda", course)
    work = preparation.anchors[anchor_of(plan).anchor]
    for index in range(len(preparation.gram_entries)):
        preparation.collect_grams(index, plan.experts[index].calibration, device)
    for expert in range(len(work.surveys)):
        work.survey(expert, device)
    assert len(list(work.build(device))) == work.steps
    for layer in plan.layout.layers:
        for kind in plan.gram_kinds:
            preparation.sum_moments(kind, layer, device)
    chosen = anchor_of(plan, anchor_scale)
    return [preparation.load_layer(layer, chosen) for layer in plan.layout.layers]


def anchor_of(plan, anchor_scale=1.0):
    return Candidate(next(iter(plan.anchors)), anchor_scale)


def candidate_of(plan, anchor_scale=1.0):
    method = plan.job.method
    return Candidate(*plan.anchors, anchor_scale, Solve(method.ridge, method.scale, method.mix))


def merged_weights(job, overrides=None, anchor_scale=1.0, device=CPU):
    plan = plan_of(job, overrides)
    layers = prepare_layers(plan, anchor_scale, device)
    assembler = Assembler(plan.layout, layers, FactorCache(10**8), device)
    return {name: w.cpu() for name, w in assembler.weights(candidate_of(plan, anchor_scale))}


def exported(job, folder, overrides=None):
    """The job's merge with no search, as `raymerge merge` would write it."""
    plan, weights = plan_of(job, overrides), merged_weights(job, overrides)
    heads = {task.name: task.head for task in plan.tasks if task.head}
    export_model(folder, weights.items(), plan.base, plan.layout, plan.tokenizer, heads)
    return folder


def load_without_warning(auto_class, folder, **options):
    model, loading = auto_class.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(loading.values()), loading
    return model


def scorer_of(plan):
    return Scorer(plan, EngineSettings("transformers", "float32", False), prepare_layers(plan))


def replies_of(scorer, model, task, split="validation"):
    asked = Questionnaire(split, {task.name: range(len(task.examples[split]))})
    return scorer.score(Request(model, asked)).replies[task.name]


def inputs_beside_deltas(method, count, shape):
    """What a run supplies to a method, and few enough steps to be quick."""
    supplied = {
        "grams": OnDemand(lambda _: torch.eye(shape[1]), range(count)),
        "fishers": OnDemand(lambda _: torch.ones(shape), range(count)),
        "seeds": range(count),
        "steps": 2,
    }
    return {name: value for name, value in supplied.items() if method.takes(name)}


def marks_on_test_rows(plan, scorer, model, task):
    tasks = {each.name: each for each in plan.tasks}
    asked = Questionnaire("test", {task: range(len(tasks[task].examples["test"]))})
    return Grader(tasks, False).grade(asked, scorer.score(Request(model, asked)).replies).marks


def course_of(plan, precision="float32", on_gpu=False):
    settings = EngineSettings("transformers", precision, on_gpu)
    course = Course.of(plan, Store(plan.job.store), settings)
    for index, lesson in enumerate(plan.lessons):
        course.take_notes(index, [row.answer for row in lesson.rows])
    return course


def solve_rounds(course, plan, rank=None):
    """From the job's anchor at scale 1. Gives the last round, the solution and each round's KL."""
    store, method = Store(plan.job.store), plan.job.method
    prepare_layers(plan)
    (anchor,) = Preparation.of(plan, store, False, course).anchor_entries.values()
    reached, lessons, divergences = Iterate(anchor, 1.0), range(len(plan.lessons)), []
    for each in plan_rounds(course, store, reached, method.rounds, rank, method.ridge, True):
        each.measure(reached, lessons)
        for layer in each.layers:
            each.solve(reached, layer, each.read_moments(layer))
        found = torch.tensor(list(each.divergences(reached, lessons).values())).mean(dim=0)
        divergences.append(found.tolist())
        reached = each.reached(reached, best_step(found.tolist()))
    return each, reached, divergences
