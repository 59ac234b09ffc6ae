"""The polish: distilling the teachers into the winner, on a group of workers."""

import math
from dataclasses import replace

from raymerge.methods.assembly.candidate import Candidate
from raymerge.methods.sizes import Sizes
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.pipeline.context import Context, Polished, State
from raymerge.pipeline.costs.pacing import POLISH_SHARE, seconds_of, sizes_of, spare_seconds
from raymerge.pipeline.costs.polish import polish_estimate
from raymerge.pipeline.polishing.entries import PolishEntries
from raymerge.pipeline.polishing.setup import distiller_of, whitening_for
from raymerge.pipeline.polishing.training import TimeLimit, train
from raymerge.pipeline.solver import solver_of
from raymerge.pipeline.stages.stage import SMOKE_STEPS, Stage, StageEstimate
from raymerge.storage import paths
from raymerge.tasks.plan import Plan
from raymerge.training.distiller import Distiller, most_steps, polish_steps
from raymerge.training.divergence import USUAL_TEMPERATURE
from raymerge.training.schedule import Schedule
from raymerge.training.tuning import Tuning


class Polishing(Stage):
    paces_itself = True

    def applies(self, plan: Plan) -> bool:
        return bool(plan.polish)

    def estimate(self, sizes: Sizes) -> StageEstimate:
        return polish_estimate(sizes)

    def cut(self, plan: Plan) -> str | None:
        is_forced = plan.polish and plan.polish.keep == "always" and _has_its_own_steps(plan)
        return None if is_forced else "There was no time for the polish."

    def shrink(self, plan: Plan) -> Plan:
        keys = {"steps": SMOKE_STEPS, "replanned": None}
        return replace(plan, polish=plan.polish and plan.polish.model_copy(update=keys))

    def run(self, context: Context, state: State) -> State:
        plan, asked = context.plan, context.plan.polish
        start, steps = self._start(context, state), first_steps(context)
        if not (asked and start and steps):
            return state
        distiller, entries = self._prepared(context, state, start, steps)
        rank = distiller.parameters.rank
        state = replace(state, scratch=(*state.scratch, entries.checkpoints))
        whole = entries.model(Schedule(distiller.schedule.steps))
        with context.exclusively([entries.checkpoints, whole], "polish"):
            if not (schedule := self._stored_or_trained(context, distiller, start, entries)):
                if best_step(context, entries) == 0:
                    state = state.reporting(polish={"kept": False, "steps": 0, "rank": rank})
                elif not context.budget.is_finishing:
                    context.budget.cuts += filter(None, [self.cut(plan)])
                return replace(state, start=None) if _has_trials_on_it(context) else state
            distiller = replace(distiller, schedule=schedule)
        usual = steps if _has_its_own_steps(plan) else polish_steps(replace(plan, polish=None))
        if context.pace and schedule.last_step < usual and not best_step(context, entries):
            context.budget.cuts.append(f"The polish made {schedule.last_step} of {usual} steps.")
        artifact = entries.model(schedule)
        model = Checkpoint(paths.readable_model(artifact.folder))
        polished = Polished(model, distiller, start)
        return replace(state, polished=polished, scratch=(*state.scratch, artifact))

    def _start(self, context: Context, state: State) -> Candidate | None:
        return solver_of(context.plan).polish_start(state.winner.candidate, bool(state.solution))

    def _tuning(self, context: Context, state: State) -> Tuning:
        assert context.plan.polish
        return Tuning.of(context.plan.polish)

    def _prepared(
        self, context: Context, state: State, start: Candidate, steps: int
    ) -> tuple[Distiller, PolishEntries]:
        """Return the distiller of a polish with this many steps, and its entries in the store."""
        asked, whitening = context.plan.polish, whitening_for(state, start)
        assert asked
        keeps_best = asked.keep != "always" and not _has_trials_on_it(context)
        distiller = distiller_of(context, whitening, steps, keeps_best)
        distiller = replace(distiller, tuning=self._tuning(context, state))
        settings = steps, asked.learning_rate, distiller.parameters.rank, distiller.seed
        sources = context.key_of(state, start), context.distillation.key
        rates = ["adaptive"] if distiller.adapts else {asked.rate_factor} - {None, 1}
        tuned = filter(None, [distiller.tuning.to_keys()])
        loss = [] if asked.temperature == USUAL_TEMPERATURE else [("at", asked.temperature)]
        key = *sources, settings, whitening and whitening.key, *rates, *tuned, *loss
        entries = PolishEntries(context.store, context.hold, key)
        return entries.slowed(distiller), entries

    def _stored_or_trained(
        self, context: Context, distiller: Distiller, start: Candidate, entries: PolishEntries
    ) -> Schedule | None:
        """Store the polish as far as there is time for it, and return that model's schedule."""
        schedule, limit = recorded_schedule(context, distiller.schedule, entries), None
        if best_step(context, entries) == 0:
            return None
        if entries.has(schedule):
            return schedule
        if _has_trials_on_it(context):
            # Their scores hold for that very polish, so it is made whole or not at all.
            if not (context.has_unreported_trials or self._has_time(context)):
                return None
        elif context.budget.is_finishing:
            if not (latest := entries.resumable(distiller.schedule, adopts=True)):
                return None
            schedule = replace(distiller.schedule, revisions=latest.revisions, stop_at=latest.step)
        elif entries.has(distiller.schedule):
            return distiller.schedule
        else:
            schedule, limit = distiller.schedule, self._time_limit(context, distiller.schedule)
            if limit and limit.end <= context.budget.elapsed:
                return None
        trained = train(context, replace(distiller, schedule=schedule), start, entries, limit)
        # After `--finish` the checkpoint stays, so that the run can still go on from it.
        if not context.budget.is_finishing:
            entries.checkpoints.remove()
        return trained

    def _time_limit(self, context: Context, schedule: Schedule) -> TimeLimit | None:
        plan = context.plan
        if not (context.pace and self.cut(plan)):
            return None
        has_trials = plan.polish and plan.polish.first and solver_of(plan).trials != 0
        seconds = spare_seconds(context, self) * (POLISH_SHARE if has_trials else 1)
        # GPU-hours are only a limit, and so are the job's own steps.
        may_grow = plan.job.budget and not _has_its_own_steps(plan)
        most = most_steps(plan) if may_grow else schedule.last_step
        return TimeLimit(context.budget.elapsed + seconds, min(most, schedule.stop_at or most))

    def _has_time(self, context: Context) -> bool:
        needed = seconds_of(context, self.estimate(sizes_of(context))) if context.pace else 0
        return not context.budget.is_finishing and spare_seconds(context, self) >= needed


