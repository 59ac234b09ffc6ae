"""The rounds of two-sided BMM: measure moments, solve with them, and step toward the solution."""

import logging
import math
import time
import uuid
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace

from raymerge.config.units import duration
from raymerge.methods.sizes import Sizes, moment_widths
from raymerge.models.memory import FreeMemory
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.costs.pacing import sizes_of, spare_seconds
from raymerge.pipeline.costs.passes import (
    backward_memory,
    batch_count,
    offloaded_uploads,
    pass_estimate,
)
from raymerge.pipeline.costs.polish import held_out_operations
from raymerge.pipeline.costs.scoring import every_anchor_bytes
from raymerge.pipeline.stages.stage import (
    SMOKE_STEPS,
    MemoryEstimate,
    Stage,
    StageEstimate,
    with_job,
)
from raymerge.runtime.executor import GroupWork
from raymerge.runtime.worker import Work
from raymerge.solvers.two_sided.forms import (
    has_responses,
    moment_bytes,
    moment_rank,
    response_bytes,
    response_rank,
)
from raymerge.solvers.two_sided.options import options_in
from raymerge.solvers.two_sided.owned_layers import kept_bytes
from raymerge.solvers.two_sided.rounds import (
    PROBED_STEPS,
    ROUND_ROWS,
    SOLVER_STEPS,
    Iterate,
    Round,
    plan_rounds,
    round_rows,
)
from raymerge.solvers.two_sided.rounds_member import STEPS_A_ROUND, RoundsWork
from raymerge.solvers.two_sided.solution import RoundsSolution
from raymerge.storage.store.artifacts import Store
from raymerge.tasks.plan import Plan
from raymerge.training.arrangement import Parallelism, PassMemory
from raymerge.training.group import Group, Step

log = logging.getLogger(__name__)
_LOADING_COPIES, _SUM_COPIES, _USUAL_ROUNDS = 3, 3, 3
# Past this, a worker has too few of a set's rows to fill a batch.
_MAX_WORKERS = ROUND_ROWS // 4
# Of a budget. The rest is for the polish and the trials.
_SHARE_OF_SPARE_TIME = 0.5


