"""One round of two-sided BMM, in pieces of a few calibration sets or one layer.

A round measures moments near the present model, solves with them, and steps toward the solution.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from raymerge.config.values import ROLES, Grid, grid_value
from raymerge.methods.factor_cache import FactorCache
from raymerge.methods.two_sided.measuring import measure_moments
from raymerge.methods.two_sided.moments import DAMPING, DenseSum, Moment, SketchedSum, weighted_mean
from raymerge.methods.two_sided.system import System, Term
from raymerge.models.checkpoint import Checkpoint
from raymerge.models.layout import Layer
from raymerge.models.resident import ResidentModel
from raymerge.storage.lazy import LazySequence
from raymerge.storage.store import Artifact, Store
from raymerge.training.distillation_data import DistillationData

Tensors = Mapping[str, torch.Tensor]

ROUND_ROWS, HELD_OUT_ROWS = 128, 32
#: The steps at which the held-out divergence is measured.
PROBED_STEPS = (0.0, 0.4, 0.8)
# Later steps of conjugate gradients mostly fit the noise in moments from so few rows.
SOLVER_STEPS = 4


@dataclass(frozen=True)
class Iterate:
    """The merged task vector: the scaled anchor, and then a step along a round's `path`."""

    anchor: Artifact
    anchor_scale: float
    path: Artifact | None = None
    step: float = 0.0

    def anchor_delta(self, layer: Layer, name: str) -> torch.Tensor:
        scale = 1.0 if name in layer.left_out else self.anchor_scale
        return scale * self.anchor.read(layer.name, name)

    def delta(self, layer: Layer, name: str) -> torch.Tensor:
        if self.path is None or name not in layer.matrices:
            return self.anchor_delta(layer, name)
        start = self.path.read(layer.name, f"start/{name}")
        return start.lerp(self.path.read(layer.name, f"solution/{name}"), self.step)

    def responses(self, layer: Layer) -> list[dict[str, torch.Tensor]]:
        """Read a layer's responses by calibration set and weight, if the round stored any."""
        found: list[dict[str, torch.Tensor]] = []
        held = self.path.read_all(layer.name) if self.path and layer.matrices else {}
        for key, tensor in held.items():
            if key.startswith("response/"):
                _, index, name = key.split("/")
                found += [{} for _ in range(len(found), int(index) + 1)]
                found[int(index)][name] = tensor
        return found


@dataclass(frozen=True)
class Round:
    distillation: DistillationData
    number: int
    #: None for dense moments.
    rank: int | None
    ridge: Grid
    #: Whether to add, for each teacher, the direction in which more weight on it would lead.
    with_responses: bool
    moment_artifacts: list[Artifact]
    earlier_moments: list[Artifact]
    path: Artifact

    @property
    def layers(self) -> list[Layer]:
        return [layer for layer in self.distillation.layout.layers if layer.matrices]

    def measure(self, model: ResidentModel, start: Iterate, indices: Sequence[int]) -> None:
        """Store the moments of the calibration sets at these indices."""
        student, layout = self.distillation.student(model), self.distillation.layout
        for index in indices:
            teacher_outputs = self.distillation.teacher_outputs(index)
            # The change in output from here to the teacher is the gradient's mean along the way,
            # and the gradient halfway is a second-order estimate of that.
            student.load(self._weights(start, halfway_to=teacher_outputs.calibration_set.teacher))
            rows = round_rows(len(teacher_outputs.examples), self.number)
            new_sum = partial(self._new_sum, self._earlier_factors(index), student.device)
            moments = measure_moments(student, layout, teacher_outputs, rows, new_sum)
            for layer in self.layers:
                names = {f"out/{name}" for name in layer.matrices}
                names |= {f"in/{matrix.source}" for matrix in layer.matrices.values()}
                parts = [moments[name].parts(name) for name in names & moments.keys()]
                self.moment_artifacts[index].write(
                    layer.name, {key: part for moment in parts for key, part in moment.items()}
                )

    def read_moments(self, layer: Layer) -> Sequence[Tensors]:
        return LazySequence(lambda artifact: artifact.read_all(layer.name), self.moment_artifacts)

    def solve(self, start: Iterate, layer: Layer) -> None:
        device, written, moments = self.distillation.settings.device, {}, self.read_moments(layer)
        # Matrices that read one input follow each other, and share its factor.
        factors = FactorCache(2 * 4 * max(map(max, layer.shapes.values())) ** 2)
        for name in layer.matrices:
            present = start.delta(layer, name).to(device)
            solution, responses = present, {}
            indices = [i for i, held in enumerate(moments) if f"out/{name}/diagonal" in held]
            if indices and math.isfinite(ridge := self._ridge(layer, name)):
                terms = LazySequence(partial(self._term, layer, name, moments), indices)
                system = _system(terms, ridge, layer, name, factors)
                anchor = start.anchor_delta(layer, name).to(device)
                solution = system.solve(anchor, present, SOLVER_STEPS)
                if self.with_responses:
                    pairs = zip(indices, terms, strict=True)
                    responses = {i: system.response(term, solution).cpu() for i, term in pairs}
            written[f"start/{name}"] = present.cpu()
            written[f"solution/{name}"] = solution.to("cpu", copy=True)
            written |= {f"response/{i}/{name}": each for i, each in responses.items()}
        self.path.write(layer.name, written)

    @torch.no_grad()
    def divergences(
        self, model: ResidentModel, start: Iterate, indices: Sequence[int]
    ) -> dict[int, list[float]]:
        """Return each calibration set's mean KL on its held-out rows, at each probed step."""
        student = self.distillation.student(model)
        teachers = {index: self.distillation.teacher_outputs(index) for index in indices}
        found: dict[int, list[float]] = {index: [] for index in indices}
        for step in PROBED_STEPS:
            student.load(self._weights(self.reached(start, step)))
            for index, teacher in teachers.items():
                batches = teacher.batches(student, held_out_rows(len(teacher.examples)))
                losses = torch.cat([teacher.outputs.loss(*batch) for batch in batches])
                found[index].append(float(losses.mean()))
        return found

    def reached(self, start: Iterate, step: float) -> Iterate:
        return Iterate(start.anchor, start.anchor_scale, self.path, step)

    def _term(self, layer: Layer, name: str, moments: Sequence[Tensors], index: int) -> Term:
        distillation, held = self.distillation, moments[index]
        calibration_set, device = distillation.calibration_sets[index], distillation.settings.device

        def delta() -> torch.Tensor:
            base = self._read(layer, name, distillation.base)
            return (self._read(layer, name, calibration_set.teacher) - base).to(device)

        outputs, inputs = (
            Moment.from_parts(held, key).to(device).damped(DAMPING)
            for key in (f"out/{name}", f"in/{layer.matrices[name].source}")
        )
        return Term(calibration_set.weight, outputs, inputs, delta)

    def _ridge(self, layer: Layer, name: str) -> float:
        """Return a matrix's ridge in units of the mean eigenvalue of one `F ⊗ G`.

        A pooler takes the last matrix's.
        """
        if name in layer.left_out:
            return math.inf
        depth, role = self.distillation.layout.depth, layer.matrices[name].role or ROLES[-1]
        index = depth - 1 if layer.index is None else layer.index
        return grid_value(self.ridge, index, depth, role) / math.prod(layer.shapes[name])

    def _new_sum(
        self, earlier: Tensors, device: torch.device, name: str, width: int
    ) -> DenseSum | SketchedSum:
        if self.rank is None:
            return DenseSum(width, device)
        return SketchedSum(width, device, self.rank, earlier.get(f"{name}/factor"))

    def _earlier_factors(self, index: int) -> Tensors:
        if self.rank is None or not self.earlier_moments:
            return {}
        held = (self.earlier_moments[index].read_all(layer.name) for layer in self.layers)
        return {key: part for stored in held for key, part in stored.items()}

    def _weights(
        self, iterate: Iterate, halfway_to: Checkpoint | None = None
    ) -> Iterator[tuple[str, torch.Tensor]]:
        for layer in self.distillation.layout.layers:
            for name in layer.shapes:
                weight = iterate.delta(layer, name).add_(
                    self._read(layer, name, self.distillation.base)
                )
                if halfway_to:
                    weight.lerp_(self._read(layer, name, halfway_to), 0.5)
                yield name, layer.orient(name, weight)

    def _read(self, layer: Layer, name: str, checkpoint: Checkpoint) -> torch.Tensor:
        return layer.orient(
            name, self.distillation.layout.read(checkpoint, name, self.distillation.base).float()
        )


