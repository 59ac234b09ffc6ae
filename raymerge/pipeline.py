"""The commands, each as its steps in order."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from raymerge.assembly.candidate import Candidate, Solve
from raymerge.checkpoints.compatibility import require_same_structure
from raymerge.checkpoints.heads import head_for_scoring
from raymerge.checkpoints.reading import find_checkpoint
from raymerge.cluster.scorers import ScorerPool, ScorerSetup
from raymerge.cluster.session import ray_session
from raymerge.evaluation import Evaluation
from raymerge.job import SPLITS
from raymerge.job_file import JobFile
from raymerge.plan import Plan, Purpose, make_plan
from raymerge.progress import Progress, silence_libraries
from raymerge.report.result import RESULT_FORMAT, Result, search_summary, write_result
from raymerge.run import Run, choose_hardware
from raymerge.run_folder import begin, claim_folder, inspect_folder
from raymerge.searching.selection import Choice
from raymerge.tasks.metrics import Objective


def search(file: JobFile, out: Path, address: str | None) -> Result:
    with _checked_run(file, "search", out, address) as run:
        statistics = run.stages.compute_statistics(run.plan)
        run.stages.build_anchor()
        anchor = run.choose_anchor()
        setup = run.place_layers(anchor.candidate.anchor_scale)
        run.search(setup, anchor)
        with run.scorers(setup) as evaluation:
            winner = run.choose_winner(evaluation, anchor)
            run.export(evaluation, winner.candidate)
            result = run.report(evaluation, winner, anchor)
        result |= {
            "statistics": statistics,
            "search": search_summary(run.journal, winner, run.space),
        }
        write_result(out / "result.json", result)
    return result


def merge(file: JobFile, out: Path, address: str | None) -> Result:
    method = file.job.method
    with _checked_run(file, "merge", out, address) as run:
        statistics = run.stages.compute_statistics(run.plan)
        run.stages.build_anchor()
        anchor = Candidate(run.given_anchor_scale)
        is_anchor = not method.solves and all(set(block) == {1} for block in method.scale)
        solve = None if is_anchor else Solve(method.ridge, method.scale, method.mix)
        merged = Candidate(anchor.anchor_scale, solve)
        with run.scorers(run.place_layers(anchor.anchor_scale)) as evaluation:
            run.export(evaluation, merged)
            choices = [
                Choice(model, evaluation.whole(f"{name} on validation rows", model, "validation"))
                for name, model in (("Merged", merged), ("Anchor", anchor))
            ]
            result = run.report(evaluation, *choices) | {"statistics": statistics}
        write_result(out / "result.json", result)
    return result


def evaluate(file: JobFile, model: str, address: str | None) -> Result:
    """Always scores afresh, so that it can check a reported score."""
    progress = Progress()
    checkpoint = find_checkpoint(model, None, Path.cwd())
    plan = check(file, "eval", progress)
    require_same_structure(checkpoint, plan.base, plan.layout)
    experts = [expert.checkpoint for expert in plan.experts]
    tasks = [
        replace(task, head=head_for_scoring(checkpoint, task.name, task.head, experts, plan.layout))
        for task in plan.tasks
        if task.head
    ]
    plan = replace(plan, tasks=tasks or plan.tasks)
    objective = Objective(plan.job.tasks)
    with ray_session(address) as embedded:
        workers, settings = choose_hardware(plan, progress, embedded)
        with ScorerPool(ScorerSetup(plan, settings, workers, layers=[])) as pool:
            evaluation = Evaluation(plan, pool, None, progress)
            scores = {
                split: objective.summary(
                    evaluation.whole(f"{split.title()} rows", checkpoint, split)
                )
                for split in SPLITS
            }
    engine = {"engine": settings.name, "precision": settings.precision}
    return {"format": RESULT_FORMAT, **engine, "scores": {"model": scores}}


def check(
    file: JobFile, purpose: Purpose, progress: Progress, revisions: Mapping[str, str] | None = None
) -> Plan:
    silence_libraries()
    with progress.stage("Check"):
        plan = make_plan(file, purpose, revisions)
    for notice in plan.notices:
        progress.say(notice)
    return plan


@contextmanager
def _checked_run(file: JobFile, command: Purpose, out: Path, address: str | None) -> Iterator[Run]:
    progress = Progress()
    plan = check(file, command, progress, inspect_folder(out, command))
    with claim_folder(out, plan) as journal, ray_session(address) as embedded:
        run = Run(plan, out, journal, progress, embedded)
        begin(journal, command, plan, run.settings.name, run.store)
        yield run
