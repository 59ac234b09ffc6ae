"""Bayesian optimisation of the full validation score, from trials that saw part of it.

The rows that a rung adds give one observation, with a noise that follows from their number.
The Gaussian process models it as `f(x)` plus an offset for how hard those rows are. ASHA stops
trials on what has been observed, so this likelihood holds for stopped and promoted ones alike.
All trials share their rows, so the noise is that of paired differences.
"""

import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from botorch.acquisition.analytic import LogExpectedImprovement
from botorch.models import SingleTaskGP
from botorch.models.utils.gpytorch_modules import get_covar_module_with_dim_scaled_prior
from botorch.optim.fit import fit_gpytorch_mll_scipy
from gpytorch.kernels import LinearKernel, ScaleKernel
from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.priors import GammaPrior

from raymerge.searching.journal import Trial
from raymerge.searching.lattice import Point
from raymerge.searching.space import Space
from raymerge.tasks.metrics import Grades
from raymerge.tasks.objective import Objective

INITIAL_TRIALS = 8
_FIT_ITERATIONS = 25
# For batches and long searches: the growth in trials between fits of the kernel, and their length.
_REFIT_GROWTH, _REFIT_ITERATIONS = 1.1, 8
_UNIFORM_CANDIDATES, _LOCAL_CANDIDATES, _LEADERS = 256, 768, 4
_MOST_OBSERVED, _MOST_FAILURES = 200, 50
# The candidates that are ranked again for a batch's later points, beyond its size.
_SPARE = 96
# Even if every trial so far has agreed on a task's rows, the next may not.
_LEAST_ROW_VARIANCE = 1e-3

Units = tuple[float, ...]


class _Offsets(LinearKernel):  # type: ignore[misc]
    def forward(self, *inputs: Any, **options: Any) -> Any:
        """Added in its low-rank form, it would have the other kernel factored once more."""
        return super().forward(*inputs, **options).to_dense()


