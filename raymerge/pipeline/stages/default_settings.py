"""Taking the job's own method as the model, which a search then has to beat."""

from dataclasses import replace

from raymerge.evaluation.row_metrics import RowMetrics
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.solver import solver_of
from raymerge.pipeline.stages.stage import Stage
from raymerge.searching.selection import Choice


class DefaultSettings(Stage):
    def run(self, context: Context, state: State) -> State:
        solver = solver_of(context.plan)
        if solver.solves and not state.solution:
            return replace(state, chosen_winner=state.anchor)
        state = replace(state, start=state.anchor.candidate)
        if (change := solver.default_change()) is None:
            return replace(state, chosen_winner=state.anchor)
        merged = replace(state.anchor.candidate, change=change)
        return replace(state, chosen_winner=Choice(merged, RowMetrics({})))


STAGE = DefaultSettings()
