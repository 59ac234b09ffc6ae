"""Choosing the anchor and its scale on validation rows, by successive halving."""

import logging
from dataclasses import replace
from functools import partial

from raymerge.methods.assembly.candidate import Candidate
from raymerge.methods.rules import given_scale, rule_of
from raymerge.methods.sizes import Sizes
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.costs.scoring import anchor_bytes, halving_operations, uploaded_bytes
from raymerge.pipeline.stages.stage import Stage, StageEstimate
from raymerge.searching.journal import row_metrics_in
from raymerge.searching.selection import Choice, choose_anchor
from raymerge.tasks.plan import Plan

log = logging.getLogger(__name__)


class AnchorChoice(Stage):
    def applies(self, plan: Plan) -> bool:
        return plan.command == "search"

    def estimate(self, sizes: Sizes) -> StageEstimate:
        count = len(_candidates(sizes.plan))
        # The first is scored on all rows.
        others = (count - 1) * halving_operations(sizes, 0.5)
        return StageEstimate(
            scoring_operations=sizes.split_operations["validation"] + others,
            uploads=uploaded_bytes(sizes, count, anchor_bytes(sizes)),
        )

    def run(self, context: Context, state: State) -> State:
        if recorded := context.journal.anchor:
            candidate = Candidate(recorded["name"], recorded["scale"])
            return replace(state, chosen_anchor=Choice(candidate, row_metrics_in(recorded)))
        method, objective = context.plan.job.method, state.objective
        evaluator, candidates = context.evaluator(state), _candidates(context.plan)
        rung_count, score = (
            len(evaluator.row_sets["validation"]),
            partial(evaluator.rungs, "Anchors"),
        )
        choice = choose_anchor(candidates, rung_count, score, objective)
        name, scale = choice.candidate.anchor, choice.candidate.anchor_scale
        record = {"objective": objective.value(choice.row_scores), **choice.row_metrics.to_record()}
        context.journal.append("anchor", name=name, scale=scale, **record)
        mean = objective.mean(choice.row_scores)
        log.info("The anchor, %s at scale %g, scores %.4f on validation.", name, scale, mean)
        scales = [candidate.anchor_scale for candidate in candidates]
        if len(set(scales)) > 1 and scale in (min(scales), max(scales)):
            log.info(
                "That is the edge of its grid: try `%s.scale` with another --out.",
                method.anchor_key,
            )
        return replace(state, chosen_anchor=choice)


def _candidates(plan: Plan) -> list[Candidate]:
    """List each anchor's default scale first, and then the nearest, which is how ties break."""
    candidates = []
    for name, anchor in plan.anchors.items():
        default = given_scale(anchor)
        is_open = anchor.scale is None and plan.job.method.searches_anchor_scale
        scales = rule_of(anchor).scales if is_open else ()
        ordered = sorted({default, *scales}, key=lambda scale: (abs(scale - default), scale))
        candidates += [Candidate(name, scale) for scale in ordered]
    return candidates


STAGE = AnchorChoice()
