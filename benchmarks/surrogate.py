"""A stand-in for scoring BMM candidates, fitted to the recorded outputs of real ones.

Each row's class log-probabilities are modelled as a Gaussian process over the paper's space, so a
simulated trial has per-row marks and closeness, and shares its lucky rows with its neighbours.
"""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from benchmarks.staging import run_until, worker_with
from raymerge.evaluation.engines import choose_engine
from raymerge.methods.assembly.candidate import Candidate, Model
from raymerge.methods.space import Space
from raymerge.runtime.worker import Worker
from raymerge.tasks.plan import Plan
from raymerge.tasks.task import Task

_LENGTH_SCALES, _NOISE = (2.0, 4.0, 8.0), 1e-4


@dataclass(frozen=True)
class Table:
    units: torch.Tensor
    #: By task: (points, rows, classes), the experts' (rows, classes), and (rows).
    outputs: dict[str, torch.Tensor]
    experts: dict[str, torch.Tensor]
    labels: dict[str, torch.Tensor]
    #: On one core.
    seconds_a_row: float
    seconds_an_assembly: float


def record_table(plan: Plan, space: Space, anchor: Candidate, points: int, path: Path) -> Table:
    if path.exists():
        return Table(**torch.load(path))
    worker = _local_worker(plan, anchor)
    rows = {task.name: task.examples["validation"] + task.examples["test"] for task in plan.tasks}

    def outputs(model: Model, task: Task) -> torch.Tensor:
        worker.load(model)
        (predictions,) = worker.runner.engine.answer(
            [(task, [row.tokens for row in rows[task.name]])]
        ).predictions
        return torch.tensor([prediction.log_probabilities for prediction in predictions])

    experts = {task.name: outputs(task.expert or plan.base, task) for task in plan.tasks}
    sobol = torch.quasirandom.SobolEngine(len(space.dimensions), scramble=True, seed=1234)
    units, found, assembly = space.snap(sobol.draw(points, dtype=torch.float64)), [], 0.0
    started = time.process_time()
    for unit in units:
        candidate = Candidate(anchor.anchor, anchor.anchor_scale, space.change(space.point(unit)))
        before = time.process_time()
        worker.load(candidate)
        assembly += time.process_time() - before
        found.append({task.name: outputs(candidate, task) for task in plan.tasks})
    scoring = time.process_time() - started - assembly
    table = Table(
        units,
        {task: torch.stack([each[task] for each in found]) for task in rows},
        experts,
        {task: torch.tensor([row.answer for row in each]) for task, each in rows.items()},
        scoring / points / sum(map(len, rows.values())),
        assembly / points,
    )
    torch.save(vars(table), path)
    return table


def _local_worker(plan: Plan, anchor: Candidate) -> Worker:
    settings = choose_engine(plan.job, plan.layout, False)[0]
    context, state = run_until(plan, "anchors", settings)
    return worker_with(
        plan,
        settings,
        [context.preparation.load_layer(x, anchor, state.solution) for x in plan.layout.layers],
    )


class Surrogate:
    def __init__(self, table: Table) -> None:
        self.table = table
        self._logits = {
            task: (held - held.mean(dim=2, keepdim=True)).double()
            for task, held in table.outputs.items()
        }
        self._length = min(_LENGTH_SCALES, key=self.unexplained_share)
        self._inverse = self._inverse_kernel(self._length)

    def outputs(self, units: torch.Tensor) -> dict[str, torch.Tensor]:
        weights = self._inverse @ _kernel(self.table.units, units[None], self._length)[:, 0]
        weights += (1 - weights.sum()) / len(weights)
        return {
            task: torch.tensordot(weights, held, dims=1).log_softmax(dim=1)
            for task, held in self._logits.items()
        }

    def unexplained_share(self, length: float | None = None) -> float:
        """Of the logits' variance between points, with each point left out of the fit in turn."""
        inverse = self._inverse_kernel(length or self._length)
        shares = []
        for held in self._logits.values():
            centred = (held - held.mean(dim=0)).flatten(1)
            errors = inverse @ centred / inverse.diagonal()[:, None]
            shares.append(float(errors.square().sum() / centred.square().sum()))
        return sum(shares) / len(shares)

    def _inverse_kernel(self, length: float) -> Any:
        units = self.table.units
        return torch.linalg.inv(_kernel(units, units, length) + _NOISE * torch.eye(len(units)))


def _kernel(first: torch.Tensor, second: torch.Tensor, length: float) -> torch.Tensor:
    return (-0.5 * (torch.cdist(first, second) / length) ** 2).exp()
