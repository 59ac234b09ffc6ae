"""Scoring the best trials on all validation rows, and choosing the winner among them."""

import math
from dataclasses import replace
from functools import partial

from raymerge.methods.sizes import Sizes
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.costs.scoring import scoring_memory
from raymerge.pipeline.solver import solver_of
from raymerge.pipeline.stages.stage import Stage, StageEstimate
from raymerge.searching.selection import choose_winner, merit, score_finalists
from raymerge.tasks.plan import Plan

_UNFINISHED_SHARE = 0.4


class Finalists(Stage):
    def applies(self, plan: Plan) -> bool:
        return plan.command == "search"

    def estimate(self, sizes: Sizes) -> StageEstimate:
        count = min(sizes.plan.job.search.finalists, solver_of(sizes.plan).trials or math.inf)
        count *= solver_of(sizes.plan).trials != 0
        # Those that ASHA let finish need no more, unless a metric is of all rows at once.
        share = _UNFINISHED_SHARE if sizes.plan.has_additive_metrics else 1
        # With no trials, it scores the job's own settings.
        models = count * share or bool(solver_of(sizes.plan).solves)
        operations = models * sizes.split_operations["validation"]
        return StageEstimate([scoring_memory(sizes)], scoring_operations=operations)

    def run(self, context: Context, state: State) -> State:
        plan, objective = context.plan, state.objective
        evaluator, count = context.evaluator(state), plan.job.search.finalists
        trials = context.journal.ended if state.start else []
        finalists = score_finalists(
            state.start or state.anchor.candidate,
            trials,
            context.space(state),
            count,
            len(evaluator.row_sets["validation"]),
            partial(evaluator.rungs, "Finalists"),
            objective,
        )
        # The first trial has the job's own settings, and so stands in for them.
        given = state.winner
        if not given.row_scores and not trials:
            scored = context.scored(state, "Merged on validation rows", given.candidate)
            given = replace(given, row_metrics=scored)
        known = [state.anchor, *([given] if given.row_scores and given is not state.anchor else [])]
        if plan.has_additive_metrics:
            return replace(state, chosen_winner=choose_winner([*known, *finalists], objective))
        finalists.sort(key=lambda choice: merit(choice.row_scores, objective), reverse=True)
        choices, exact = [*known, *finalists[:count]], []
        for choice in choices:
            whole = replace(choice.row_metrics, row_scores=context.validation_scores(state, choice))
            exact.append(replace(choice, row_metrics=whole))
        return replace(state, chosen_winner=choices[exact.index(choose_winner(exact, objective))])


STAGE = Finalists()
