"""Scoring the chosen models, the experts and the base on test rows, once every choice is made."""

from collections.abc import Hashable

from raymerge.config.tasks import SPLITS, Split
from raymerge.evaluation.evaluator import EXPERTS, AsReleased
from raymerge.evaluation.grading import by_row
from raymerge.methods.sizes import Sizes
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.costs.scoring import assembled_bytes
from raymerge.pipeline.stages.stage import Stage, StageEstimate
from raymerge.pipeline.weak_experts import notice_weak_experts
from raymerge.report.replies import reply_counts, write_replies
from raymerge.report.uncertainty import errors, gain
from raymerge.storage.output.folder import REPLIES
from raymerge.tasks.metrics.metric import RowScores


class FinalScores(Stage):
    def estimate(self, sizes: Sizes) -> StageEstimate:
        models = 4 + bool(sizes.plan.polish)
        operations = models * sizes.split_operations["test"]
        # A node reads each checkpoint once, and each of its workers may load it.
        read = sizes.checkpoints(len(sizes.plan.experts) + 2)
        uploads = sizes.workers * (read + assembled_bytes(sizes))
        return StageEstimate(model_operations=operations, disk=read, uploads=uploads)

    def run(self, context: Context, state: State) -> State:
        plan, objective, evaluator = context.plan, state.objective, context.evaluator(state)
        if plan.tasks_with("test"):
            context.journal.append("tested")
        given = {"experts": EXPERTS, "base": AsReleased(plan.base)}
        asked: list[tuple[Hashable, Split]] = [(x, "test") for x, _ in state.models.values()]
        asked += [(model, split) for model in given.values() for split in SPLITS]
        shown: Split = "test" if plan.tasks_with("test") else "validation"
        models = {name: model for name, (model, _) in state.models.items()} | given
        asked += [(model, shown) for model in models.values()]
        answered = evaluator.ask("Final scores", asked)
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
            name: {"validation": validation, "test": found[model, "test"]}
            for name, (model, validation) in state.models.items()
        }
        scores |= {name: {s: found[model, s] for s in SPLITS} for name, model in given.items()}
        merged, anchor = scores["merged"], state.anchor.candidate
        return state.reporting(
            tasks=listed,
            agreement={task.name: task.stands_for for task in plan.tasks if task.stands_for},
            scores={m: {s: objective.summary(scores[m][s]) for s in SPLITS} for m in scores},
            errors={m: {s: errors(scores[m][s], objective) for s in SPLITS} for m in scores},
            gains={
                name: {split: gain(merged[split], other[split], objective) for split in SPLITS}
                for name, other in scores.items()
                if name != "merged"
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


STAGE = FinalScores()
