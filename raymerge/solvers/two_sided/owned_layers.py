"""The layers that one worker owns during the rounds: their tensors, and the arithmetic on them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial

import torch

from raymerge.methods.linalg.factor_cache import FactorCache
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.layout.layers import Layer, Weights
from raymerge.models.memory import FreeMemory, TensorCache
from raymerge.solvers.two_sided.measuring import moment_widths_of
from raymerge.solvers.two_sided.moments import DAMPING, Moment, weighted_mean
from raymerge.solvers.two_sided.rounds import SOLVER_STEPS, Iterate, Round
from raymerge.solvers.two_sided.system import System, Term


def kept_bytes(
    layers: Sequence[Layer],
    teachers: Sequence[Checkpoint],
    itemsize: int,
    rank: int | None,
    with_responses: bool,
    response_rank: int | None = None,
) -> dict[str, int]:
    """Count what the owner of these layers would keep of each kind, with the most used first."""
    every = sum(math.prod(shape) for layer in layers for shape in layer.shapes.values())
    linear = sum(math.prod(layer.shapes[name]) for layer in layers for name in layer.matrices)
    widths = [width for layer in layers for width in moment_widths_of(layer).values()]
    sides = sum(sum(layer.shapes[name]) for layer in layers for name in layer.matrices)
    response = response_rank * sides if response_rank else linear
    return {
        "merge": 4 * every,
        "base": itemsize * every,
        "solution": 4 * (linear + response * len(teachers) * with_responses),
        "moments": 4 * len(teachers) * sum(w * (min(rank or w, w) + 1) for w in widths),
        "experts": itemsize * every * len(set(teachers)),
        "anchor": 4 * linear,
    }


class OwnedLayers(ExitStack):
    """Every tensor is (out, in), and comes to the device for its arithmetic wherever it is kept."""

    def __init__(
        self, layers: Sequence[Layer], last: Round, start: Iterate, room: FreeMemory
    ) -> None:
        super().__init__()
        self.layers, self._start, self._data = layers, start, last.distillation
        self._device, self._is_dense = self._data.settings.device, last.rank is None
        caches, itemsize = {}, self._data.layout.read_itemsize
        forms = last.rank, last.with_responses, last.response_rank
        sizes = kept_bytes(layers, self._teachers, itemsize, *forms)
        for kind, size in sizes.items():
            taken, room = room.split(size)
            caches[kind] = self.enter_context(TensorCache(self._device, taken))
        self._merge, self._base, self._anchor = caches["merge"], caches["base"], caches["anchor"]
        self._solutions, self._moments = caches["solution"], caches["moments"]
        self._experts = caches["experts"]

    def weights(self, step: float = 0, halfway_to: Checkpoint | None = None) -> Weights:
        """Yield the model's tensors at this step toward the solution, as the model holds them."""
        for layer in self.layers:
            for name in layer.shapes:
                weight = self._delta(layer, name, step) + self._read(layer, name, self._data.base)
                if halfway_to:
                    weight.lerp_(self._read(layer, name, halfway_to).float(), 0.5)
                yield name, layer.orient(name, weight)

    def keep_moment(self, index: int, name: str, moment: Moment) -> None:
        for key, part in moment.parts(name).items():
            self._moments[index, key] = part

    def factor(self, index: int, name: str) -> torch.Tensor | None:
        """Return the factor of a calibration set's latest compact moment, if there is one."""
        key = index, f"{name}/factor"
        return self._moments[key] if key in self._moments else None  # noqa: SIM401

    def solve(self, this: Round) -> Iterator[None]:
        """Solve each matrix of these layers, and yield after each."""
        for layer in self._with_matrices:
            # Matrices that read one input follow each other, and share its factor.
            factors = FactorCache(2 * 4 * max(moment_widths_of(layer).values()) ** 2)
            for name in layer.matrices:
                self._solve_matrix(this, layer, name, factors)
                yield

    def take_step(self, step: float) -> None:
        for layer in self._with_matrices:
            for name in layer.matrices:
                self._merge[name] = self._delta(layer, name, step)

    def save(self, this: Round) -> None:
        for layer in self._with_matrices:
            held = {f"reached/{name}": self._merge[name].cpu() for name in layer.matrices}
            for index in range(len(this.moment_artifacts)):
                keys = (f"response/{index}/{name}" for name in layer.matrices)
                held |= {k: self._solutions[k].cpu() for k in keys if k in self._solutions}
            this.path.write(layer.name, held)
            for index, artifact in enumerate(this.stored_moments):
                parts = (
                    self._moment(index, name).parts(name)
                    for name in moment_widths_of(layer)
                    if self._has_moment(index, name)
                )
                artifact.write(layer.name, {k: x for part in parts for k, x in part.items()})
            self._drop_copies(this, layer)

    def restore(self, saved: Round | None) -> None:
        """Take up the start, which is what `saved` reached if there is such a round."""
        for layer in self._with_matrices:
            for name in layer.matrices:
                self._merge[name] = self._start.delta(layer, name).to(self._device, copy=True)
            if saved:
                for index, artifact in enumerate(saved.stored_moments):
                    for key, part in artifact.read_all(layer.name).items():
                        self._moments[index, key] = part.to(self._device, copy=True)
                self._drop_copies(saved, layer)

    @property
    def _with_matrices(self) -> Iterator[Layer]:
        return (layer for layer in self.layers if layer.matrices)

    @property
    def _teachers(self) -> list[Checkpoint]:
        return [each.teacher for each in self._data.calibration_sets]

    def _solve_matrix(self, this: Round, layer: Layer, name: str, factors: FactorCache) -> None:
        solution, ridge = self._merge[name], this.ridge_of(layer, name)
        terms = {
            index: self._term(layer, name, index)
            for index in range(len(self._teachers))
            if self._has_moment(index, f"out/{name}")
        }
        if terms and math.isfinite(ridge):
            system = _system(list(terms.values()), ridge, layer, name, factors)
            solution = system.solve(self._anchor_delta(layer, name), solution, SOLVER_STEPS)
            for index, term in terms.items() if this.with_responses else ():
                response = system.response(term, solution, this.response_rank)
                self._solutions[f"response/{index}/{name}"] = response
        self._solutions[name] = solution

    def _term(self, layer: Layer, name: str, index: int) -> Term:
        calibration_set = self._data.calibration_sets[index]

        def delta() -> torch.Tensor:
            teacher = self._read(layer, name, calibration_set.teacher)
            return teacher.float() - self._read(layer, name, self._data.base)

        outputs, inputs = (
            self._moment(index, key).damped(DAMPING)
            for key in (f"out/{name}", f"in/{layer.matrices[name].source}")
        )
        return Term(calibration_set.weight, outputs, inputs, delta)

    def _has_moment(self, index: int, name: str) -> bool:
        return (index, f"{name}/diagonal") in self._moments

    def _moment(self, index: int, name: str) -> Moment:
        return Moment.from_parts(lambda key: self._moments[index, key], name, self._is_dense)

    def _delta(self, layer: Layer, name: str, step: float) -> torch.Tensor:
        if name not in layer.matrices:
            return self._merge.fetch(name, partial(self._start.anchor_delta, layer, name))
        return self._merge[name].lerp(self._solutions[name], step) if step else self._merge[name]

    def _anchor_delta(self, layer: Layer, name: str) -> torch.Tensor:
        return self._anchor.fetch(name, partial(self._start.anchor_delta, layer, name))

    def _read(self, layer: Layer, name: str, checkpoint: Checkpoint) -> torch.Tensor:
        """Return a checkpoint's tensor in the type that it was saved in."""
        layout, base = self._data.layout, self._data.base
        cache = self._base if checkpoint == base else self._experts
        return cache.fetch(
            (checkpoint, name), lambda: layer.orient(name, layout.read(checkpoint, name, base))
        )

    def _drop_copies(self, saved: Round, layer: Layer) -> None:
        # Only the driver removes a round, and each is larger than the model.
        for artifact in saved.artifacts:
            artifact.drop_copy(layer.name)


def _system(
    terms: Sequence[Term], ridge: float, layer: Layer, name: str, factors: FactorCache
) -> System:
    weights = [term.weight for term in terms]

    def factor(key: str, moments: Sequence[Moment]) -> torch.Tensor:
        damping = DAMPING / len(moments[0].diagonal)
        return factors.factor(key, damping, lambda: weighted_mean(moments, weights)).float()

    inputs = factor(f"in/{layer.matrices[name].source}", [term.inputs for term in terms])
    outputs = factor(f"out/{name}", [term.outputs for term in terms])
    return System(terms, ridge, outputs, inputs)
