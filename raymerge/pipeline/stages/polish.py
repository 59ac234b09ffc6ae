"""The polish: distilling the teachers into the winner, on a group of workers."""

from dataclasses import replace
from functools import partial

from raymerge.methods.assembly.candidate import Candidate
from raymerge.methods.sizes import Sizes, moment_widths
from raymerge.methods.solvers import solver_of
from raymerge.methods.two_sided.whitening import whiteners
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.pipeline.context import Context, Polished, State
from raymerge.pipeline.costs.pacing import seconds_after, seconds_of
from raymerge.pipeline.costs.polish import polish_estimate
from raymerge.pipeline.stages.polish_training import (
    Places,
    as_stopped,
    seconds_allowed,
    time_steps,
    train_stably,
)
from raymerge.pipeline.stages.stage import SMOKE_STEPS, Stage, StageEstimate
from raymerge.storage import paths
from raymerge.tasks.plan import Plan
from raymerge.training.distiller import Distiller, most_steps, polish_rank, polish_steps

_MIN_STEPS = 4
_SHARE_BEFORE_TRIALS = 0.6


class Polishing(Stage):
    def applies(self, plan: Plan) -> bool:
        return bool(plan.polish and not plan.polish.first)

    def estimate(self, sizes: Sizes) -> StageEstimate:
        return polish_estimate(sizes)

    def shrink(self, plan: Plan) -> Plan:
        shrunk = plan.polish and plan.polish.model_copy(update={"steps": SMOKE_STEPS})
        return replace(plan, polish=shrunk)

    def run(self, context: Context, state: State) -> State:
        return self.polish(context, state, state.winner.candidate)

    def polish(self, context: Context, state: State, start: Candidate) -> State:
        plan, data = context.plan, context.distillation
        assert plan.polish
        rest = plan.polish.learning_rate, polish_rank(plan), plan.job.search.seed
        distiller, measured = Distiller(data, polish_steps(plan), *rest), None
        # The anchor's recipe has no rounds, and so no moments to whiten the steps with.
        if start.change and (solution := state.solution):
            distiller = replace(distiller, whiteners=partial(whiteners, solution.last_round))
            measured = solution.last_round.path.key
        if not (steps := self._steps(context, distiller, start)):
            return state
        distiller = replace(distiller, steps=steps, stop_at=plan.polish.stop_at)
        key: tuple[object, ...] = context.key_of(state, start), data.key, (steps, *rest), measured
        if factor := plan.polish.rate_factor:
            distiller, key = replace(distiller, rate_factor=factor), (*key, factor)
        places = Places(context.store, context.hold, key, steps)
        saved = places.checkpoints
        with context.making_alone([saved, places.model(steps)], "polish"):
            if not (made := self._made(context, distiller, start, places)):
                if not context.budget.is_finishing:
                    context.progress.give_notice("There is no time for the polish.")
                return replace(state, scratch=(*state.scratch, saved))
            distiller = places.slowed(made)
        artifact = places.model(distiller.last_step)
        model = Checkpoint(paths.readable_model(artifact.folder))
        scratch = (*state.scratch, saved, artifact)
        return replace(state, polished=Polished(model, distiller), scratch=scratch)

    def _made(
        self, context: Context, distiller: Distiller, start: Candidate, places: Places
    ) -> Distiller | None:
        """Store the polish as far as there is time for it, and return what makes that model."""
        stopped, is_finishing = as_stopped(context, distiller, places), context.budget.is_finishing
        if places.has(stopped.last_step):
            return stopped
        reserve = seconds_after(context, self)
        if is_finishing and (latest := places.resumable(stopped)):
            # The checkpoint stays, so that the run can still go on from it.
            distiller = replace(distiller, stop_at=latest.step)
        elif is_finishing or seconds_allowed(context, reserve) <= 0:
            return None
        places.held(as_stopped(context, distiller, places).last_step).remove()
        train_stably(context, distiller, start, places, reserve)
        if not is_finishing:
            places.checkpoints.remove()
        return as_stopped(context, distiller, places)

    def _steps(self, context: Context, distiller: Distiller, start: Candidate) -> int:
        """Return the job's steps, or as many as the budget has time for, which a resume keeps."""
        plan, budget, journal = context.plan, context.budget, context.journal
        if plan.polish and "steps" in plan.polish.model_fields_set:
            return distiller.steps
        is_first = plan.polish and plan.polish.first
        is_fixed = "steps" in journal.choices or (is_first and journal.reports)
        if is_fixed or not budget.is_limited or budget.is_finishing:
            return int(journal.choices.get("steps", distiller.steps))
        with context.progress.bar("Timing the polish"):
            setting_up, each = time_steps(context, distiller, start)
        setting_up += _whitening_seconds(context, distiller)
        spare = budget.seconds_left - seconds_after(context, self) - setting_up
        has_trials = is_first and solver_of(plan).trials != 0
        most = most_steps(plan) if plan.job.budget else distiller.steps
        steps = min(int(spare * (_SHARE_BEFORE_TRIALS if has_trials else 1) / each), most)
        if steps < _MIN_STEPS:
            context.progress.give_notice("The budget leaves no time for the polish.")
        journal.append("chose", choices={"steps": steps if steps >= _MIN_STEPS else 0})
        return int(journal.choices["steps"])


def _whitening_seconds(context: Context, distiller: Distiller) -> float:
    widths = moment_widths(context.plan.layout) if not distiller.rank else []
    return seconds_of(context, StageEstimate(eigen_operations=sum(x**3 for x in widths) / 4))


STAGE = Polishing()