class BayesianSearcher:
    def __init__(self, space: Space, objective: Objective, rung_count: int, seed: int) -> None:
        self._space, self._objective, self._rung_count = space, objective, rung_count
        self._seed, self._size = seed, len(space.dimensions)
        self._fitted_kernel: dict[str, Any] | None = None
        self._fitted_at = 0
        self._observations: dict[tuple[int, int], tuple[float, dict[str, float]]] = {}
        self._units: dict[tuple[float, ...], Units] = {}

    def suggest(self, trials: Sequence[Trial]) -> Point | None:
        """The next point, given all trials so far, running ones too. None if no new one is left."""
        return next(iter(self.suggest_many(trials, 1)), None)

    def suggest_many(self, trials: Sequence[Trial], count: int) -> list[Point]:
        """From one fit. There may be fewer."""
        if not trials:
            return [self._space.start()]
        tried = {self._units_of(trial) for trial in trials}
        observed = [trial for trial in trials if trial.rungs]
        if len(trials) < INITIAL_TRIALS or len(observed) < 2:
            sobol = torch.quasirandom.SobolEngine(self._size, scramble=True, seed=self._seed)
            drawn = sobol.fast_forward(len(trials) - 1).draw(256, dtype=torch.float64)
            chosen = list(_untried(self._space.snap(drawn), tried)[:count])
        else:
            with warnings.catch_warnings():
                # The fit is cut short on purpose: it goes on from there at the next suggestion.
                warnings.simplefilter("ignore")
                chosen = self._most_promising(trials, self._telling(observed), tried, count)
        return list(map(self._space.point, chosen))

    def _most_promising(
        self, trials: Sequence[Trial], observed: list[Trial], tried: set[Units], count: int
    ) -> list[torch.Tensor]:
        """By expected improvement."""
        generator = torch.Generator().manual_seed(self._seed * 1_000_003 + len(trials))
        model, least_noise = self._fit(observed, self._iterations(len(trials), count))
        with torch.no_grad():
            seen = self._stacked(observed)
            # The best score itself is partly luck, so improvement is over the best mean.
            believed = model.posterior(self._on_all_rows(seen)).mean.squeeze(-1)
            leaders, best = seen[believed.argsort(descending=True)], believed.max()
            candidates = _untried(self._candidates(leaders, generator), tried)
            if failed := [t for t in trials if t.status == "failed"][-_MOST_FAILURES:]:
                # Or the searcher would return to a place for the very reason that it has no score.
                model, _ = self._imagine(model, self._stacked(failed), least_noise, believed.min())
            pending = self._stacked([trial for trial in trials if trial.status == "running"])
            chosen: list[torch.Tensor] = []
            while len(chosen) < count and len(candidates):
                if len(pending):
                    # Taking running trials to score as predicted sends the next one elsewhere.
                    model, expected = self._imagine(model, pending, least_noise)
                    best = best.maximum(expected.max())
                inputs = self._on_all_rows(candidates).unsqueeze(1)
                ranked = LogExpectedImprovement(model, best)(inputs).argsort(descending=True)
                pending, candidates = candidates[ranked[:1]], candidates[ranked[1 : count + _SPARE]]
                chosen.append(pending[0])
        return chosen

    def _imagine(
        self, model: Any, units: torch.Tensor, noise: float, score: torch.Tensor | None = None
    ) -> tuple[Any, torch.Tensor]:
        """The model as if these points had that score, or else the ones that it expects."""
        inputs = self._on_all_rows(units)
        expected = model.posterior(inputs).mean
        scores = expected if score is None else score.expand_as(expected)
        noises = torch.full_like(scores, noise)
        return model.condition_on_observations(inputs, scores, noise=noises), scores

    def _telling(self, observed: list[Trial]) -> list[Trial]:
        """The best and the latest. A fit's time grows with the cube of their number."""
        if len(observed) <= _MOST_OBSERVED:
            return observed
        half = _MOST_OBSERVED // 2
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
        """Of this fit of the kernel. With none, the model still takes in every observation."""
        iterations = _FIT_ITERATIONS
        if self._fitted_kernel and (count > 1 or trials > _MOST_OBSERVED):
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
            [trial.rungs[0] for trial in observed], self._objective.closeness_share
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
        """Inputs for `f(x)` with the rungs' mean offset, which is the same for every `x`."""
        share = units.new_full((len(units), self._rung_count), 1 / self._rung_count)
        return torch.cat([units, share], dim=1)

    def _observe(self, trial: Trial, rung: int) -> tuple[float, dict[str, float]]:
        """A rung's standing, and what each task's row variance adds to the noise of it."""
        if (trial.number, rung) not in self._observations:
            skipped: Counter[str] = Counter()
            for earlier in trial.rungs[:rung]:
                skipped.update({task: len(marks) for task, marks in earlier.marks.items()})
            grades = trial.rungs[rung]
            slopes = self._objective.slopes(grades.marks)
            self._observations[trial.number, rung] = (
                self._objective.standing(grades, skipped),
                {task: slopes[task] ** 2 / len(marks) for task, marks in grades.marks.items()},
            )
        return self._observations[trial.number, rung]

    def _candidates(self, best_first: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        """The space is a lattice, so a wide draw of its points replaces gradient ascent."""

        def uniform(*shape: int) -> torch.Tensor:
            return torch.rand(shape, generator=generator, dtype=torch.float64)

        leaders = best_first[:_LEADERS]
        centres = leaders[torch.arange(_LOCAL_CANDIDATES) % len(leaders)]
        steps = (2 * uniform(*centres.shape) - 1) * 0.5 * uniform(len(centres), 1)
        moved = uniform(*centres.shape) < 0.2 + 0.8 * uniform(len(centres), 1)
        drawn = torch.cat([centres + steps * moved, uniform(_UNIFORM_CANDIDATES, self._size)])
        return self._space.snap(drawn)


def _untried(candidates: torch.Tensor, tried: set[Units]) -> torch.Tensor:
    """In their order, and each once."""
    fresh = [own for own in dict.fromkeys(map(tuple, candidates.tolist())) if own not in tried]
    return candidates.new_tensor(fresh)


def _row_variances(first_rungs: list[Grades], closeness_share: float) -> dict[str, float]:
    """How much one row's grade varies between trials, beyond the row's and the trial's means.

    Trials share their rows, so this is far below the binomial variance.
    """
    variances = {}
    for task in first_rungs[0].marks:
        marks = torch.tensor([rung.marks[task] for rung in first_rungs], dtype=torch.float64)
        if all(rung.closeness for rung in first_rungs):
            closeness = marks.new_tensor([rung.closeness[task] for rung in first_rungs])
            marks.lerp_(closeness, closeness_share)
        residual = marks - marks.mean(dim=0) - marks.mean(dim=1, keepdim=True) + marks.mean()
        freedom = max(1, (marks.shape[0] - 1) * (marks.shape[1] - 1))
        variances[task] = max(float(residual.square().sum()) / freedom, _LEAST_ROW_VARIANCE)
    return variances
