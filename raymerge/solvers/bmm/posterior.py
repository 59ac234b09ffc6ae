"""Averaging the predictions of draws from BMM's posterior, and what that does to calibration."""

import logging
import math
from dataclasses import replace
from functools import partial
from statistics import fmean

import torch
from safetensors.torch import save_file

from raymerge.config.tasks import SPLITS, Split
from raymerge.config.values import grid_value
from raymerge.evaluation.calibration_error import calibration_error
from raymerge.evaluation.evaluator import Evaluator
from raymerge.evaluation.objective import Objective
from raymerge.methods.assembly.candidate import Candidate
from raymerge.models.checkpoints.sources import Direct
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.stages.stage import SMOKE_STEPS, Stage, with_job
from raymerge.report.result import Result
from raymerge.solvers.bmm.params import BmmParams, PosteriorDraw
from raymerge.storage.files import replacing
from raymerge.storage.output.folder import DRAWS_FILE
from raymerge.tasks.plan import Plan

log = logging.getLogger(__name__)
_BETAS = (1e5, 1e4, 1e3, 1e2, 1e1, 1e0)


class PosteriorSampling(Stage):
    id = "posterior"

    def applies(self, plan: Plan) -> bool:
        return plan.job.posterior is not None

    def shrink(self, plan: Plan) -> Plan:
        return with_job(plan, "posterior", samples=SMOKE_STEPS)

    def run(self, context: Context, state: State) -> State:
        plan, layout, winner = context.plan, context.plan.layout, state.winner.candidate
        asked, mean, last = plan.job.posterior, winner.change, layout.depth - 1
        assert asked
        if state.best.origin != "winner":
            log.info("The model isn't this start's solution, so it has no posterior to draw.")
            return state.reporting(posterior=None)
        if not isinstance(mean, BmmParams) or math.isinf(
            grid_value(mean.ridge, last, layout.depth, "mlp_out")
        ):
            log.info("The model is its anchor in the last MLP, so it has no posterior to draw.")
            return state.reporting(posterior=None)
        measure = partial(_measure, context.evaluator(state), state.objective)

        def draws(beta: float) -> list[Candidate]:
            first = plan.job.search.seed * asked.samples
            return [
                replace(winner, change=PosteriorDraw(mean.ridge, mean.scale, mean.mix, beta, seed))
                for seed in range(first, first + asked.samples)
            ]

        beta = asked.beta or _BETAS[0]
        # From the narrowest posterior, for as long as a wider one predicts better.
        for wider in () if asked.beta else _BETAS[1:]:
            now, then = (measure(draws(width), "validation") for width in (beta, wider))
            if not then["log_loss"] < now["log_loss"] + 1e-3:
                break
            beta = wider
        name = layout.last_matrix
        key = layout.names.saved(name) if isinstance(layout.names.usual(name), Direct) else name
        matrices = {
            f"{number}/{key}": context.layer_weights(draw, last)[name]
            for number, draw in enumerate(draws(beta))
        }
        with replacing(context.output.folder / DRAWS_FILE) as scratch:
            save_file(matrices, scratch, {"format": "pt", "raymerge_format": "1"})
        context.output.publish(DRAWS_FILE)
        by_split = {
            split: {"merged": measure([winner], split), "draws": measure(draws(beta), split)}
            for split in SPLITS
            if any(task.kind.classifies for task in plan.tasks_with(split))
        }
        return state.reporting(posterior={"samples": asked.samples, "beta": beta, **by_split})


def _measure(
    evaluator: Evaluator, objective: Objective, models: list[Candidate], split: Split
) -> Result:
    """Measure the models' mean probabilities, by task and as the job's mean over tasks."""
    title = f"Posterior on {split} rows"
    given = evaluator.predictions(title, models, split)
    tasks = {}
    for task in evaluator.plan.tasks_with(split):
        if task.kind.classifies:
            logs = [
                [prediction.log_probabilities for prediction in predictions[task.name]]
                for _, predictions in given
            ]
            mean = torch.tensor(logs, dtype=torch.float64).logsumexp(dim=0) - math.log(len(logs))
            rows = given[0][0].rows[task.name]
            labels = torch.tensor([task.examples[split][row].answer for row in rows])
            tasks[task.name] = {
                "accuracy": float((mean.argmax(dim=1) == labels).double().mean()),
                "calibration_error": calibration_error(mean.exp(), labels),
                "log_loss": float(torch.nn.functional.nll_loss(mean, labels)),
            }
    shares = objective.shares(tasks)
    means = {
        key: fmean([tasks[name][key] for name in shares], shares.values())
        for key in ("accuracy", "calibration_error", "log_loss")
    }
    return {**means, "tasks": tasks}