class Rounds(Stage):
    id = "rounds"

    def cut(self, plan: Plan) -> str:
        return "There was no time to finish the rounds, and so none for the polish or the trials."

    def estimate(self, sizes: Sizes) -> StageEstimate:
        plan, widths, moments = sizes.plan, moment_widths(sizes.layout), moment_bytes(sizes.plan)
        method, teachers = options_in(plan.job), len(plan.calibration_sets)
        count = min(method.rounds, _USUAL_ROUNDS) if method.stops_early else method.rounds
        workers, passes = min(sizes.workers, _MAX_WORKERS), _pass_memory(sizes)
        chosen, memory = passes.choose(sizes.room, workers), _memory(sizes, passes)
        sets = zip(sizes.row_operations, plan.calibration_sets, strict=True)
        measured = sum(each * len(round_rows(len(x.rows), 0)) for each, x in sets)
        held_out = held_out_operations(sizes)
        tokens = measured / sizes.token_operations
        summing = tokens * moments / teachers * sizes.token_width / sum(widths)
        # A compact moment's product is two of its rank, and a dense one's sum is half of one.
        summing, products = (summing, 2) if moment_rank(plan) else (summing / 3, 1)
        sides = sum(
            2 * math.prod(x.shapes[name]) * sum(x.shapes[name])
            for x in sizes.layout.layers
            for name in x.solved
        )
        terms = min(products * moments / 4 / sum(width**2 for width in widths), teachers)
        solve = sides * (SOLVER_STEPS + (SOLVER_STEPS + 1) * terms) + sum(w**3 for w in widths) / 3
        loads, saved = teachers + len(PROBED_STEPS), 4 * sizes.solved + moments
        # Each load reads the merge and the base, and an expert or the solution.
        used = loads * (4 * sizes.parameters + sizes.checkpoints(2)) + sizes.checkpoints(teachers)
        spare = max(sizes.room - memory.device, 0)
        # A batch fetches each offloaded layer twice. It fetches the offloaded sums and their
        # probes, and sends the sums back.
        is_recomputed, batches = (
            chosen.way != Parallelism.REPLICAS,
            batch_count(sizes, chosen, tokens),
        )
        layers, sums = passes.offloaded(chosen.way, workers), passes.sums * is_recomputed
        beyond = max(sums / workers - chosen.idle, 0)
        fetches = 2 * batches + len(PROBED_STEPS) * batches * held_out / measured + loads
        streamed = fetches * offloaded_uploads(memory, sizes, layers)
        streamed += 1.5 * batches * min(offloaded_uploads(memory, sizes, layers + beyond), beyond)
        sent = fetches / workers * passes.layers if layers else loads * sizes.student(False)
        return StageEstimate(
            [memory],
            workers,
            operations=count * (summing + solve),
            model_operations=count
            * ((2 + is_recomputed) * measured + len(PROBED_STEPS) * held_out),
            stored=min(count, 2) * saved + response_bytes(plan),
            disk=sizes.checkpoints(teachers + 1) + 8 * sizes.parameters + saved,
            uploads=count * (used * max(1 - spare / memory.kept, 0) + streamed),
            exchanged=count * (sent + max(2 * moments, batches / workers * sums)),
        )

    def shrink(self, plan: Plan) -> Plan:
        method = options_in(plan.job)
        rounds = SMOKE_STEPS if method.stops_early else min(method.rounds, SMOKE_STEPS)
        return with_job(plan, "method", rounds=rounds)

    def run(self, context: Context, state: State) -> State:
        plan, store, anchor = context.plan, context.store, state.anchor.candidate
        method, rank = options_in(plan.job), moment_rank(plan)
        log.info("Moments: %s.", f"compact, of rank {rank}" if rank else "dense")
        start = Iterate(context.preparation.anchors[anchor.anchor].artifact, anchor.anchor_scale)
        options = method.rounds, rank, method.ridge, has_responses(plan), method.stops_early
        rounds = plan_rounds(context.distillation, store, start, *options, response_rank(plan))
        artifacts = [artifact for each in rounds for artifact in each.artifacts]
        passes = _pass_memory(sizes := sizes_of(context, Work.MODEL))
        memory = passes, _memory(sizes, passes).host

        def begin() -> GroupWork:
            reached, done = _latest_stored(rounds, start, store)
            every = plan.job.resources.checkpoint_every
            seconds = _SHARE_OF_SPARE_TIME * spare_seconds(context, self)
            work = RoundsWork(rounds, done, reached, every, *memory, method.stops_early, seconds)
            return lambda worker, group: work.run(worker.model, group)

        with context.exclusively(artifacts, "rounds"):
            if (reused := _latest_stored(rounds, start, store)[1]) < len(rounds):
                if context.uses_only_what_is_stored:
                    return state
                store.remember("makings", rounds[-1].path.key, uuid.uuid4().hex)
                # The rounds have more use for the memory that the anchors' layers take.
                context.executor.drop_layers()
                with closing(context.executor.in_group(begin, _MAX_WORKERS)) as steps:
                    _follow(context, rounds, steps)
            reached, _ = _latest_stored(rounds, start, store)
            key = rounds[-1].path.key
            count = store.recall("rounds", key) or len(rounds)
            solution = RoundsSolution(reached, rounds[-1], store.recall("makings", key), count)
        state = state.counting(max(count - reused, 0), count)
        return replace(state, solution=solution, scratch=(*state.scratch, *artifacts))


