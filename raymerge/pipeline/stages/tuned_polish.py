"""The full polish of the trial that won among short ones."""

from dataclasses import replace

from raymerge.methods.assembly.candidate import Candidate
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.costs.pacing import spare_seconds
from raymerge.pipeline.polishing.entries import PolishEntries
from raymerge.pipeline.polishing.training import train
from raymerge.pipeline.stages.polish import Polishing, best_step, first_steps, recorded_schedule
from raymerge.pipeline.stages.polish_trials import rung_steps
from raymerge.training.distiller import Distiller
from raymerge.training.schedule import Schedule
from raymerge.training.tuning import Tuning


class TunedPolishing(Polishing):
    """With no time for more, it makes the winner's last short polish again, which was scored."""

    id = "polish"

    def _start(self, context: Context, state: State) -> Candidate | None:
        if not state.tuned:
            return super()._start(context, state)
        change = context.space(state).change(state.tuned.point)
        return replace(state.winner.candidate, change=change)

    def _tuning(self, context: Context, state: State) -> Tuning:
        if not state.tuned:
            return super()._tuning(context, state)
        return context.space(state).tuning(state.tuned.point)

    def _prepared(
        self, context: Context, state: State, start: Candidate, steps: int
    ) -> tuple[Distiller, PolishEntries]:
        distiller, entries = full = super()._prepared(context, state, start, steps)
        if not state.tuned or context.uses_only_what_is_stored:
            return full
        short, latest = rung_steps(context.plan)[len(state.tuned.rungs) - 1], entries.latest()
        is_further = (latest and latest.step >= short) or short >= steps
        is_made = entries.has(recorded_schedule(context, distiller.schedule, entries))
        has_time = spare_seconds(context, self) > state.tuned.costs["training_seconds"]
        if is_further or is_made or best_step(context, entries) == 0:
            return full
        if has_time and not context.budget.is_finishing:
            return full
        distiller, entries = super()._prepared(context, state, start, short)
        return replace(distiller, schedule=Schedule(short), keeps_best=False), entries

    def _stored_or_trained(
        self, context: Context, distiller: Distiller, start: Candidate, entries: PolishEntries
    ) -> Schedule | None:
        if distiller.schedule.steps == first_steps(context):
            return super()._stored_or_trained(context, distiller, start, entries)
        if not entries.has(distiller.schedule):
            train(context, distiller, start, entries, None)
            entries.checkpoints.remove()
        return distiller.schedule


STAGE = TunedPolishing()
