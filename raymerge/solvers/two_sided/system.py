"""`Σ w_t F_t U G_t + λU = Σ w_t F_t U_t G_t + λU_a`, by preconditioned conjugate gradients.

The likelihood is that of MaTS (Tam et al., arXiv 2312.04339), and the prior is BMM's.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from raymerge.solvers.two_sided.moments import Moment

# The residual's squared size, as a share of the first, at which float32 has no more to give.
_CONVERGED = 1e-12
_POWER_STEPS = 2


@dataclass(frozen=True)
class Term:
    """One teacher's part of the likelihood."""

    weight: float
    outputs: Moment
    inputs: Moment
    #: Reads the teacher's task vector, which a solve needs only once.
    delta: Callable[[], torch.Tensor]

    def apply(self, matrix: torch.Tensor) -> torch.Tensor:
        return self.outputs.times(self.inputs.after(matrix)).mul_(self.weight)


@dataclass(frozen=True)
class System:
    terms: Sequence[Term]
    ridge: float
    #: The lower Cholesky factors of the mean `F` and the mean `G`.
    output_factor: torch.Tensor
    input_factor: torch.Tensor

    def apply(self, matrix: torch.Tensor) -> torch.Tensor:
        total = self.ridge * matrix
        for term in self.terms:
            total += term.apply(matrix)
        return total

    def precondition(self, matrix: torch.Tensor) -> torch.Tensor:
        # Not cholesky_solve, which copies the factor on every call.
        solve, left, right = torch.linalg.solve_triangular, self.output_factor, self.input_factor
        matrix = solve(left.T, solve(left, matrix, upper=False), upper=True)
        half = solve(right.T, matrix, upper=True, left=False)
        solved: torch.Tensor = solve(right, half, upper=False, left=False)
        return solved

    def solve(self, anchor: torch.Tensor, start: torch.Tensor, steps: int) -> torch.Tensor:
        solution = start.clone()
        residual = self.ridge * (anchor - start)
        for term in self.terms:
            residual += term.apply(term.delta() - start)
        direction, size, first_size = torch.zeros_like(start), 1.0, None
        for _ in range(steps):
            preconditioned = self.precondition(residual)
            last_size, size = size, _dot(residual, preconditioned)
            first_size = first_size or size
            if size <= _CONVERGED * first_size:
                break
            direction = preconditioned.add_(direction, alpha=size / last_size)
            image = self.apply(direction)
            length = size / _dot(direction, image)
            solution.add_(direction, alpha=length)
            residual.sub_(image, alpha=length)
        return solution

    def response(self, term: Term, solution: torch.Tensor, rank: int | None = None) -> torch.Tensor:
        """Return how the solution moves, in one step of descent, if this term's weight doubles.

        With a `rank`, it is the left factor of that move with the right one beneath it.
        """
        pull = term.apply(term.delta() - solution)
        factors = self._largest_part(pull, rank) if rank else None
        direction = factors[0] @ factors[1].T if factors else self.precondition(pull)
        curvature = _dot(direction, self.apply(direction) + term.apply(direction))
        length = _dot(pull, direction) / curvature if curvature > 0 else 0
        if not factors or not length:
            return (torch.cat(factors) if factors else direction).mul_(length)
        # Of one size, so that both keep their digits in float16.
        left, right = (float(factor.norm()) for factor in factors)
        size = (length * left * right) ** 0.5
        return torch.cat([factors[0] * (size / left), factors[1] * (size / right)])

    def _largest_part(self, pull: torch.Tensor, rank: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Factor the preconditioned pull, keeping what changes the teachers' outputs most."""
        solve, left, right = torch.linalg.solve_triangular, self.output_factor, self.input_factor
        white = solve(right.T, solve(left, pull, upper=False), upper=True, left=False)
        drawn = torch.randn(len(right), rank, generator=torch.Generator().manual_seed(0))
        basis = torch.linalg.qr(white @ drawn.to(white.device)).Q
        for _ in range(_POWER_STEPS):
            basis = torch.linalg.qr(white @ (white.T @ basis)).Q
        return solve(left.T, basis, upper=True), solve(right.T, white.T @ basis, upper=True)


def _dot(first: torch.Tensor, second: torch.Tensor) -> float:
    return float((first * second).sum(dtype=torch.float64))
