"""The last steps of a run: judge the polish, export the model, and score it on test rows."""

from dataclasses import replace

from raymerge.assembly.candidate import Candidate
from raymerge.checkpoints.export import export_model
from raymerge.checkpoints.heads import is_classifier
from raymerge.evaluation import Evaluation
from raymerge.job_tasks import SPLITS
from raymerge.output import REPORT
from raymerge.posterior import DRAWS_FILE, sample_posterior
from raymerge.report.model_card import model_card
from raymerge.report.page import write_report
from raymerge.report.recipe import method_keys, recipe_of, write_recipe
from raymerge.report.result import RESULT_FORMAT, Result, write_result
from raymerge.report.uncertainty import errors, gain
from raymerge.run import Polished, Run
from raymerge.scorer import Model
from raymerge.searching.front import pareto_front
from raymerge.searching.selection import Choice, merit
from raymerge.tasks.metrics import Marks


def deliver(
    run: Run, evaluation: Evaluation, winner: Choice, anchor: Choice, polished: Polished | None
) -> Result:
    models: dict[str, tuple[Model, Marks]] = {
        "merged": (winner.candidate, run.marks_of(evaluation, winner)),
        "anchor": (anchor.candidate, run.marks_of(evaluation, anchor)),
    }
    details: Result = {}
    kept = None
    if polished and run.plan.polish:
        marks = evaluation.whole("Polished on validation rows", polished.model, "validation")
        models |= {"unpolished": models["merged"], "polished": (polished.model, marks)}
        if run.plan.polish.keep == "always" or (
            merit(marks, run.objective) > merit(models["unpolished"][1], run.objective)
        ):
            kept, models["merged"] = polished, models["polished"]
        polisher = polished.polisher
        details["polish"] = {"kept": bool(kept), "steps": polisher.steps, "rank": polisher.rank}
    details["method"] = method_keys(run.plan, winner.candidate)["name"]
    details["heads"] = _export(run, evaluation, winner.candidate, kept)
    if run.plan.job.posterior:
        details["posterior"] = sample_posterior(run, evaluation, winner.candidate)
    return _report(run, evaluation, models, anchor.candidate) | details


def write_front(run: Run, evaluation: Evaluation, anchor: Candidate) -> list[Result]:
    """A recipe for each trial on the trade-off front, and their entries in result.json."""
    entries = []
    with run.output.replacing("front") as folder:
        for trial in pareto_front(run.journal.ended):
            name = f"trial-{trial.number}.yaml"
            candidate = replace(anchor, change=run.space.change(trial.point))
            write_recipe(folder / name, run.plan, candidate, None)
            marks = run.marks_of(evaluation, Choice(candidate, trial.grades))
            scores = run.objective.summary(marks)
            entries.append({"trial": trial.number, "recipe": f"front/{name}", "validation": scores})
    return entries


def publish(run: Run, result: Result) -> None:
    """Where there is a result.json, all else is whole, but for the report that is made from it."""
    run.output.publish(DRAWS_FILE)
    if bill := run.fleet.bill:
        bill.save()
        result["gpu_hours"] = bill.hours
    result["wall_seconds"] = run.progress.wall_seconds
    write_result(run.out / "result.json", result)
    run.output.publish("result.json")
    write_report(run.output.place)


def _export(
    run: Run, evaluation: Evaluation, candidate: Candidate, kept: Polished | None
) -> list[str]:
    """Gives the names of its heads."""
    plan, layout = run.plan, run.plan.layout
    heads = {task.name: task.head for task in plan.tasks if task.head}
    used = set(heads.values())
    for expert in plan.experts:
        # An expert with no task keeps its head too, under its own name.
        if expert.checkpoint not in used and is_classifier(expert.checkpoint):
            heads.setdefault(expert.name, expert.checkpoint)
    polisher = kept.polisher if kept else None
    card = model_card(plan, recipe_of(plan, candidate, polisher), list(heads))
    with run.progress.stage("Export"):
        # The last result describes the last model, so it mustn't outlive it.
        for name in ("result.json", REPORT, DRAWS_FILE):
            (run.out / name).unlink(missing_ok=True)
            run.output.publish(name)
        weights = (
            ((name, layout.read(kept.model, name, plan.base)) for name in layout.shapes)
            if kept
            else evaluation.pool.weights(candidate)
        )
        with run.output.replacing("model") as folder:
            export_model(folder, weights, plan.base, layout, plan.tokenizer, heads, card)
        with run.output.replacing("recipe.yaml") as path:
            write_recipe(path, plan, candidate, polisher)
    return list(heads)


def _report(
    run: Run, evaluation: Evaluation, models: dict[str, tuple[Model, Marks]], anchor: Candidate
) -> Result:
    """Score the models that are chosen. This is the only step that scores test rows."""
    plan, objective = run.plan, run.objective
    if plan.tasks_with("test"):
        run.journal.append("tested")
    marks: dict[str, dict[str, Marks]] = {}
    for name, (model, validation) in models.items():
        test = evaluation.whole(f"{name.title()} on test rows", model, "test")
        marks[name] = {"validation": validation, "test": test}
    marks["experts"] = {split: evaluation.experts(split) for split in SPLITS}
    marks["base"] = {s: evaluation.whole(f"Base on {s} rows", plan.base, s) for s in SPLITS}
    chosen = marks["merged"]["validation"]
    return {
        "format": RESULT_FORMAT,
        "engine": run.settings.name,
        "precision": run.settings.precision,
        "tasks": [task.name for task in plan.tasks],
        "scores": {
            name: {split: objective.summary(rows) for split, rows in by_split.items()}
            for name, by_split in marks.items()
        },
        "errors": {
            name: {split: errors(rows, objective, plan.correlations) for split, rows in own.items()}
            for name, own in marks.items()
        },
        "gains": {
            name: {split: gain(marks["merged"][split], own[split], objective) for split in SPLITS}
            for name, own in marks.items()
            if name != "merged"
        },
        "objective": {
            "name": objective.name,
            "labels": plan.job.objective.labels,
            "value": objective.value(chosen) if chosen else None,
            "broken_floors": objective.broken_floors(chosen),
        },
        "test_scorings": run.journal.test_scorings,
        "anchor": plan.anchors[anchor.anchor].name or "checkpoint",
        "anchor_options": plan.anchors[anchor.anchor].options,
        "anchor_scale": anchor.anchor_scale,
        "family": plan.layout.family,
        "experts_merged": [expert.name for expert in plan.experts],
        "statistics": dict(run.statistics),
        "workers": vars(run.fleet.workers),
        "seconds": run.progress.seconds,
    }
