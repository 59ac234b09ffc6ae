"""Scoring the winner, its anchor and its polish on validation rows, and judging the polish."""

from dataclasses import replace

from raymerge.methods.assembly.candidate import Model
from raymerge.methods.sizes import Sizes
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.stages.stage import Stage, StageEstimate
from raymerge.searching.selection import merit
from raymerge.tasks.metrics.metric import RowScores


class Verdict(Stage):
    def estimate(self, sizes: Sizes) -> StageEstimate:
        validation = sizes.split_operations["validation"]
        return StageEstimate(model_operations=validation * bool(sizes.plan.polish))

    def run(self, context: Context, state: State) -> State:
        models: dict[str, tuple[Model, RowScores]] = {}
        for name, choice in (("merged", state.winner), ("anchor", state.anchor)):
            title = f"{name.title()} on validation rows"
            models[name] = choice.candidate, context.validation_scores(state, choice, title)
        if not (polished := state.polished) or not context.plan.polish:
            return replace(state, models=models)
        title = "Polished on validation rows"
        scores = context.evaluator(state).whole(title, polished.model, "validation")
        models |= {"unpolished": models["merged"], "polished": (polished.model, scores)}
        is_better = bool(scores) and (
            merit(scores, state.objective) > merit(models["unpolished"][1], state.objective)
        )
        if is_kept := is_better or context.plan.polish.keep == "always":
            models["merged"] = models["polished"]
        distiller = polished.distiller
        state = state.reporting(
            polish={"kept": is_kept, "steps": distiller.steps, "rank": distiller.rank}
        )
        return replace(state, models=models, polished=replace(polished, is_kept=is_kept))


STAGE = Verdict()