def plan_rounds(
    distillation: DistillationData,
    store: Store,
    start: Iterate,
    count: int,
    rank: int | None,
    ridge: Grid,
    with_responses: bool,
) -> list[Round]:
    inputs = (
        distillation.key,
        start.anchor.key,
        start.anchor_scale,
        count,
        rank,
        ridge,
        with_responses,
    )
    rounds: list[Round] = []
    for number in range(count):
        moments = [
            store.artifact("two-sided-moments", inputs, number, index)
            for index in range(len(distillation.calibration_sets))
        ]
        earlier = rounds[-1].moment_artifacts if rounds else []
        responds = with_responses and number == count - 1
        path = store.artifact("solutions", inputs, number)
        rounds.append(Round(distillation, number, rank, ridge, responds, moments, earlier, path))
    return rounds


def held_out_rows(count: int) -> range:
    return range(count - min(HELD_OUT_ROWS, math.ceil(count / 8)), count)


def round_rows(count: int, number: int) -> list[int]:
    """List a round's rows, which are fresh while there are any, so that errors average out."""
    usable = held_out_rows(count).start or 1
    return [(number * ROUND_ROWS + row) % usable for row in range(min(ROUND_ROWS, usable))]


def best_step(divergences: Sequence[float]) -> float:
    """Return the minimum of the parabola through the probed steps, between 0 and 1."""
    at_start, middle, far = divergences
    bend = at_start - 2 * middle + far
    if not math.isfinite(bend) or bend <= 0:
        return min(zip(divergences, PROBED_STEPS, strict=True))[1]
    minimum = PROBED_STEPS[1] * (1 + (at_start - far) / (2 * bend))
    return round(min(max(minimum, 0.0), 1.0), 2)


def _system(
    terms: Sequence[Term], ridge: float, layer: Layer, name: str, factors: FactorCache
) -> System:
    weights = [term.weight for term in terms]

    def factor(key: str, moments: Sequence[Moment]) -> torch.Tensor:
        damping = DAMPING / len(moments[0].diagonal)
        return factors.factor(key, damping, lambda: weighted_mean(moments, weights)).float()

    inputs = factor(f"in/{layer.matrices[name].source}", LazySequence(lambda t: t.inputs, terms))
    outputs = factor(f"out/{name}", LazySequence(lambda t: t.outputs, terms))
    return System(terms, ridge, outputs, inputs)
