"""Short cuts to the product's own stages and workers, and to what a run has written."""

import csv
import json
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.staging import run_until, worker_with
from raymerge.config.job_file import load_job
from raymerge.evaluation.grading import EvalRequest, Grader, ScoreRequest
from raymerge.methods.assembly.assembler import Assembler
from raymerge.methods.assembly.candidate import Candidate
from raymerge.methods.grams import collect_grams
from raymerge.methods.linalg.factor_cache import FactorCache
from raymerge.models.device import DeviceSettings
from raymerge.models.export.writer import export_model
from raymerge.models.heads.task_heads import NamedHead
from raymerge.models.resident import ResidentModel
from raymerge.pipeline import commands
from raymerge.pipeline.costs.pacing import run_stage
from raymerge.pipeline.planning.planner import make_plan
from raymerge.pipeline.polishing import training as polish_training
from raymerge.pipeline.solver import solver_of
from raymerge.pipeline.stages import grams as grams_stage
from raymerge.pipeline.stages import teacher_outputs as teachers_stage
from raymerge.runtime import executors
from raymerge.solvers.two_sided import rounds_member
from raymerge.solvers.two_sided import stage as rounds_stage
from raymerge.storage.lazy import LazySequence
from raymerge.tasks.example import Prediction
from raymerge.training.arrangement import Arrangement, Parallelism, PassMemory
from raymerge.training.distiller import Distiller
from tests.suites import write_rows

CPU = torch.device("cpu")
COMMAND = [sys.executable, "-m", "raymerge"]
ON_CPU = DeviceSettings("transformers", "float32", False)


def plan_of(job, overrides=None, command="merge"):
    return make_plan(load_job(job, overrides), command)


def job_of_rows(folder, base, rows, **keys):
    """A job of one generation task, with these as its validation rows."""
    task = {"name": "task", "kind": "generation", "max_new_tokens": 6, **keys}
    task["validation"] = str(
        rows if isinstance(rows, Path) else write_rows(folder / "v.jsonl", rows)
    )
    return {"base": str(base), "tasks": [task], "run_code": True}


def row_scores_of(task, texts):
    """The marks of these replies to the task's validation rows, or all to its only row."""
    rows = task.examples["validation"]
    asked = EvalRequest("validation", {task.name: [at % len(rows) for at in range(len(texts))]})
    row_metrics = Grader({task.name: task}, False).grade(
        asked, {task.name: list(map(Prediction, texts))}
    )
    return row_metrics.row_scores[task.name]


def resident(plan, device=CPU):
    return ResidentModel(plan.base, plan.layout, device)


def grams_of(plan, expert, rows, budget=1e9, **options):
    layout = plan.layout
    found = collect_grams(
        resident(plan).take(torch.float32), expert, layout.layers, rows, budget, **options
    )
    return {source: gram for _, grams in found for source, gram in grams.items()}


def prepare_layers(plan, anchor_scale=1.0, device=CPU):
    context, state = run_until(plan, "anchors", replace(ON_CPU, on_gpu=device != CPU))
    chosen = anchor_of(plan, anchor_scale)
    return [
        context.preparation.load_layer(layer, chosen, state.solution)
        for layer in plan.layout.layers
    ]


def anchor_of(plan, anchor_scale=1.0):
    return Candidate(next(iter(plan.anchors)), anchor_scale)


def candidate_of(plan, anchor_scale=1.0):
    return Candidate(*plan.anchors, anchor_scale, solver_of(plan).default_change())


def merged_weights(job, overrides=None, anchor_scale=1.0, device=CPU):
    plan = plan_of(job, overrides)
    layers = prepare_layers(plan, anchor_scale, device)
    assembler = Assembler(plan.layout, layers, FactorCache(10**8), device)
    return {name: w.cpu() for name, w in assembler.weights(candidate_of(plan, anchor_scale))}


def exported(job, folder, overrides=None):
    """Merge the job with its anchor at scale 1, and return the model's folder."""
    plan, weights = plan_of(job, overrides), merged_weights(job, overrides)
    heads = {task.name: NamedHead(task.head) for task in plan.tasks if task.head}
    export_model(folder, weights.items(), plan.base, plan.layout, plan.tokenizer, heads)
    return folder


def load_without_warning(auto_class, folder, **options):
    model, loading = auto_class.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(loading.values()), loading
    return model


def worker_of(plan):
    return worker_with(plan, ON_CPU, prepare_layers(plan))


def predictions_of(worker, model, task, split="validation"):
    asked = EvalRequest(split, {task.name: range(len(task.examples[split]))})
    return worker.score(ScoreRequest(model, asked)).predictions[task.name]


def inputs_beside_deltas(method, count, shape):
    """What a run supplies to a method, and few enough steps to be quick."""
    supplied = {
        "grams": LazySequence(lambda _: torch.eye(shape[1]), range(count)),
        "fishers": LazySequence(lambda _: torch.ones(shape), range(count)),
        "seeds": range(count),
        "base": torch.ones(shape),
        "steps": 2,
    }
    return {name: value for name, value in supplied.items() if method.takes(name)}


