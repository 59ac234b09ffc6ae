"""Scoring the winner, its anchor and its polish on validation rows, and judging the polish."""

from dataclasses import replace

from raymerge.methods.assembly.candidate import Candidate, Model
from raymerge.methods.sizes import Sizes
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.stages.stage import Stage, StageEstimate
from raymerge.searching.selection import Choice, choose_winner


class Verdict(Stage):
    def estimate(self, sizes: Sizes) -> StageEstimate:
        models = 1 + bool(sizes.plan.polish) + (sizes.plan.command != "search")
        return StageEstimate(model_operations=models * sizes.split_operations["validation"])

    def run(self, context: Context, state: State) -> State:
        polished, asked = state.polished, context.plan.polish
        if polished and asked and not asked.first:
            state = judge_polish(context, state, polished.model)
        models = {}
        for name, choice in (("merged", state.winner), ("anchor", state.anchor)):
            title = f"{name.title()} on validation rows"
            models[name] = choice.candidate, context.validation_scores(state, choice, title)
        state = replace(state, models={**models, **state.models})
        if not (polished := state.polished) or not asked:
            return state
        if asked.first:
            polished = replace(polished, is_kept=state.winner.candidate.is_polished)
        elif polished.is_kept:
            state = replace(state, models={**state.models, "merged": state.models["polished"]})
        steps, rank = polished.distiller.last_step, polished.distiller.rank
        state = state.reporting(polish={"kept": polished.is_kept, "steps": steps, "rank": rank})
        return replace(state, polished=polished)


def judge_polish(context: Context, state: State, model: Model) -> State:
    """Set the winner against `model`, its polished form, which replaces it if it is a candidate."""
    assert state.polished and context.plan.polish
    sides = {"unpolished": state.winner.candidate, "polished": model}
    metrics = {"unpolished": state.winner.row_metrics}
    if not state.winner.row_scores or context.is_resumed or not context.plan.has_additive_metrics:
        metrics["unpolished"] = context.scored(
            state, "Merged on validation rows", sides["unpolished"]
        )
    metrics["polished"] = context.scored(state, "Polished on validation rows", model)
    before = replace(state.winner, row_metrics=metrics["unpolished"])
    after = Choice(model if isinstance(model, Candidate) else before.candidate, metrics["polished"])
    is_kept = context.plan.polish.keep == "always" or (
        choose_winner([before, after], state.objective) is after
    )
    return replace(
        state,
        models={name: (side, metrics[name].row_scores) for name, side in sides.items()},
        polished=replace(state.polished, is_kept=is_kept),
        chosen_winner=after if is_kept and isinstance(model, Candidate) else before,
    )


STAGE = Verdict()
