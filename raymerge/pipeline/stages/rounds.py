"""The rounds of two-sided BMM: measure moments, solve with them, and step toward the solution."""

import logging
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from raymerge.config.units import duration
from raymerge.methods.sizes import Sizes, moment_widths
from raymerge.methods.two_sided.forms import (
    has_responses,
    moment_bytes,
    moment_rank,
    response_bytes,
)
from raymerge.methods.two_sided.rounds import (
    HELD_OUT_ROWS,
    PROBED_STEPS,
    ROUND_ROWS,
    SOLVER_STEPS,
    Iterate,
    Round,
    best_step,
    plan_rounds,
)
from raymerge.pipeline.context import Context, Solution, State
from raymerge.pipeline.stages.stage import (
    SMOKE_STEPS,
    MemoryEstimate,
    Stage,
    StageEstimate,
    with_job,
)
from raymerge.runtime.worker import Work, Worker
from raymerge.storage.store import Store
from raymerge.tasks.plan import Plan

log = logging.getLogger(__name__)
_SOLVER_COPIES = 10


class Rounds(Stage):
    def applies(self, plan: Plan) -> bool:
        return plan.job.method.is_two_sided

    def estimate(self, sizes: Sizes) -> StageEstimate:
        plan, widths, moments = sizes.plan, moment_widths(sizes.layout), moment_bytes(sizes.plan)
        count, teachers = plan.job.method.rounds, len(plan.calibration_sets)
        # The sums, their moments and the last teacher's; and probes, if they are compact.
        sums = moments / teachers * (4 if moment_rank(plan) else 3)
        measuring = MemoryEstimate(
            "Rounds: moments",
            3 * sizes.tensor,
            sizes.student(trains=False) + sizes.backward + sums,
            "set `method.moments: compact` with a lower `method.rank`, or use `method: bmm`",
        )
        solving = MemoryEstimate(
            "Rounds: solves",
            2 * sizes.layer + response_bytes(plan) / sizes.layout.depth,
            16 * max(widths) ** 2 + _SOLVER_COPIES * sizes.matrix,
            "use `method: bmm`",
            Work.TENSORS,
        )
        a_row_of_each = sum(sizes.row_operations)
        summing = ROUND_ROWS * a_row_of_each / sizes.token_operations * moments / 2 / teachers
        dense_terms = moments / 4 / sum(width**2 for width in widths)
        solve = (SOLVER_STEPS + 1) * 2 * sizes.product_operations * (dense_terms + 1)
        passes = 2 * ROUND_ROWS + HELD_OUT_ROWS * len(PROBED_STEPS)
        return StageEstimate(
            [measuring, solving],
            operations=count * (summing + solve),
            model_operations=count * passes * a_row_of_each,
            stored=min(count, 2) * (8 * sizes.solved + moments) + response_bytes(plan),
            # The model is filled for each teacher and each probed step, from three sources.
            traffic=count * (teachers + len(PROBED_STEPS)) * 3 * 4 * sizes.parameters,
        )

    def shrink(self, plan: Plan) -> Plan:
        return with_job(plan, "method", rounds=min(plan.job.method.rounds, SMOKE_STEPS))

    def run(self, context: Context, state: State) -> State:
        plan, store, anchor = context.plan, context.store, state.anchor.candidate
        method, rank = plan.job.method, moment_rank(plan)
        log.info("Moments: %s.", f"compact, of rank {rank}" if rank else "dense")
        start = Iterate(context.preparation.anchors[anchor.anchor].artifact, anchor.anchor_scale)
        options = method.rounds, rank, method.ridge, has_responses(plan)
        rounds = plan_rounds(context.distillation, store, start, *options)
        artifacts = [x for each in rounds for x in (*each.moment_artifacts, each.path)]
        with context.making_alone(artifacts, "rounds"):
            reached, done = _latest_stored(rounds, start, store)
            for each in rounds[done:]:
                started = time.monotonic()
                if each is rounds[-1]:
                    store.remember("makings", each.path.key, uuid.uuid4().hex)
                step = _run_round(context, each, reached)
                if left := len(rounds) - 1 - each.number:
                    log.info(
                        "Rounds: about %s left.", duration(left * (time.monotonic() - started))
                    )
                store.remember("steps", each.path.key, step)
                # Nothing reads a round once the next has ended, and each is larger than the model.
                for artifact in (reached.path, *each.earlier_moments) if reached.path else ():
                    artifact.remove()
                reached = each.reached(start, step)
            solution = Solution(reached, rounds[-1], store.recall("makings", rounds[-1].path.key))
        state = state.counting(len(rounds) - done, len(rounds))
        return replace(state, solution=solution, scratch=(*state.scratch, *artifacts))


def _latest_stored(rounds: Sequence[Round], start: Iterate, store: Store) -> tuple[Iterate, int]:
    """Return what the latest round that the store holds whole reached, and the rounds done."""
    for each in reversed(rounds):
        step, artifacts = store.recall("steps", each.path.key), (each.path, *each.moment_artifacts)
        if step is not None and all(x.has(layer.name) for x in artifacts for layer in each.layers):
            return each.reached(start, step), each.number + 1
    return start, 0


def _run_round(context: Context, each: Round, start: Iterate) -> float:
    """Run one round, and return the step to take toward its solution."""
    executor, data = context.executor, each.distillation
    workers, everyone = executor.concurrency(Work.MODEL), range(len(data.calibration_sets))
    missing = [
        index
        for index, artifact in enumerate(each.moment_artifacts)
        if not all(artifact.has(layer.name) for layer in each.layers)
    ]

    def run(function: Callable[[Worker, Any], Any], items: Sequence[Any], work: Work) -> list[Any]:
        return [result for _, result in executor.map(function, items, work)]

    title = f"Round {each.number + 1} of {context.plan.job.method.rounds}"
    with context.progress.bar(title, 3) as advance:
        shares = data.share_out(missing, workers)
        run(lambda worker, share: each.measure(worker.model, start, share), shares, Work.MODEL)
        advance("Moments measured.")
        run(lambda _, layer: each.solve(start, layer), each.layers, Work.TENSORS)
        advance("Solved.")
        shares = data.share_out(everyone, workers)
        parts = run(lambda worker, x: each.divergences(worker.model, start, x), shares, Work.MODEL)
        found = [losses for _, losses in sorted(item for part in parts for item in part.items())]
        weights = [calibration_set.weight for calibration_set in data.calibration_sets]
        means = [fmean(at_step, weights) for at_step in zip(*found, strict=True)]
        step = best_step(means)
        advance(f"Step {step:g}, from a held-out KL of {means[0]:.4f}.")
    return step


STAGE = Rounds()