def _has_its_own_steps(plan: Plan) -> bool:
    return bool(plan.polish and "steps" in plan.polish.model_fields_set)


def first_steps(context: Context) -> int:
    """Return the steps that the polish starts out with. Release 0.2.0 kept them in the journal."""
    steps = polish_steps(context.plan)
    return (
        steps if _has_its_own_steps(context.plan) else context.journal.choices.get("steps", steps)
    )


def recorded_schedule(context: Context, planned: Schedule, entries: PolishEntries) -> Schedule:
    """Return the schedule that an earlier start's budget gave this polish, if there is one."""
    journal, has_trials = context.journal, _has_trials_on_it(context)
    key, revisions = journal.choices.get("replanned", (None, ()))
    # The key changes when the rounds are made again, and the trials' polish must not.
    if key and (has_trials or key == entries.checkpoints.key):
        planned = replace(planned, revisions=tuple(map(tuple, revisions)))
    if best := best_step(context, entries):
        planned = replace(planned, stop_at=best)
    key, step = journal.choices.get("stop_at", (None, math.inf))
    if has_trials or key == entries.checkpoints.key:
        step = min(journal.polished_steps or step, planned.last_step)
        return replace(planned, stop_at=step)
    return planned


def best_step(context: Context, entries: PolishEntries) -> int | None:
    """Return the step that the held-out rows chose for this polish, if it wasn't the last."""
    key, step = context.journal.choices.get("best_step", (None, None))
    is_forced = context.plan.polish and context.plan.polish.keep == "always"
    return step if key == entries.checkpoints.key and not is_forced else None


def _has_trials_on_it(context: Context) -> bool:
    asked, journal = context.plan.polish, context.journal
    return bool(asked and asked.first and journal.reports) and journal.polished_steps != 0


STAGE = Polishing()
