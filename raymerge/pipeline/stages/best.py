"""Setting this start's winner against the base, and against the model that is exported already."""

import logging
from dataclasses import replace
from typing import Any

from raymerge.config.tasks import SPLITS
from raymerge.pipeline.context import Best, Context, State
from raymerge.pipeline.exported import Exported
from raymerge.pipeline.stages.stage import Stage
from raymerge.report.recipe import BASE_METHOD, as_yaml, read_recipe, recipe_of, recipe_of_base
from raymerge.searching.selection import merit
from raymerge.storage.output.folder import REPLIES

log = logging.getLogger(__name__)
#: The keys of a recipe that say where its inputs lie, which may have moved since.
_PLACES = ("base", "experts", "tasks", "tokenizer")


class ChoosingBest(Stage):
    def run(self, context: Context, state: State) -> State:
        best = _of_this_start(context, state)
        if exported := context.exported:
            earlier = _earlier(context, state, exported, best)
            if not _replaces(context, state, best, earlier):
                log.info("Nothing beat the model that was exported earlier, so it stays.")
                if earlier.recipe == exported.recipe and _is_reported(context, exported):
                    return replace(state, is_settled=True)
                best = earlier
        if best.origin != "winner":
            # The polish and its two sides belong to a model that isn't the run's.
            result = {key: value for key, value in state.result.items() if key != "polish"}
            state = replace(state, models={"anchor": state.models["anchor"]}, result=result)
        recipe = read_recipe(best.recipe)
        if best.origin == "earlier" and isinstance(polish := recipe.get("polish"), dict):
            total = [polish.get("steps"), *dict(polish.get("replanned") or {}).values()][-1]
            steps, rank = polish.get("stop_at") or total, polish.get("rank")
            state = state.reporting(polish={"kept": True, "steps": steps, "rank": rank})
        models = {"merged": (best.model, best.validation)} | dict(state.models)
        is_base = best.origin != "winner" and recipe.get("method") == BASE_METHOD
        method = "base" if is_base else _method_name(recipe)
        return replace(state, chosen_best=best, models=models).reporting(method=method)


def _of_this_start(context: Context, state: State) -> Best:
    """Return the winner, or in a search the base if that scores higher."""
    plan, winner = state.as_run(context.plan), state.winner
    distiller = state.polished.distiller if state.polished and winner.is_polished else None
    recipe, validation = recipe_of(plan, winner.candidate, distiller), state.models["merged"][1]
    if plan.command == "search":
        of_base = context.evaluator(state).whole("Base on validation rows", plan.base, "validation")
        if merit(of_base, state.objective) > merit(validation, state.objective):
            return Best(plan.base, as_yaml(recipe_of_base(recipe)), of_base, "base")
    return Best(winner.model, as_yaml(recipe), validation, "winner")


def _earlier(context: Context, state: State, exported: Exported, today: Best) -> Best:
    # Scored again, since another budget gives other rows.
    title = "Exported model on validation rows"
    validation = context.evaluator(state).whole(title, exported.model, "validation")
    old, new = read_recipe(exported.recipe), read_recipe(today.recipe)
    moved = old | {key: new[key] for key in _PLACES if key in old and key in new}
    return Best(
        exported.model, as_yaml(moved) if moved != old else exported.recipe, validation, "earlier"
    )


def _replaces(context: Context, state: State, best: Best, earlier: Best) -> bool:
    """Whether `best` wins on validation rows, or is the earlier model again and no worse."""
    if not best.validation:
        return not context.budget.is_finishing
    ours, theirs = (merit(each.validation, state.objective) for each in (best, earlier))
    new, old = read_recipe(best.recipe), read_recipe(earlier.recipe)
    is_same = all(new.get(key) == old.get(key) for key in ("method", "polish", "rows"))
    if is_same or ours != theirs:
        return ours >= theirs
    # Scores often tie near the experts' own, where nearness to them still shows a gain.
    title, models = "Tied models on validation rows", (best.model, earlier.model)
    near, far = (state.objective.proxy_score(context.scored(state, title, x)) for x in models)
    return near > far


def _is_reported(context: Context, exported: Exported) -> bool:
    """Whether the earlier files are whole, and of this model on today's rows and trials."""
    if not exported.is_intact or not (context.output.place / "recipe.yaml").exists():
        return False
    plan, result = context.plan, context.reported
    if not result or result.get("weights", exported.weights) != exported.weights:
        return False
    trials = len(context.journal.ended)
    shows_rows = (context.output.place / REPLIES).exists()
    return (
        trials in (0, result.get("search", {}).get("trials"))
        and (plan.job.report.rows or not shows_rows)
        and all(
            result["scores"]["merged"][split].get("rows", {})
            == {task.name: len(task.examples[split]) for task in plan.tasks_with(split)}
            for split in SPLITS
        )
    )


def _method_name(recipe: dict[str, Any]) -> str:
    method = recipe.get("method") or "unknown"
    return str(method.get("name") if isinstance(method, dict) else method)


STAGE = ChoosingBest()
