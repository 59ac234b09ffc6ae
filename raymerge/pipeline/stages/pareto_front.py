"""Writing a recipe for each trial on the trade-off front, and the search's summary."""

from dataclasses import replace

from raymerge.methods.assembly.candidate import Candidate
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.stages.stage import Stage
from raymerge.report.recipe import write_recipe
from raymerge.report.result import Result, search_summary
from raymerge.searching.front import pareto_front
from raymerge.searching.selection import Choice
from raymerge.tasks.plan import Plan


class ParetoFront(Stage):
    def applies(self, plan: Plan) -> bool:
        return plan.command == "search"

    def run(self, context: Context, state: State) -> State:
        journal, origin = context.journal, state.best.origin
        if state.tuned:
            # No recipe makes a trial's model, whose rungs each had a polish of their own.
            front = []
        elif state.start and (journal.ended or origin != "earlier"):
            front = _write_front(context, state, state.start)
        else:
            # This start has no trials that it can make, so the earlier recipes stay.
            front = (context.reported or {}).get("search", {}).get("front", [])
        winner = state.winner
        if state.tuned and winner.trial:
            # The first trial compares with another short polish, and not with the full one.
            winner = replace(winner, row_metrics=winner.trial.row_metrics)
        summary = search_summary(journal, winner, context.space(state), state.objective)
        if origin != "winner":
            summary |= {"winner": origin, "gain": {}, "at_bounds": []}
        method = context.plan.job.method.name
        return state.reporting(
            search=summary | {"method": method, "front": front, "solved": bool(state.solution)}
        )


def _write_front(context: Context, state: State, start: Candidate) -> list[Result]:
    plan, space, front = state.as_run(context.plan), context.space(state), []
    distiller = state.polished.distiller if state.polished and start.is_polished else None
    with context.output.replacing("front") as folder:
        for trial in pareto_front(context.journal.ended):
            name = f"trial-{trial.number}.yaml"
            candidate = replace(start, change=space.change(trial.point))
            write_recipe(folder / name, plan, candidate, distiller)
            rows = context.validation_scores(state, Choice(candidate, trial.row_metrics))
            scores = state.objective.summary(rows)
            front.append({"trial": trial.number, "recipe": f"front/{name}", "validation": scores})
    return front


STAGE = ParetoFront()
