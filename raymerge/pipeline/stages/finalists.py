"""Scoring the best trials on all validation rows, and choosing the winner among them."""

from dataclasses import replace
from functools import partial

from raymerge.methods.sizes import Sizes
from raymerge.methods.solvers import solver_of
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.stages.scoring_costs import scoring_memory
from raymerge.pipeline.stages.stage import Stage, StageEstimate
from raymerge.searching.selection import choose_winner, merit, score_finalists


class Finalists(Stage):
    def estimate(self, sizes: Sizes) -> StageEstimate:
        return StageEstimate([scoring_memory(sizes)])

    def run(self, context: Context, state: State) -> State:
        plan, objective, anchor = context.plan, state.objective, state.anchor
        evaluator, count = context.evaluator(state), plan.job.search.finalists
        finalists = score_finalists(
            anchor.candidate,
            context.journal.ended,
            solver_of(plan).space(),
            count,
            len(evaluator.row_sets["validation"]),
            partial(evaluator.rungs, "Finalists"),
            objective,
        )
        if plan.has_additive_metrics:
            return replace(state, chosen_winner=choose_winner(anchor, finalists, objective))
        finalists.sort(key=lambda choice: merit(choice.row_scores, objective), reverse=True)
        choices, exact = [anchor, *finalists[:count]], []
        for choice in choices:
            whole = replace(choice.row_metrics, row_scores=context.validation_scores(state, choice))
            exact.append(replace(choice, row_metrics=whole))
        winner = choices[exact.index(choose_winner(exact[0], exact[1:], objective))]
        return replace(state, chosen_winner=winner)


STAGE = Finalists()
