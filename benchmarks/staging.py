"""A merge's own stages, run in this process up to one of them, for looking at what they made."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from raymerge.methods.assembly.layer_arrays import LayerArrays
from raymerge.models.device import DeviceSettings
from raymerge.pipeline.context import Context, EvalContext, State
from raymerge.pipeline.solver import stages_of
from raymerge.report.progress import Progress
from raymerge.runtime.budget import Budget
from raymerge.runtime.local import LocalExecutor
from raymerge.runtime.machine import Machine
from raymerge.runtime.sizing import Workers
from raymerge.runtime.worker import Work, Worker, WorkerSetup
from raymerge.searching.journal import Journal
from raymerge.storage.output.folder import BUDGET, JOURNAL, claim
from raymerge.storage.store.artifacts import Store
from raymerge.storage.store.holds import Hold
from raymerge.tasks.plan import Plan


def run_until(plan: Plan, last: str, settings: DeviceSettings) -> tuple[Context, State]:
    """Run a plan's stages as far as the one with this id. Its worker stays usable."""
    store = Store(plan.job.store)
    executor, progress = LocalExecutor(Machine.here(store.folder)), Progress()
    workers = Workers(1, torch.get_num_threads(), int(settings.on_gpu))
    with (
        tempfile.TemporaryDirectory() as name,
        claim(out := Path(name)) as output,
        Hold(store, out).living() as hold,
        executor.serving(WorkerSetup(plan, settings), workers),
    ):
        served = EvalContext(plan, settings, executor, progress)
        budget = Budget(out / BUDGET, None, executor.gpus, progress.started)
        context = Context.of(served, output, Journal(out / JOURNAL), hold, budget)
        state = context.first_state()
        for stage in stages_of(replace(plan, command="merge")):
            state = stage.run(context, state)
            if stage.id == last:
                return context, state
    raise ValueError(f"The plan has no stage '{last}'.")


def worker_with(plan: Plan, settings: DeviceSettings, layers: Sequence[LayerArrays] = ()) -> Worker:
    worker = Worker(plan, settings)
    worker.prepare(Work.ENGINE, layers, torch.get_num_threads())
    return worker
