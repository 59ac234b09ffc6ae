"""Scoring the chosen models, the experts and the base on test rows, once every choice is made."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import replace

from raymerge.config.tasks import SPLITS, Split
from raymerge.evaluation.evaluator import EXPERTS, AsReleased
from raymerge.evaluation.grading import EvalRequest, Predictions, RowSet, by_row, restricted
from raymerge.methods.sizes import Sizes
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.costs.scoring import assembled_bytes
from raymerge.pipeline.stages.lora import ADAPTER
from raymerge.pipeline.stages.stage import Stage, StageEstimate
from raymerge.pipeline.stages.test_references import affordable_test_rows, test_sample
from raymerge.pipeline.weak_experts import notice_weak_experts
from raymerge.report.recovery import recovery
from raymerge.report.replies import reply_counts, write_replies
from raymerge.report.uncertainty import errors, gain
from raymerge.runtime.budget import OutOfTime
from raymerge.storage.output.folder import REPLIES
from raymerge.tasks.metrics.metric import RowScores
from raymerge.tasks.plan import Plan

# The share of a budget that it may be passed by, for the sake of the merge's own test score.
_OVERRUN = 0.02
_PIECES = 4
#: The models that the verdict rests on, or that are exported. The others take a sample of the rows.
_WHOLE = ("merged", ADAPTER, "experts", "base")
Answers = dict[tuple[Hashable, Split], tuple[EvalRequest, Predictions]]


class FinalScores(Stage):
    def estimate(self, sizes: Sizes) -> StageEstimate:
        each = sizes.split_operations["test"]
        # Under a budget, the experts and the base have been scored already.
        needed, optional = (1 if sizes.plan.job.has_budget else 3), 1 + bool(sizes.plan.polish)
        counts = [len(task.examples["test"]) for task in sizes.plan.tasks_with("test")]
        sampled = sum(min(count, sizes.plan.job.report.sample or count) for count in counts)
        # A node reads each checkpoint once, and each of its workers may load it.
        read = sizes.checkpoints(len(sizes.plan.experts) + 2)
        uploads = sizes.workers * (read + assembled_bytes(sizes))
        return StageEstimate(
            scoring_operations=needed * each,
            optional_operations=optional * each * sampled / max(sum(counts), 1),
            disk=read,
            uploads=uploads,
        )

    def run(self, context: Context, state: State) -> State:
        plan, objective = context.plan, state.objective
        if plan.tasks_with("test"):
            context.journal.append("tested")
        given = {"experts": EXPERTS, "base": AsReleased(plan.base)}
        shown: Split = "test" if plan.tasks_with("test") else "validation"
        models = {name: model for name, (model, _) in state.models.items()} | given
        if state.test_rows:
            answered = _within_budget(context, state, state.test_rows, models)
        else:
            answered = _answers(context, state, models, shown)
        models = {name: model for name, model in models.items() if (model, shown) in answered}
        found = {pair: state.grader.grade(*each).row_scores for pair, each in answered.items()}
        listed = [task.name for task in plan.job_tasks]
        replies = {
            name: {task: x for task, x in by_row(*answered[model, shown]).items() if task in listed}
            for name, model in models.items()
        }
        unheard = by_row(*answered[EXPERTS, "test"]).items()
        notice_weak_experts(
            context, state.grader, "test",
            {task: x for task, x in unheard if task not in state.grader.references},
            (found[EXPERTS, "test"], found[given["base"], "test"]),
        )  # fmt: skip
        if plan.job.report.rows and plan.tasks_with(shown):
            write_replies(context.output.folder / REPLIES, state.grader, shown, replies)
            context.output.publish(REPLIES)
        scores: dict[str, dict[str, RowScores]] = {
            name: {"validation": validation, "test": found.get((model, "test"), {})}
            for name, (model, validation) in state.models.items()
        }
        scores |= {name: {s: found[model, s] for s in SPLITS} for name, model in given.items()}
        merged, anchor = scores["merged"], state.anchor.candidate

        def merged_beside(name: str, split: Split) -> RowScores:
            """Return the merge's scores on the rows that another model was scored on."""
            if split != "test" or name in _WHOLE or (models.get(name), split) not in answered:
                return merged[split]
            rows = answered[models[name], split][0].rows
            sampled = restricted(*answered[models["merged"], split], rows)
            return state.grader.grade(*sampled).row_scores

        # A teacher agrees with itself on any rows.
        teaches = defaultdict[str, set[str]](set)
        for task in plan.tasks:
            if task.stands_for:
                teaches["experts" if task.expert else "base"].add(task.name)
        return state.reporting(
            tasks=listed,
            agreement={task.name: task.stands_for for task in plan.tasks if task.stands_for},
            scores={m: {s: objective.summary(scores[m][s]) for s in SPLITS} for m in scores},
            errors={
                m: {s: errors(scores[m][s], objective, teaches[m]) for s in SPLITS} for m in scores
            },
            gains={
                name: {s: gain(merged_beside(name, s), other[s], objective) for s in SPLITS}
                for name, other in scores.items()
                if name != "merged"
            },
            recovery={
                s: recovery(merged[s], scores["experts"][s], scores["base"][s], objective)
                for s in SPLITS
            },
            objective={
                "name": objective.name,
                "labels": plan.job.objective.labels,
                "value": objective.value(merged["validation"]) if merged["validation"] else None,
                "broken_floors": objective.broken_floors(merged["validation"]),
            },
            replies=reply_counts(state.grader, shown, replies),
            metrics={task.name: task.kind.metric_name(task.spec) for task in plan.job_tasks},
            test_scorings=context.journal.test_scorings,
            anchor=plan.anchors[anchor.anchor].name or "checkpoint",
            anchor_options=plan.anchors[anchor.anchor].options,
            anchor_scale=anchor.anchor_scale,
        )