def scores_on_test_rows(plan, worker, model, task):
    tasks = {each.name: each for each in plan.tasks}
    asked = EvalRequest("test", {task: range(len(tasks[task].examples["test"]))})
    return (
        Grader(tasks, False)
        .grade(asked, worker.score(ScoreRequest(model, asked)).predictions)
        .row_scores
    )


def distillation_of(plan, on_gpu=False):
    return run_until(plan, "teacher_outputs", replace(ON_CPU, on_gpu=on_gpu))[0].distillation


def solve_rounds(plan, precision="float32", on_gpu=False):
    """Run the rounds, and return their solution and each one's KL at the probed steps."""
    settings = DeviceSettings("transformers", precision, on_gpu)
    with mock.patch.object(rounds_member, "best_step", wraps=rounds_member.best_step) as stepping:
        _, state = run_until(plan, "rounds", settings)
    return state.solution, [call.args[0] for call in stepping.call_args_list]


@contextmanager
def on_ray():
    """Let commands use the Ray that is running. The tests otherwise keep them in this process."""
    with mock.patch.object(executors, "_uses_ray", lambda *_: True):
        yield


@contextmanager
def polish_interrupted_after(steps):
    """Expect the block to end by a Ctrl-C, which comes after this many steps of the polish."""

    def stopping(self, *given):
        for step in polish(self, *given):
            yield step
            if step.done == steps:
                raise KeyboardInterrupt

    polish = Distiller.polish
    with mock.patch.object(Distiller, "polish", stopping), pytest.raises(KeyboardInterrupt):
        yield


def ctrl_c_at(stage):
    """Press Ctrl-C as this stage begins, if the block comes to it."""

    def interrupting(context, each, state):
        if each.id == stage:
            raise KeyboardInterrupt
        return run_stage(context, each, state)

    return mock.patch.object(commands, "run_stage", interrupting)


def run(*arguments, **options):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=900, **options)


def result_of(run):
    return json.loads((run / "result.json").read_text())


def trials_of(run):
    with (run / "trials.csv").open() as file:
        return list(csv.DictReader(file))


def weights_of(run):
    """The merged tensors, without the head that a BERT classifier's folder has."""
    held = load_file(run / "model" / "model.safetensors")
    if not (run / "model" / "heads").is_dir():
        return held
    return {k.removeprefix("bert."): x for k, x in held.items() if not k.startswith("classifier.")}


def greedy_accuracy(folder, rows):
    model, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    tokenizer, right = AutoTokenizer.from_pretrained(folder), 0
    for row in rows:
        inputs = tokenizer(row["prompt"], return_tensors="pt")
        new = model.generate(**inputs, max_new_tokens=6)[0, inputs["input_ids"].shape[1] :]
        right += tokenizer.decode(new, skip_special_tokens=True) == row["answer"]
    return right / len(rows)


def divergences_of(distillation, model, weights, rows=range(32)):
    """The KL of these weights from each teacher, summed over the rows."""
    student = distillation.student(model)
    student.load(weights.items())
    teachers = map(distillation.teacher_outputs, range(len(distillation.calibration_sets)))
    return [
        sum(each.outputs.loss(*batch).sum().item() for batch in each.batches(student, rows))
        for each in teachers
    ]


def solved_weights(plan, solution):
    layout = plan.layout
    return {
        name: layout.read(plan.base, name, plan.base)
        + layer.orient(name, solution.iterate.delta(layer, name))
        for layer in layout.layers
        for name in layer.shapes
    }


@dataclass(frozen=True, kw_only=True)
class _FixedMemory(PassMemory):
    arrangement: Arrangement

    def choose(self, room, workers):
        return self.arrangement


@contextmanager
def arranged_as(way, batch_share=1):
    """Give every pass through the model this arrangement, whatever room there is."""

    def fixed(count, way, sizes):
        memory = count(sizes)
        if way in (Parallelism.SHARDS, Parallelism.OFFLOADED):
            way = Parallelism.SHARDS if memory.trains_layers else Parallelism.OFFLOADED
        return _FixedMemory(**vars(memory), arrangement=Arrangement(way, batch_share))

    counts = [(x, "_pass_memory") for x in (grams_stage, teachers_stage, rounds_stage)]
    with ExitStack() as stack:
        for module, name in (*counts, (polish_training, "training_memory")):
            patched = partial(fixed, getattr(module, name), way)
            stack.enter_context(mock.patch.object(module, name, patched))
        yield


def assert_alike(found, expected, job):
    """Compare two runs' models, by the size of what the merge changed."""
    base = load_file(job.parent / "base/model.safetensors")
    ours, theirs, start = (
        torch.cat([each[name].flatten() for name in base])
        for each in (weights_of(found), weights_of(expected), base)
    )
    assert (ours - theirs).norm() < 2e-3 * (theirs - start).norm()
