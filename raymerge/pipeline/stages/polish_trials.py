"""A search whose trials are short polishes, with more steps and more rows at each rung."""

from dataclasses import fields, replace

from raymerge.methods.assembly.candidate import Candidate
from raymerge.methods.sizes import Sizes
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.costs.pacing import sizes_of
from raymerge.pipeline.costs.passes import pass_estimate
from raymerge.pipeline.costs.polish import polish_estimate, training_memory
from raymerge.pipeline.polishing.setup import distiller_of, whitening_for
from raymerge.pipeline.solver import solver_of
from raymerge.pipeline.stages.stage import StageEstimate
from raymerge.pipeline.stages.trials import Trials, promoted_share
from raymerge.runtime.polish_problem import PolishProblem
from raymerge.runtime.problem import Problem
from raymerge.searching.rungs import row_sets
from raymerge.tasks.plan import Plan
from raymerge.training.distiller import polish_steps

_LAST_RUNGS_SHARE, _MIN_STEPS = 0.25, 2
#: The journal's choice that says which limits the trials had when the full polish began.
_ENDED_UNDER = "trials_ended_under"


class PolishTrials(Trials):
    id = "trials"

    def estimate(self, sizes: Sizes) -> StageEstimate:
        plan, scoring, whole = sizes.plan, super().estimate(sizes), polish_estimate(sizes)
        training, survivors = training_memory(sizes), promoted_share(plan)
        memory = replace(
            pass_estimate("Trials: polish", training, sizes), host=sizes.model, shares_layers=True
        )
        steps = sum(count * survivors**rung for rung, count in enumerate(rung_steps(plan)))
        polishes = (solver_of(plan).trials or 0) * steps / polish_steps(plan)
        return replace(
            scoring,
            memory=[memory],
            operations=scoring.operations + polishes * whole.operations,
            model_operations=polishes * whole.model_operations,
        )

    def run(self, context: Context, state: State) -> State:
        state = super().run(context, state)
        if context.journal.ended and state.start and not self._starts_none(context):
            context.journal.append("chose", choices={_ENDED_UNDER: _limits(context.plan)})
        return state

    def _starts_none(self, context: Context) -> bool:
        # What is left of a budget would go to more trials, and a new winner would lose the polish.
        has_ended = context.journal.choices.get(_ENDED_UNDER) == _limits(context.plan)
        return has_ended or super()._starts_none(context)

    def _problem(self, context: Context, state: State, start: Candidate) -> Problem:
        problem, sizes = super()._problem(context, state, start), sizes_of(context)
        whitening = whitening_for(state, state.winner.candidate)
        return PolishProblem(
            **{each.name: getattr(problem, each.name) for each in fields(problem)},
            distiller=distiller_of(context, whitening, polish_steps(context.plan), False),
            steps=rung_steps(context.plan),
            memory=training_memory(sizes),
        )


def _limits(plan: Plan) -> list[float | None]:
    return [solver_of(plan).trials, plan.job.search.time]


def rung_steps(plan: Plan) -> list[int]:
    """List the steps of each rung's polish, which double up to a quarter of the full one's."""
    count, last = len(row_sets(plan, "validation")), _LAST_RUNGS_SHARE * polish_steps(plan)
    return [max(round(last / 2**below), _MIN_STEPS) for below in reversed(range(count))]


STAGE = PolishTrials()
