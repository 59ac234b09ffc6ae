"""Building one anchor's task vector, an expert or a layer at a time where the method allows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from raymerge.assembly.adamerging import USUAL_STEPS, adamerging
from raymerge.assembly.in_sequence import regmean_in_sequence
from raymerge.assembly.task_vectors import TaskVectors
from raymerge.checkpoints.layout import Layer
from raymerge.job_anchor import Anchor
from raymerge.methods import METHODS, method_of
from raymerge.on_demand import OnDemand
from raymerge.plan import Plan
from raymerge.statistics.magnitudes import least_of_largest
from raymerge.statistics.store import Entry, Store, digest
from raymerge.tasks.example import Tokens
from raymerge.teaching.course import Course
from raymerge.teaching.information import fisher_diagonal

_FISHER_ROWS = 256
_CUTOFF = "cutoff"


@dataclass(frozen=True)
class AnchorWork:
    anchor: Anchor
    vectors: TaskVectors
    entry: Entry
    gram_entries: list[Entry]
    #: For each expert, what the method must know of all of it first, if anything.
    surveys: list[Entry]
    #: The experts' calibration rows, for a method that runs them itself.
    rows: list[list[Tokens]]
    course: Course | None

    @classmethod
    def of(
        cls, anchor: Anchor, plan: Plan, store: Store, grams: list[Entry], course: Course | None
    ) -> Self:
        experts, only = [expert.checkpoint for expert in plan.experts], plan.job.only
        weights = list(map(store.fingerprint, experts))
        model = plan.layout.architecture, store.fingerprint(plan.base)
        sources = [plan.anchor_checkpoint] if plan.anchor_checkpoint else experts
        vectors = TaskVectors(plan.base, sources, plan.layout, only.rest if only else "average")
        method, options, name = method_of(anchor), anchor.options, anchor.name
        surveys = []
        if name == "fisher" and course:
            lessons = course.note_entries[: len(experts)]
            surveyed = {key: options.get(key) for key in ("rows", "seed")}, plan.layout.unties
            surveys = [store.entry("fishers", notes.key, surveyed) for notes in lessons]
        elif density := _density_over_model(anchor):
            surveyed = density, _ruled_names(anchor, vectors)  # type: ignore[assignment]
            surveys = [store.entry("cutoffs", model, own, surveyed) for own in weights]
        data = [entry.key for entry in grams] if method.needs_grams else None
        recipe: Any = [name, options, course.key if course and anchor.learns else data]
        recipe += [method.source] if method.source else []
        if plan.anchor_checkpoint:
            recipe = store.fingerprint(plan.anchor_checkpoint)
        part = [only.model_dump()] if only else []
        entry = store.entry("anchors", (*model, weights), recipe, *part)
        rows = [expert.calibration for expert in plan.experts] if name == "regmean++" else []
        return cls(anchor, vectors, entry, grams, surveys, rows, course if anchor.learns else None)

    @property
    def missing_layers(self) -> list[Layer]:
        return [layer for layer in self.vectors.layout.layers if not self.entry.has(layer.name)]

    def is_surveyed(self, expert: int) -> bool:
        layers = self.vectors.layout.layers
        files = [layer.name for layer in layers] if self.anchor.name == "fisher" else [_CUTOFF]
        return all(map(self.surveys[expert].has, files))

    def survey(self, expert: int, device: torch.device) -> None:
        layout, entry, options = self.vectors.layout, self.surveys[expert], self.anchor.options
        if density := _density_over_model(self.anchor):
            own = replace(self.vectors, experts=[self.vectors.experts[expert]])
            ruled = set(_ruled_names(self.anchor, own))
            places = [(x, name) for x in layout.layers for name in x.shapes if name in ruled]
            deltas = OnDemand(lambda place: own.deltas(place[0], place[1], device)[0], places)
            entry.write(_CUTOFF, {_CUTOFF: torch.tensor(least_of_largest(deltas, density))})
            return
        assert self.course, "Fisher information is measured on the lessons."
        student, notes = self.course.student(), self.course.notes(expert)
        student.load((n, layout.read(notes.teacher, n, self.vectors.base)) for n in layout.shapes)
        rows, seed = options.get("rows", _FISHER_ROWS), options.get("seed", 0)
        found = fisher_diagonal(student, list(layout.shapes), notes, rows, seed)
        for layer in layout.layers:
            entry.write(
                layer.name, {name: layer.orient(name, found[name]) for name in layer.shapes}
            )

    @property
    def steps(self) -> int:
        """How many notes `build` yields."""
        trains = self.anchor.name == "adamerging"
        training: int = self.anchor.options.get("steps", USUAL_STEPS) if trains else 0
        return training + len(self.vectors.layout.layers)

    def build(self, device: torch.device) -> Iterator[str]:
        """Write all layers, and yield a note after each step."""
        options = self.anchor.options
        layers: Iterator[tuple[Layer, dict[str, torch.Tensor]]]
        if self.anchor.name == "regmean++":
            layers = regmean_in_sequence(self.vectors, self.rows, device, **options)
        elif self.anchor.name == "adamerging" and self.course:
            layers = yield from adamerging(self.vectors, self.course, self._cutoffs(), **options)
        else:
            layers = ((own, self._merged(own, device)) for own in self.vectors.layout.layers)
        for layer, merged in layers:
            self.entry.write(layer.name, merged)
            yield ""

    def build_layer(self, layer: Layer, device: torch.device) -> None:
        """For a method that isn't built whole."""
        self.entry.write(layer.name, self._merged(layer, device))

    def _merged(self, layer: Layer, device: torch.device) -> dict[str, torch.Tensor]:
        return {name: self._tensor(layer, name, device).cpu() for name in layer.shapes}

    def _tensor(self, layer: Layer, name: str, device: torch.device) -> torch.Tensor:
        if not _is_ruled(self.anchor, layer, name):
            return self.vectors.unmerged(layer, name, device)
        method, options = method_of(self.anchor), self.anchor.options
        given = {key: value for key, value in options.items() if key in method.defaults}
        if method.needs_grams:
            source = layer.matrices[name].source
            given["grams"] = _read_each(self.gram_entries, layer, source, device)
        if self.anchor.name == "fisher":
            given["fishers"] = _read_each(self.surveys, layer, name, device)
        elif self.surveys:
            given["cutoffs"] = self._cutoffs()
        if method.takes("seeds"):
            experts, seed = range(len(self.vectors.experts)), options.get("seed", 0)
            given["seeds"] = [int(digest(seed, name, expert), 16) for expert in experts]
        return method.merge(self.vectors.deltas(layer, name, device), **given)

    def _cutoffs(self) -> list[float]:
        return [float(entry.read(_CUTOFF, _CUTOFF)) for entry in self.surveys]


def _read_each(
    entries: list[Entry], layer: Layer, name: str, device: torch.device
) -> Sequence[torch.Tensor]:
    return OnDemand(lambda entry: entry.read(layer.name, name).to(device), entries)


def _density_over_model(anchor: Anchor) -> float | None:
    """None unless the method keeps each expert's largest entries over the whole model."""
    if anchor.trim == "model":
        return float(anchor.density or method_of(anchor).defaults["density"])
    usual = METHODS["doge"].defaults["density"]
    return (anchor.density or usual) if "doge" in (anchor.name, anchor.start) else None


def _is_ruled(anchor: Anchor, layer: Layer, name: str) -> bool:
    """Whether the method's own rule serves the tensor."""
    method = method_of(anchor)
    takes_all = (anchor.tensors or method.tensors) == "all" and not method.needs_grams
    return name not in layer.left_out and (takes_all or name in layer.matrices)


def _ruled_names(anchor: Anchor, vectors: TaskVectors) -> list[str]:
    layers = vectors.layout.layers
    return [name for layer in layers for name in layer.shapes if _is_ruled(anchor, layer, name)]
