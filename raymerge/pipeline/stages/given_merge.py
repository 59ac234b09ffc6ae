"""Taking the job's own anchor and method as they are, for `raymerge merge`."""

from dataclasses import replace

from raymerge.evaluation.row_metrics import RowMetrics
from raymerge.methods.assembly.candidate import Candidate
from raymerge.methods.rules import given_scale
from raymerge.methods.solvers import solver_of
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.stages.stage import Stage
from raymerge.searching.selection import Choice


class GivenMerge(Stage):
    def run(self, context: Context, state: State) -> State:
        ((name, given),) = context.plan.anchors.items()
        anchor = Candidate(name, given_scale(given))
        merged = replace(anchor, change=solver_of(context.plan).given_change())
        unscored = RowMetrics({})
        return replace(
            state, chosen_anchor=Choice(anchor, unscored), chosen_winner=Choice(merged, unscored)
        )


STAGE = GivenMerge()
