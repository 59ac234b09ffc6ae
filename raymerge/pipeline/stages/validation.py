"""Scores the winner and its anchor on all validation rows, as `raymerge eval` would."""

from dataclasses import replace

from raymerge.methods.sizes import Sizes
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.stages.stage import Stage, StageEstimate


class Validation(Stage):
    def estimate(self, sizes: Sizes) -> StageEstimate:
        # A search has scored both by now.
        models = (1 + (not sizes.plan.polish)) * (sizes.plan.command != "search")
        return StageEstimate(scoring_operations=models * sizes.split_operations["validation"])

    def run(self, context: Context, state: State) -> State:
        models = {}
        for name, choice in (("merged", state.winner), ("anchor", state.anchor)):
            title = f"{name.title()} on validation rows"
            models[name] = choice.model, context.validation_scores(state, choice, title)
        state = replace(state, models={**models, **state.models})
        if not state.polished:
            return state
        distiller = state.polished.distiller
        steps, rank = distiller.schedule.last_step, distiller.parameters.rank
        return state.reporting(
            polish={"kept": state.winner.is_polished, "steps": steps, "rank": rank}
        )


STAGE = Validation()