def _answers(
    context: Context, state: State, models: Mapping[str, Hashable], shown: Split
) -> Answers:
    whole = [models[name] for name in _WHOLE if name in models]
    samples = {model: _sample(context.plan) for model in models.values() if model not in whole}
    asked = [(models[name], split) for name in ("experts", "base") for split in SPLITS]
    asked += [(model, split) for model in models.values() for split in ("test", shown)]
    evaluator = replace(context.evaluator(state), samples=samples)
    if context.plan.command == "search":
        unscreened = {ADAPTER} if state.best.origin == "winner" else {ADAPTER, "merged"}
        screened = [models[name] for name in state.models.keys() - unscreened]
        evaluator = replace(evaluator, screened=screened)
    return evaluator.ask("Final scores", asked)


def _sample(plan: Plan, within: RowSet | None = None) -> RowSet:
    rows = {}
    for task in plan.tasks_with("test"):
        count = len(within[task.name] if within else task.examples["test"])
        rows[task.name] = test_sample(task, min(plan.job.report.sample or count, count))
    return rows


def _within_budget(
    context: Context, state: State, early: RowSet, models: Mapping[str, Hashable]
) -> Answers:
    """Score the merge on the test rows that there is time for, and then others while it lasts."""
    budget, evaluator = context.budget, context.evaluator(state)
    pace = context.pace
    assert pace
    left = budget.seconds_left - pace.end_seconds + _OVERRUN * pace.seconds
    rows, given = affordable_test_rows(context, early, left), (models["experts"], models["base"])
    tested = sum(map(len, rows.values()))
    if tested < (count := sum(len(x.examples["test"]) for x in context.plan.tasks_with("test"))):
        budget.cuts.append(
            f"The machine slowed down, so {tested:,} of {count:,} test rows were scored."
        )
    asked = [(model, split) for model in given for split in SPLITS]
    answered = evaluator.testing_on(early).ask("Experts on test rows", asked)
    answered |= {(x, "test"): restricted(*answered[x, "test"], rows) for x in given}
    needed: list[tuple[Hashable, Split]] = [
        (models[name], "test") for name in ("merged", ADAPTER) if name in models
    ]
    started = budget.elapsed
    answered |= evaluator.testing_on(rows).ask("Final scores", needed)
    # In pieces, so that one worker too can be stopped soon. None starts that can't half finish.
    sample = _sample(context.plan, rows)
    share = sum(map(len, sample.values())) / max(tested, 1)
    evaluator, half = evaluator.testing_on(sample, _PIECES), share * (budget.elapsed - started) / 2
    with suppress(OutOfTime), budget.reserving(lambda: pace.end_seconds, half):
        for name, model in models.items():
            if (model, "test") not in answered:
                budget.require_time()
                answered |= evaluator.ask(f"{name.title()} on test rows", [(model, "test")])
    if left_out := [name for name, model in models.items() if (model, "test") not in answered]:
        budget.cuts.append(f"These models have no test scores: {', '.join(left_out)}.")
    return answered


STAGE = FinalScores()
