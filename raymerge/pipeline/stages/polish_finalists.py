"""Choosing the short polish whose start and settings the full one takes."""

from dataclasses import replace

from raymerge.methods.sizes import Sizes
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.costs.scoring import scoring_memory
from raymerge.pipeline.stages.stage import Stage, StageEstimate
from raymerge.searching.selection import Choice, choose_winner


class PolishFinalists(Stage):
    id = "finalists"

    def estimate(self, sizes: Sizes) -> StageEstimate:
        operations = sizes.split_operations["validation"]
        return StageEstimate([scoring_memory(sizes)], scoring_operations=operations)

    def run(self, context: Context, state: State) -> State:
        if not state.start:
            return state
        space, start, tuned = context.space(state), state.winner.candidate, None
        if scored := [x for x in context.journal.ended if x.rungs and x.status != "failed"]:
            furthest = max(len(trial.rungs) for trial in scored)
            choices = [
                Choice(replace(start, change=space.change(x.point)), x.row_metrics, x)
                for x in scored
                if len(x.rungs) == furthest
            ]
            best = choose_winner(choices, state.objective)
            start, tuned = best.candidate, best.trial
        # Until the polish has ended, the model is its start, or the anchor if that is better.
        unpolished = Choice(start, context.scored(state, "Merged on validation rows", start), tuned)
        winner = choose_winner([state.anchor, unpolished], state.objective)
        return replace(state, chosen_winner=winner, tuned=tuned)


STAGE = PolishFinalists()
