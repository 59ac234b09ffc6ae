"""The search itself: Ray Tune's trials, with BoTorch's points and ASHA's rungs."""

import logging
from contextlib import suppress
from dataclasses import replace

from raymerge.errors import RaymergeError
from raymerge.methods.assembly.candidate import Candidate
from raymerge.methods.sizes import Sizes
from raymerge.methods.space import Space
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.costs.pacing import TrialDeadline
from raymerge.pipeline.costs.scoring import (
    assembled_bytes,
    halving_operations,
    uploaded_bytes,
)
from raymerge.pipeline.solver import solver_of
from raymerge.pipeline.stages.stage import SMOKE_STEPS, Stage, StageEstimate, with_job
from raymerge.report.trials import Refresher, write_trials
from raymerge.runtime.problem import Problem
from raymerge.searching.dispatcher import TrialBudget
from raymerge.searching.journal import Trial
from raymerge.searching.rungs import row_sets
from raymerge.storage.output.folder import TRACKERS
from raymerge.tasks.plan import Plan

log = logging.getLogger(__name__)
_SMOKE_FIRST_RUNG = 8


class Trials(Stage):
    paces_itself = True

    def applies(self, plan: Plan) -> bool:
        return plan.command == "search"

    def cut(self, plan: Plan) -> str:
        return "There was no time for any trial."

    def estimate(self, sizes: Sizes) -> StageEstimate:
        search, count = sizes.plan.job.search, solver_of(sizes.plan).trials or 0
        return StageEstimate(
            max_workers=count or None,
            operations=count * solver_of(sizes.plan).costs(sizes).trial_operations,
            scoring_operations=count * halving_operations(sizes, promoted_share(sizes.plan)),
            uploads=uploaded_bytes(sizes, count, assembled_bytes(sizes)),
            seconds=search.time if search.time and not search.trials else 0,
        )

    def shrink(self, plan: Plan) -> Plan:
        rungs = {"first_rung": _SMOKE_FIRST_RUNG, "reduction": 2}
        return with_job(plan, "search", trials=SMOKE_STEPS, time=None, **rungs)

    def run(self, context: Context, state: State) -> State:
        plan, journal, objective = context.plan, context.journal, state.objective
        asked, solver = plan.job.search, solver_of(plan)
        limit = TrialDeadline(context, self)
        budget = TrialBudget(solver.trials, asked.time, limit.is_near)
        space, tasks = context.space(state), [task.name for task in plan.tasks_with("validation")]

        def write_table() -> None:
            path = context.output.folder / "trials.csv"
            write_trials(path, journal.ended, objective, tasks, space.dimensions)
            context.output.publish(path.name)

        table = Refresher(write_table)
        if not state.start or self._starts_none(context):
            table.refresh()
            return state
        if plan.polish and plan.polish.first and journal.polished_steps is None:
            made = state.polished if state.start.is_polished else None
            steps = made.distiller.schedule.last_step if made else 0
            journal.append("chose", choices={"polished_steps": steps})
        recorded = [] if journal.trials else _record_start(context, state, state.start, space)
        table.refresh()
        if limit.is_near() and not journal.ended:
            context.budget.cuts.append(self.cut(plan))
        if limit.is_near() or budget.is_spent(len(journal.ended), journal.search_seconds):
            return state
        # Only a search needs Tune and BoTorch, which take seconds to import.
        from raymerge.runtime.tune.trackers import TrackerRelay
        from raymerge.runtime.tune.trials import run_trials

        problem, trackers = self._problem(context, state, state.start), []
        if plan.job.trackers.model_fields_set:
            folder = context.output.folder / TRACKERS
            trackers.append(TrackerRelay(plan.job.trackers, folder, journal, objective, recorded))
        completed = [
            objective.value(t.row_scores) for t in journal.ended if t.status == "completed"
        ]
        start = objective.value(state.anchor.row_scores)
        penalty = ", less any penalty for a floor" * plan.job.has_floor
        limits = (
            limit.seconds_left if context.pace else None,
            asked.time and asked.time - journal.search_seconds,
        )
        allowed = min(filter(None, limits), default=None)
        with context.progress.bar("Trials", budget.trials, len(journal.ended), allowed) as advance:

            def on_ended(trial: Trial) -> None:
                table.note_change()
                limit.note_end(trial)
                if trial.error:
                    log.info("Trial %d failed: %s", trial.number, trial.error)
                if trial.status == "completed":
                    completed.append(objective.value(trial.row_scores))
                advance(f"Best {max(completed, default=0):.4f}, anchor {start:.4f}{penalty}.")

            try:
                hooks = on_ended, table.refresh_if_due, trackers
                run_trials(problem, context.executor, journal, budget, *hooks)
            except BaseException:
                # The first error is the one to see.
                with suppress(RaymergeError):
                    table.refresh()
                raise
            table.refresh()
        context.output.add(TRACKERS)
        if limit.is_near():
            log.info("No more trials start: the rest of the budget is for finishing.")
            if "trials" in asked.model_fields_set and len(journal.ended) < (asked.trials or 0):
                context.budget.cuts.append(
                    f"{len(journal.ended)} of {asked.trials} trials were run."
                )
        return state

    def _starts_none(self, context: Context) -> bool:
        return context.budget.is_finishing or solver_of(context.plan).trials == 0

    def _problem(self, context: Context, state: State, start: Candidate) -> Problem:
        plan, space = context.plan, context.space(state)
        rungs, lagging = row_sets(plan, "validation"), _lagging(plan, state)
        return Problem(plan.job.search, space, start, rungs, state.grader, state.objective, lagging)


def promoted_share(plan: Plan) -> float:
    """Return the share of trials that are expected to pass each rung."""
    # ASHA promotes more than its share while its rungs are nearly empty.
    return 1.2 / plan.job.search.reduction


def _record_start(context: Context, state: State, start: Candidate, space: Space) -> list[Trial]:
    """Enter the job's own point as the first trial, if judging the polish has scored it."""
    point, winner, journal = space.start(), state.winner, context.journal
    first = replace(start, change=space.change(point))
    if not state.polished or winner.candidate != first:
        return []
    evaluator = context.evaluator(state)
    asked = [(winner.candidate, rung) for rung in range(len(evaluator.row_sets["validation"]))]
    scored = evaluator.rungs("The first trial", asked)
    journal.append("suggested", trial=0, point=point, at=0, seconds=0)
    for rung in scored:
        journal.append("rung", trial=0, at=0, costs={}, engine_id=None, **rung.to_record())
    journal.append("ended", trial=0, at=0, status="completed")
    return journal.ended


def _lagging(plan: Plan, state: State) -> list[str]:
    """Name the experts of the tasks that hold back the best model which has been scored."""
    behind = state.objective.lagging(state.winner.row_scores or state.anchor.row_scores)
    owners = {task.expert or plan.base for task in plan.tasks if task.name in behind}
    names = [expert.name for expert in plan.experts if expert.checkpoint in owners]
    return names + [each.name for each in plan.calibration_sets if each.teacher in owners]


STAGE = Trials()
