"""Scoring the chosen models, the experts and the base on test rows, once every choice is made."""

from collections.abc import Hashable

from raymerge.config.tasks import SPLITS, Split
from raymerge.evaluation.evaluator import EXPERTS
from raymerge.methods.sizes import Sizes
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.stages.scoring_costs import assembled_bytes
from raymerge.pipeline.stages.stage import Stage, StageEstimate
from raymerge.report.uncertainty import errors, gain
from raymerge.tasks.metrics.metric import RowScores


class FinalScores(Stage):
    def estimate(self, sizes: Sizes) -> StageEstimate:
        models = 4 + bool(sizes.plan.polish)
        operations = models * sizes.split_operations["test"] + sizes.split_operations["validation"]
        # A node reads each checkpoint once, and each of its workers may load it.
        read = sizes.checkpoints(len(sizes.plan.experts) + 2)
        uploads = sizes.workers * (read + assembled_bytes(sizes))
        return StageEstimate(model_operations=operations, disk=read, uploads=uploads)

    def run(self, context: Context, state: State) -> State:
        plan, objective, evaluator = context.plan, state.objective, context.evaluator(state)
        if plan.tasks_with("test"):
            context.journal.append("tested")
        given = {"experts": EXPERTS, "base": plan.base}
        asked: list[tuple[Hashable, Split]] = [(x, "test") for x, _ in state.models.values()]
        asked += [(model, split) for model in given.values() for split in SPLITS]
        found = evaluator.together("Final scores", asked)
        scores: dict[str, dict[str, RowScores]] = {
            name: {"validation": validation, "test": found[model, "test"]}
            for name, (model, validation) in state.models.items()
        }
        scores |= {name: {s: found[model, s] for s in SPLITS} for name, model in given.items()}
        merged, anchor = scores["merged"], state.anchor.candidate
        return state.reporting(
            tasks=[task.name for task in plan.tasks],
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
            test_scorings=context.journal.test_scorings,
            anchor=plan.anchors[anchor.anchor].name or "checkpoint",
            anchor_options=plan.anchors[anchor.anchor].options,
            anchor_scale=anchor.anchor_scale,
        )


STAGE = FinalScores()
