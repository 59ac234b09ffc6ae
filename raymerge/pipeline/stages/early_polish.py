"""The polish before the trials, so that it can't undo what they choose."""

import math
from dataclasses import replace

from raymerge.methods.assembly.candidate import Candidate
from raymerge.methods.sizes import Sizes
from raymerge.methods.two_sided.solver import TwoSidedSolver
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.costs.pacing import seconds_after, seconds_of
from raymerge.pipeline.stages import sharing
from raymerge.pipeline.stages.polish import Polishing
from raymerge.pipeline.stages.polish_training import Places, seconds_allowed, train_stably
from raymerge.pipeline.stages.stage import StageEstimate
from raymerge.pipeline.stages.verdict import judge_polish
from raymerge.tasks.plan import Plan
from raymerge.training.distiller import Distiller


class EarlyPolishing(Polishing):
    id = "polish"

    def applies(self, plan: Plan) -> bool:
        return bool(plan.polish and plan.polish.first)

    def estimate(self, sizes: Sizes) -> StageEstimate:
        training, shared = super().estimate(sizes), sharing.STAGE.estimate(sizes)
        return replace(training, disk=training.disk + shared.disk + sizes.model)

    def run(self, context: Context, state: State) -> State:
        given = state.winner.candidate
        if given.change is None:
            return state
        plain = replace(given, change=TwoSidedSolver(context.plan).plain_change())
        state = self.polish(context, state, plain)
        if not state.polished:
            return replace(state, start=None) if _has_trials_on_it(context) else state
        state = sharing.STAGE.run(context, state)
        state = judge_polish(context, state, replace(given, is_polished=True))
        steps = context.journal.polished_steps
        is_polished = state.winner.is_polished if steps is None else bool(steps)
        return replace(state, start=replace(state.anchor.candidate, is_polished=is_polished))

    def _made(
        self, context: Context, distiller: Distiller, start: Candidate, places: Places
    ) -> Distiller | None:
        if not _has_trials_on_it(context):
            return super()._made(context, distiller, start, places)
        # Their scores hold for that very polish, so it is made whole or not at all.
        stopped_at = context.journal.choices.get("stop_at", (None, distiller.stop_at))[1]
        distiller = replace(distiller, stop_at=context.journal.polished_steps or stopped_at)
        if places.has(distiller.last_step):
            return distiller
        if not context.has_unreported_trials and not self._has_time(context):
            return None
        places.model(distiller.last_step).remove()
        train_stably(context, distiller, start, places, -math.inf)
        places.checkpoints.remove()
        return distiller

    def _has_time(self, context: Context) -> bool:
        if context.budget.is_finishing or not context.budget.is_limited:
            return not context.budget.is_finishing
        needed = seconds_of(context, self.estimate(Sizes(context.plan, context.settings)))
        return seconds_allowed(context, seconds_after(context, self)) >= needed


def _has_trials_on_it(context: Context) -> bool:
    journal = context.journal
    return bool(journal.reports) and 0 not in (journal.polished_steps, journal.choices.get("steps"))


STAGE = EarlyPolishing()
