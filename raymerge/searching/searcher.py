"""Bayesian optimisation of the full validation score, from trials that saw part of it.

The rows that a rung adds give one observation, with a noise that follows from their number.
The Gaussian process models it as `f(x)` plus an offset for how hard those rows are. ASHA stops
trials on what has been observed, so this likelihood holds for stopped and promoted ones alike.
All trials share their rows, so the noise is that of paired differences.
"""

import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import torch
from botorch.acquisition.analytic import LogExpectedImprovement
from botorch.models import SingleTaskGP
from botorch.models.utils.gpytorch_modules import get_covar_module_with_dim_scaled_prior
from botorch.optim.fit import fit_gpytorch_mll_scipy
from gpytorch.kernels import LinearKernel, ScaleKernel
from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.priors import GammaPrior

from raymerge.evaluation.objective import Objective
from raymerge.evaluation.row_metrics import RowMetrics
from raymerge.methods.lattice import Point
from raymerge.methods.space import Space
from raymerge.searching.journal import Trial

INITIAL_TRIALS = 8
_FIT_ITERATIONS = 25
# For batches and long searches: the growth in trials between fits of the kernel, and their length.
_REFIT_GROWTH, _REFIT_ITERATIONS = 1.1, 8
_UNIFORM_CANDIDATES, _LOCAL_CANDIDATES, _LEADERS = 256, 768, 4
_MAX_OBSERVED, _MAX_FAILURES = 200, 50
# The candidates that are ranked again for a batch's later points, beyond its size.
_SPARE = 96
# Even if every trial so far has agreed on a task's rows, the next may not.
_MIN_ROW_VARIANCE = 1e-3

Units = tuple[float, ...]


class _Offsets(LinearKernel):  # type: ignore[misc]
    def forward(self, *inputs: Any, **options: Any) -> Any:
        """Return a dense matrix, since a low-rank one has the other kernel factored again."""
        return super().forward(*inputs, **options).to_dense()


