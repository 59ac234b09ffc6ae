"""Solves BMM's inner level for one matrix: `W = W0 + s·(U_a + R (G + λI)⁻¹)`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from raymerge.methods.assembly.solution import Correction, TensorLoader, Update
from raymerge.methods.assembly.transfer import as_tensor
from raymerge.solvers.bmm import spectrum
from raymerge.solvers.bmm.sums import gram_name

_KINDS = "activations", "data-free"
#: Gives the correction from a residual, and from white noise if it is a draw.
_Solve = Callable[[torch.Tensor, torch.Tensor | None], torch.Tensor]


@dataclass(frozen=True)
class RidgeCorrection(Correction):
    ridge: float
    #: The share of activation Grams, when both kinds are there.
    mix: float
    #: The posterior's precision, and the seed of a draw from it.
    draw: tuple[float, int] | None = None

    def fetch(self, loader: TensorLoader) -> Callable[[], Update]:
        name, held = loader.name, loader.arrays.solved
        names = {
            x: gram_name(loader.layer, name, x) for x in _KINDS if ("residual", x, name) in held
        }
        residuals = {kind: loader.solved("residual", kind, name) for kind in names}
        is_decomposed = ("eigenvalues", *names.values()) in held
        solve = (self._by_spectrum if is_decomposed else self._by_factor)(loader, names)

        def update() -> Update:
            residual, noise = self._mixed(residuals), None
            if self.draw:
                beta, seed = self.draw
                noise = torch.randn(residual.shape, generator=torch.Generator().manual_seed(seed))
                noise *= beta**-0.5
            correction = solve(residual, noise)
            return lambda delta, rows: delta.add_(correction[rows])

        return update

    def _by_spectrum(self, loader: TensorLoader, names: dict[str, str]) -> _Solve:
        ((kind, gram),) = names.items()
        if gram not in loader.memo:
            # The matrices that read one input follow each other, and share its eigenvectors.
            loader.memo.clear()
            loader.memo[gram] = loader.solved("gram", kind, gram)
        vectors, values = loader.memo[gram], loader.solved("eigenvalues", gram)
        return lambda x, noise: spectrum.correction(x, values, vectors, self.ridge, noise)

    def _by_factor(self, loader: TensorLoader, names: dict[str, str]) -> _Solve:
        key, uploaded = (*names.values(), self.mix), {}
        if key not in loader.memo and not loader.factors.holds(key, self.ridge):
            uploaded = {kind: loader.solved("gram", kind, gram) for kind, gram in names.items()}
            loader.memo[key] = None

        def gram() -> torch.Tensor:
            # The factor may have left the cache between the fetch and now.
            held = {kind: loader.arrays.solved["gram", kind, x] for kind, x in names.items()}
            return self._mixed(
                uploaded or {k: as_tensor(x).to(loader.device) for k, x in held.items()}
            )

        def solve(residual: torch.Tensor, noise: torch.Tensor | None) -> torch.Tensor:
            factor = loader.factors.factor(key, self.ridge, gram)
            solved = residual.to(factor.dtype, copy=True)
            # Not cholesky_solve, which copies the factor on every call.
            torch.linalg.solve_triangular(factor.T, solved, upper=True, left=False, out=solved)
            if noise is not None:
                # With G + λI = L Lᵀ, a row z L⁻¹ of standard normals has the covariance (G + λI)⁻¹.
                solved += noise.to(solved)
            torch.linalg.solve_triangular(factor, solved, upper=False, left=False, out=solved)
            return solved.float()

        return solve

    def _mixed(self, by_kind: dict[str, torch.Tensor]) -> torch.Tensor:
        if len(by_kind) == 1:
            return next(iter(by_kind.values()))
        return by_kind["data-free"].lerp(by_kind["activations"], self.mix)
