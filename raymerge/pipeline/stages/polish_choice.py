"""Scores the winner before and after its polish on validation rows, and keeps the better one."""

from dataclasses import replace

from raymerge.methods.sizes import Sizes
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.stages.stage import Stage, StageEstimate
from raymerge.searching.selection import Choice, choose_winner
from raymerge.tasks.plan import Plan


class PolishChoice(Stage):
    def applies(self, plan: Plan) -> bool:
        return bool(plan.polish)

    def estimate(self, sizes: Sizes) -> StageEstimate:
        # A polish that follows the finalists finds its start scored already.
        is_first = sizes.plan.polish and sizes.plan.polish.first
        models = 2 if is_first or sizes.plan.command != "search" else 1
        return StageEstimate(scoring_operations=models * sizes.split_operations["validation"])

    def run(self, context: Context, state: State) -> State:
        asked, before = context.plan.polish, state.winner
        if not (asked and state.polished):
            return state
        if not before.row_scores or context.is_resumed or not context.plan.has_additive_metrics:
            scored = context.scored(state, "Merged on validation rows", before.candidate)
            before = replace(before, row_metrics=scored)
        polished, trial = state.polished, state.tuned or before.trial
        after = Choice(polished.start, before.row_metrics, trial, polished.model)
        if asked.first:
            after = Choice(replace(before.candidate, is_polished=True), before.row_metrics)
        scored = context.scored(state, "Polished on validation rows", after.model)
        after = replace(after, row_metrics=scored)
        winner = (
            after if asked.keep == "always" else choose_winner([before, after], state.objective)
        )
        sides = {"unpolished": before, "polished": after}
        models = {name: (side.model, side.row_scores) for name, side in sides.items()}
        state = replace(state, models=models, chosen_winner=winner)
        if not asked.first:
            return state
        steps = context.journal.polished_steps
        is_polished = winner.is_polished if steps is None else bool(steps)
        return replace(state, start=replace(state.anchor.candidate, is_polished=is_polished))


STAGE = PolishChoice()