class BayesianSearcher:
    """It tries the job's own point, more weight on `lagging` experts, and then Sobol points."""

    def __init__(
        self,
        space: Space,
        objective: Objective,
        rung_count: int,
        seed: int,
        lagging: Collection[str] = (),
    ) -> None:
        self._leads = list(map(space.units, space.favouring(lagging))) if lagging else []
        self._space, self._objective, self._rung_count = space, objective, rung_count
        self._seed, self._size = seed, len(space.dimensions)
        self._fitted_kernel: dict[str, Any] | None = None
        self._fitted_at = 0
        self._observations: dict[tuple[int, int], tuple[float, dict[str, float]]] = {}
        self._units: dict[tuple[float, ...], Units] = {}

    def suggest(self, trials: Sequence[Trial]) -> Point | None:
        """Return the next point given all trials, running ones too, or None if none is left."""
        return next(iter(self.suggest_many(trials, 1)), None)

    def suggest_many(self, trials: Sequence[Trial], count: int) -> list[Point]:
        """Return up to `count` points from one fit."""
        if not trials:
            return [self._space.start()]
        tried = {self._units_of(trial) for trial in trials}
        observed = [trial for trial in trials if trial.rungs]
        if len(trials) < INITIAL_TRIALS or len(observed) < 2:
            sobol = torch.quasirandom.SobolEngine(self._size, scramble=True, seed=self._seed)
            drawn = sobol.fast_forward(len(trials) - 1).draw(256, dtype=torch.float64)
            drawn = torch.vstack([*self._leads, self._space.snap(drawn)])
            chosen = list(_untried(drawn, tried)[:count])
        else:
            with warnings.catch_warnings():
                # The fit is cut short on purpose: it goes on from there at the next suggestion.
                warnings.simplefilter("ignore")
                chosen = self._most_promising(trials, self._telling(observed), tried, count)
        return list(map(self._space.point, chosen))

    def _most_promising(
        self, trials: Sequence[Trial], observed: list[Trial], tried: set[Units], count: int
    ) -> list[torch.Tensor]:
        """Choose the candidates with the greatest expected improvement."""
        generator = torch.Generator().manual_seed(self._seed * 1_000_003 + len(trials))
        model, min_noise = self._fit(observed, self._iterations(len(trials), count))
        with torch.no_grad():
            seen = self._stacked(observed)
            # The best score itself is partly luck, so improvement is over the best mean.
            believed = model.posterior(self._on_all_rows(seen)).mean.squeeze(-1)
            leaders, best = seen[believed.argsort(descending=True)], believed.max()
            candidates = _untried(self._candidates(leaders, generator), tried)
            if failed := [t for t in trials if t.status == "failed"][-_MAX_FAILURES:]:
                # Or the searcher would return to a place for the very reason that it has no score.
                model, _ = self._imagine(model, self._stacked(failed), min_noise, believed.min())
            pending = self._stacked([trial for trial in trials if trial.status == "running"])
            chosen: list[torch.Tensor] = []
            while len(chosen) < count and len(candidates):
                if len(pending):
                    # Taking running trials to score as predicted sends the next one elsewhere.
                    model, expected = self._imagine(model, pending, min_noise)
                    best = best.maximum(expected.max())
                inputs = self._on_all_rows(candidates).unsqueeze(1)
                ranked = LogExpectedImprovement(model, best)(inputs).argsort(descending=True)
                pending, candidates = candidates[ranked[:1]], candidates[ranked[1 : count + _SPARE]]
                chosen.append(pending[0])
        return chosen

    def _imagine(
        self, model: Any, units: torch.Tensor, noise: float, score: torch.Tensor | None = None
    ) -> tuple[Any, torch.Tensor]:
        """Condition the model on these points having that score, or else the scores it expects."""
        inputs = self._on_all_rows(units)
        expected = model.posterior(inputs).mean
        scores = expected if score is None else score.expand_as(expected)
        noises = torch.full_like(scores, noise)
        return model.condition_on_observations(inputs, scores, noise=noises), scores

    def _telling(self, observed: list[Trial]) -> list[Trial]:
        """Keep the best and the latest trials, since a fit's time grows with their number cubed."""
        if len(observed) <= _MAX_OBSERVED:
            return observed
        half = _MAX_OBSERVED // 2
        earlier = sorted(
            observed[:-half], key=lambda t: (len(t.rungs), self._observe(t, len(t.rungs) - 1)[0])
        )
        return [*earlier[-half:], *observed[-half:]]

    def _units_of(self, trial: Trial) -> Units:
        values = tuple(trial.point.values())
        if values not in self._units:
            self._units[values] = tuple(self._space.units(trial.point).tolist())
        return self._units[values]

    def _stacked(self, trials: Sequence[Trial]) -> torch.Tensor:
        return torch.tensor(list(map(self._units_of, trials)), dtype=torch.float64)

    def _iterations(self, trials: int, count: int) -> int:
        """Return the iterations for this fit of the kernel, which may be none."""
        iterations = _FIT_ITERATIONS
        if self._fitted_kernel and (count > 1 or trials > _MAX_OBSERVED):
            if trials < _REFIT_GROWTH * self._fitted_at:
                return 0
            iterations = _REFIT_ITERATIONS
        self._fitted_at = trials
        return iterations

    def _fit(self, observed: list[Trial], iterations: int) -> tuple[Any, float]:
        entries = [(trial, rung) for trial in observed for rung in range(len(trial.rungs))]
        rungs = torch.nn.functional.one_hot(
            torch.tensor([rung for _, rung in entries]), self._rung_count
        ).double()
        units = self._stacked([trial for trial, _ in entries])
        row_variances = _row_variances(
            [trial.rungs[0] for trial in observed], self._objective.proxy_share
        )
        observations = [self._observe(trial, rung) for trial, rung in entries]
        scores = units.new_tensor([[standing] for standing, _ in observations])
        noise = units.new_tensor(
            [
                [sum(weight * row_variances[task] for task, weight in by_task.items())]
                for _, by_task in observations
            ]
        )
        scores -= rungs @ (rungs.T @ scores / rungs.sum(dim=0).clamp(min=1).unsqueeze(1))
        spread = float(scores.std()) or 1.0
        noise = (noise / spread**2).clamp(min=1e-4)
        model = SingleTaskGP(
            torch.cat([units, rungs], dim=1),
            scores / spread,
            noise,
            covar_module=self._kernel(),
            outcome_transform=None,
        )
        if self._fitted_kernel:
            model.covar_module.load_state_dict(self._fitted_kernel)
        if iterations:
            likelihood = ExactMarginalLogLikelihood(model.likelihood, model).train()
            fit_gpytorch_mll_scipy(likelihood, options={"maxiter": iterations})
            self._fitted_kernel = model.covar_module.state_dict()
        return model.eval(), float(noise.min())

    def _kernel(self) -> Any:
        smooth = get_covar_module_with_dim_scaled_prior(
            self._size, use_rbf_kernel=False, active_dims=range(self._size)
        )
        offsets = _Offsets(active_dims=range(self._size, self._size + self._rung_count))
        offsets.variance = 4.0
        offsets.raw_variance.requires_grad_(False)
        return ScaleKernel(smooth, outputscale_prior=GammaPrior(2.0, 1.0)) + offsets

    def _on_all_rows(self, units: torch.Tensor) -> torch.Tensor:
        """Return the inputs of `f(x)` with the rungs' mean offset, the same for every `x`."""
        share = units.new_full((len(units), self._rung_count), 1 / self._rung_count)
        return torch.cat([units, share], dim=1)

    def _observe(self, trial: Trial, rung: int) -> tuple[float, dict[str, float]]:
        """Return a rung's standing, and what each task's row variance adds to its noise."""
        if (trial.number, rung) not in self._observations:
            skipped: Counter[str] = Counter()
            for earlier in trial.rungs[:rung]:
                skipped.update(
                    {task: len(row_scores) for task, row_scores in earlier.row_scores.items()}
                )
            row_metrics = trial.rungs[rung]
            slopes = self._objective.slopes(row_metrics.row_scores)
            self._observations[trial.number, rung] = (
                self._objective.standing(row_metrics, skipped),
                {
                    task: slopes[task] ** 2 / len(row_scores)
                    for task, row_scores in row_metrics.row_scores.items()
                },
            )
        return self._observations[trial.number, rung]

    def _candidates(self, best_first: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        """Draw many lattice points, which replace gradient ascent on the acquisition function."""

        def uniform(*shape: int) -> torch.Tensor:
            return torch.rand(shape, generator=generator, dtype=torch.float64)

        leaders = best_first[:_LEADERS]
        centres = leaders[torch.arange(_LOCAL_CANDIDATES) % len(leaders)]
        steps = (2 * uniform(*centres.shape) - 1) * 0.5 * uniform(len(centres), 1)
        moved = uniform(*centres.shape) < 0.2 + 0.8 * uniform(len(centres), 1)
        drawn = torch.cat([centres + steps * moved, uniform(_UNIFORM_CANDIDATES, self._size)])
        return self._space.snap(drawn)


def _untried(candidates: torch.Tensor, tried: set[Units]) -> torch.Tensor:
    """List the candidates that no trial has had, in their order and each once."""
    fresh = [
        units for units in dict.fromkeys(map(tuple, candidates.tolist())) if units not in tried
    ]
    return candidates.new_tensor(fresh)


def _row_variances(first_rungs: list[RowMetrics], proxy_share: float) -> dict[str, float]:
    """Estimate how much a row's score varies between trials, beyond both their means.

    Trials share their rows, so this is far below the binomial variance.
    """
    variances = {}
    for task in first_rungs[0].row_scores:
        row_scores = torch.tensor(
            [rung.row_scores[task] for rung in first_rungs], dtype=torch.float64
        )
        if all(task in rung.proxy_score for rung in first_rungs):
            proxy_score = row_scores.new_tensor([rung.proxy_score[task] for rung in first_rungs])
            row_scores.lerp_(proxy_score, proxy_share)
        residual = (
            row_scores
            - row_scores.mean(dim=0)
            - row_scores.mean(dim=1, keepdim=True)
            + row_scores.mean()
        )
        freedom = max(1, (row_scores.shape[0] - 1) * (row_scores.shape[1] - 1))
        variances[task] = max(float(residual.square().sum()) / freedom, _MIN_ROW_VARIANCE)
    return variances
