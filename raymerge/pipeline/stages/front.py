"""Writing a recipe for each trial on the trade-off front, and the search's summary."""

from dataclasses import replace

from raymerge.pipeline.context import Context, State
from raymerge.pipeline.stages.stage import Stage
from raymerge.report.recipe import write_recipe
from raymerge.report.result import search_summary
from raymerge.searching.front import pareto_front
from raymerge.searching.selection import Choice


class Front(Stage):
    def run(self, context: Context, state: State) -> State:
        plan, space, front = state.as_run(context.plan), context.space(state), []
        distiller = state.polished.distiller if state.polished else None
        start = state.start
        with context.output.replacing("front") as folder:
            for trial in pareto_front(context.journal.ended):
                name = f"trial-{trial.number}.yaml"
                candidate = replace(start, change=space.change(trial.point))
                write_recipe(
                    folder / name, plan, candidate, distiller if start.is_polished else None
                )
                rows = context.validation_scores(state, Choice(candidate, trial.row_metrics))
                scores = state.objective.summary(rows)
                front.append(
                    {"trial": trial.number, "recipe": f"front/{name}", "validation": scores}
                )
        summary = search_summary(context.journal, state.winner, space, state.objective)
        return state.reporting(search=summary | {"method": plan.job.method.name, "front": front})


STAGE = Front()