def _pass_memory(sizes: Sizes) -> PassMemory:
    plan, rank, widest = sizes.plan, moment_rank(sizes.plan), sizes.widest
    teachers, rows = len(plan.calibration_sets), ROUND_ROWS / min(sizes.workers, _MAX_WORKERS)
    memory = backward_memory(sizes, math.ceil(rows), trains=False)
    moment = 4 * widest * min(rank or widest, widest)
    terms = 2 * teachers * moment * sizes.settings.on_gpu
    # While the widest moment is factored, and then in the steps that use the factor.
    factoring, stepping = 12 * widest**2 + 4 * sizes.matrix, 8 * widest**2 + 8 * sizes.matrix
    solving = max(factoring, stepping) + terms
    return replace(
        memory,
        # One offloaded sum, while it is added to.
        passing=memory.passing + _SUM_COPIES * moment,
        # One teacher's sums, and their probes if they are compact.
        sums=moment_bytes(plan) / teachers * (2 if rank else 1),
        between=max(solving, _LOADING_COPIES * sizes.tensor),
    )


def _memory(sizes: Sizes, passes: PassMemory) -> MemoryEstimate:
    plan, layers, rank = sizes.plan, sizes.layout.layers, moment_rank(sizes.plan)
    workers, teachers = min(sizes.workers, _MAX_WORKERS), [x.teacher for x in plan.calibration_sets]
    options = teachers, sizes.layout.read_itemsize, rank, has_responses(plan), response_rank(plan)
    # The first member's, since no other has more linear weights.
    owned = kept_bytes(Group(FreeMemory(None, 0), 0, workers).owned(layers), *options)
    memory, chosen = (
        pass_estimate("Rounds", passes, sizes, workers),
        passes.choose(sizes.room, workers),
    )
    sums = passes.sums / workers * (chosen.way != Parallelism.REPLICAS)
    offloaded = memory.kept + max(sums - chosen.idle, 0)
    saved = sizes.layer_matrices + response_bytes(plan) / sizes.layout.depth
    return replace(
        memory,
        host=max(sizes.tensor, saved) * sizes.settings.on_gpu,
        max_workers=workers,
        kept=offloaded + sum(owned.values()),
        spills=offloaded + owned["merge"] + owned["solution"] + owned["moments"],
        left_in_store=every_anchor_bytes(sizes) * (plan.command == "search"),
    )


def _latest_stored(rounds: Sequence[Round], start: Iterate, store: Store) -> tuple[Iterate, int]:
    """Return what the latest round that the store holds whole reached, and the rounds done."""
    for each in reversed(rounds):
        if (step := store.recall("steps", each.path.key)) is not None and each.is_stored():
            return replace(start, path=each.path, step=step), each.number + 1
    return start, 0


def _follow(context: Context, rounds: Sequence[Round], steps: Iterator[Step]) -> None:
    """Show the group's progress, and put on record each round that it has stored."""
    step = next(steps)
    while (number := step.done // STEPS_A_ROUND) < len(rounds):
        started = time.monotonic()
        with context.progress.bar(f"Round {number + 1} of {len(rounds)}", STEPS_A_ROUND) as advance:
            while step.done // STEPS_A_ROUND == number:
                if (step := next(steps)).note:
                    advance(step.note)
                if context.pace and step.speed:
                    context.pace.note_speed(step.speed)
                if not step.is_last:
                    context.budget.require_time()
        if step.is_late:
            context.budget.cuts.append(f"The rounds stopped after round {number + 1}.")
        if step.is_last:
            context.store.remember("rounds", rounds[-1].path.key, number + 1)
            number = len(rounds) - 1
        if step.is_saved:
            context.store.remember("steps", rounds[number].path.key, 1.0)
            # Nothing reads a round once a later one is stored, and each is larger than the model.
            for artifact in (artifact for each in rounds[:number] for artifact in each.artifacts):
                artifact.remove()
        if not (left := len(rounds) - 1 - number):
            break
        log.info("Rounds: at most %s left.", duration(left * (time.monotonic() - started)))
    deque(steps, maxlen=0)
