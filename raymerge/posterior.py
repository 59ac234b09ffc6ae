"""Averaging the predictions of draws from BMM's posterior, and what that does to calibration."""

import math
from dataclasses import replace
from statistics import fmean

import torch
from safetensors.torch import save_file

from raymerge.assembly.candidate import Candidate, Draw, Solve
from raymerge.evaluation import Evaluation
from raymerge.files import replacing
from raymerge.job_tasks import SPLITS, Split
from raymerge.job_values import grid_value
from raymerge.report.result import Result
from raymerge.run import Run
from raymerge.tasks.calibration_error import calibration_error

DRAWS_FILE = "posterior.safetensors"
_BETAS = (1e5, 1e4, 1e3, 1e2, 1e1, 1e0)


def sample_posterior(run: Run, evaluation: Evaluation, winner: Candidate) -> Result | None:
    """Its entry in result.json. The draws go into the run's folder."""
    plan, layout, asked, solve = run.plan, run.plan.layout, run.plan.job.posterior, winner.change
    last = layout.depth - 1, layout.depth
    if (
        not asked
        or not isinstance(solve, Solve)
        or math.isinf(grid_value(solve.ridge, *last, "mlp_out"))
    ):
        run.progress.say("The model is its anchor in the last MLP, so it has no posterior to draw.")
        return None

    def draws(beta: float) -> list[Candidate]:
        first = plan.job.search.seed * asked.samples
        seeds = range(first, first + asked.samples)
        return [replace(winner, change=Draw(**vars(solve), beta=beta, seed=seed)) for seed in seeds]

    beta = asked.beta or _BETAS[0]
    # From the narrowest posterior, for as long as a wider one predicts better.
    for wider in () if asked.beta else _BETAS[1:]:
        now, then = (_measure(run, evaluation, draws(own), "validation") for own in (beta, wider))
        if not then["log_loss"] < now["log_loss"] + 1e-3:
            break
        beta = wider
    matrices = {
        f"{number}/{layout.names.saved(layout.last_matrix)}": evaluation.pool.layer_weights(
            layout.depth - 1, draw
        )[layout.last_matrix]
        for number, draw in enumerate(draws(beta))
    }
    with replacing(run.out / DRAWS_FILE) as scratch:
        save_file(matrices, scratch, {"format": "pt", "raymerge_format": "1"})
    by_split: Result = {
        split: {
            name: _measure(run, evaluation, models, split)
            for name, models in (("merged", [winner]), ("draws", draws(beta)))
        }
        for split in SPLITS
        if any(task.spec.kind.endswith("classification") for task in plan.tasks_with(split))
    }
    return {"samples": asked.samples, "beta": beta, **by_split}


def _measure(run: Run, evaluation: Evaluation, models: list[Candidate], split: Split) -> Result:
    """Of the models' mean probabilities, by task and then as the job's mean over tasks."""
    stage = f"Posterior on {split} rows"
    given = [evaluation.replies(stage, own, split, split == "test") for own in models]
    tasks = {}
    for task in run.plan.tasks_with(split):
        if task.spec.kind.endswith("classification"):
            logs = [[reply.log_probabilities for reply in own[task.name]] for _, own in given]
            mean = torch.tensor(logs, dtype=torch.float64).logsumexp(dim=0) - math.log(len(logs))
            rows = given[0][0].rows[task.name]
            labels = torch.tensor([task.examples[split][row].answer for row in rows])
            tasks[task.name] = {
                "accuracy": float((mean.argmax(dim=1) == labels).double().mean()),
                "calibration_error": calibration_error(mean.exp(), labels),
                "log_loss": float(torch.nn.functional.nll_loss(mean, labels)),
            }
    shares = run.objective.shares(tasks)
    means = {
        key: fmean([tasks[name][key] for name in shares], shares.values())
        for key in ("accuracy", "calibration_error", "log_loss")
    }
    return {**means, "tasks": tasks}
