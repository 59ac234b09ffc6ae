"""Taking the job's own anchor as it is, for `raymerge merge`."""

from dataclasses import replace

from raymerge.evaluation.row_metrics import RowMetrics
from raymerge.methods.assembly.candidate import Candidate
from raymerge.methods.rules import given_scale
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.stages.stage import Stage
from raymerge.searching.selection import Choice
from raymerge.tasks.plan import Plan


class FixedAnchor(Stage):
    def applies(self, plan: Plan) -> bool:
        return plan.command != "search"

    def run(self, context: Context, state: State) -> State:
        ((name, given),) = context.plan.anchors.items()
        anchor = Candidate(name, given_scale(given))
        return replace(state, chosen_anchor=Choice(anchor, RowMetrics({})))


STAGE = FixedAnchor()
