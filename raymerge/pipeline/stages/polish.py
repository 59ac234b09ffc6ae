"""The polish: distilling the teachers into the winner, on one worker."""

import logging
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial

from raymerge.methods.assembly.assembler import Assembler
from raymerge.methods.assembly.candidate import Candidate
from raymerge.methods.factor_cache import FactorCache
from raymerge.methods.sizes import Sizes, moment_widths
from raymerge.methods.two_sided.whitening import whiteners
from raymerge.models.checkpoint import Checkpoint
from raymerge.pipeline.context import Context, Polished, State
from raymerge.pipeline.stages.stage import SMOKE_STEPS, MemoryEstimate, Stage, StageEstimate
from raymerge.runtime.budget import POLISH_SHARE
from raymerge.runtime.worker import Worker
from raymerge.storage import paths
from raymerge.storage.bucket import StoragePath
from raymerge.tasks.plan import Plan
from raymerge.training.distiller import STEP_ROWS, Distiller, polish_rank, polish_steps

log = logging.getLogger(__name__)


class Polishing(Stage):
    def applies(self, plan: Plan) -> bool:
        return plan.polish is not None

    def estimate(self, sizes: Sizes) -> StageEstimate:
        layout, steps = sizes.layout, polish_steps(sizes.plan)
        if rank := polish_rank(sizes.plan):
            widths = sum(sum(x.shapes[name]) for x in layout.layers for name in x.matrices)
            optimizer = 4 * 4 * rank * widths
        else:
            sides = sum(width**2 for width in moment_widths(layout))
            optimizer = 3 * 4 * sizes.solved + sides * sizes.settings.dtype.itemsize
        memory = MemoryEstimate(
            "Polish",
            sizes.shard,
            sizes.student(trains=not rank) + optimizer + sizes.backward + 2 * sizes.tensor,
            "set a lower `polish.rank`, or `polish: false`",
            shares_layers=True,
            is_one_process=True,
        )
        training = steps * STEP_ROWS * 3 * sum(sizes.row_operations)
        return StageEstimate(
            [memory],
            operations=steps * 2 * sizes.product_operations,
            model_operations=training,
            stored=sizes.model,
        )

    def shrink(self, plan: Plan) -> Plan:
        shrunk = plan.polish and plan.polish.model_copy(update={"steps": SMOKE_STEPS})
        return replace(plan, polish=shrunk)

    def run(self, context: Context, state: State) -> State:
        plan, start, data = context.plan, state.winner.candidate, context.distillation
        assert plan.polish
        options = (
            polish_steps(plan),
            plan.polish.learning_rate,
            polish_rank(plan),
            plan.job.search.seed,
        )
        distiller, measured = Distiller(data, *options), None
        # The anchor's recipe has no rounds, and so no moments to whiten the steps with.
        if start.change and (solution := state.solution):
            distiller = replace(distiller, whiteners=partial(whiteners, solution.last_round))
            measured = solution.last_round.path.key
        key = context.key_of(state, start), data.key, options, measured
        artifact = context.store.artifact("polished", *key)
        state = replace(state, scratch=(*state.scratch, artifact))
        with context.making_alone([artifact], "polish"):
            is_there = paths.size_of(artifact.folder / paths.MODEL_MARK) is not None
            if not (is_there and Checkpoint(paths.readable_model(artifact.folder)).is_whole()):
                artifact.remove()
                if not _train(context, distiller, start, artifact.folder):
                    log.info("The polish was given up: the GPU-hours are nearly spent.")
                    return state
        model = Checkpoint(paths.readable_model(artifact.folder))
        return replace(state, polished=Polished(model, distiller))


def _train(context: Context, distiller: Distiller, start: Candidate, place: StoragePath) -> bool:
    """Write the polished model to `place`, and return False if it was given up."""
    may_give_up = context.plan.polish and context.plan.polish.keep == "if-better"
    if distiller.rank:
        log.info("The polish trains changes of rank %d, not whole weights.", distiller.rank)

    def polish(worker: Worker, _: None) -> Iterator[str]:
        # With no factors kept, which would stay beside the optimiser's state.
        assembler = Assembler(
            worker.plan.layout, worker.assembler.layers, FactorCache(0), worker.device
        )
        with paths.writing_model(place) as folder:
            for loss in distiller.polish(worker.model, assembler.weights(start), folder):
                yield f"Loss {loss:.4f}."

    with (
        context.progress.bar("Polish", distiller.steps) as advance,
        closing(context.executor.stream(polish, [None])) as notes,
    ):
        while not (may_give_up and context.budget.is_past(POLISH_SHARE)):
            if (note := next(notes, None)) is None:
                return True
            advance(note)
    return False


STAGE = Polishing()
