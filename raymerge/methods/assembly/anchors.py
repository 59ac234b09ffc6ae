"""Building one anchor's task vector, a layer at a time where its rule allows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from raymerge.config.anchor import Anchor
from raymerge.methods.assembly.task_vectors import TaskVectors
from raymerge.methods.assembly.weighing import Weighing, position_of
from raymerge.methods.rules import rule_of, streams_anchor
from raymerge.methods.rules.rule import MergeRule, RuleInputs, Survey
from raymerge.models.layout.layers import Layer
from raymerge.models.resident import ResidentModel
from raymerge.storage.lazy import LazySequence
from raymerge.storage.store.artifacts import Artifact, Store, digest, read_each
from raymerge.tasks.plan import Plan
from raymerge.training.distillation_data import DistillationData


@dataclass(frozen=True)
class AnchorBuilder:
    inputs: RuleInputs
    artifact: Artifact
    gram_artifacts: list[Artifact]
    survey: Survey | None
    #: If false, a layer is merged whenever it is asked for.
    is_stored: bool

    @classmethod
    def of(
        cls,
        anchor: Anchor,
        plan: Plan,
        store: Store,
        grams: list[Artifact],
        distillation: DistillationData,
    ) -> Self:
        experts, only = [expert.checkpoint for expert in plan.experts], plan.job.only
        sources = [plan.anchor_checkpoint] if plan.anchor_checkpoint else experts
        weighing = Weighing(plan.expert_indices, anchor.weights or {})
        rule = rule_of(anchor)
        serves_all = (anchor.tensors or rule.tensors) == "all" and not rule.needs_grams
        is_by_change = plan.job.control_tokens == "changed" and len(sources) > 1 and not serves_all
        control = plan.base.edits.control_ids * is_by_change
        vectors = TaskVectors(
            plan.base, sources, plan.layout, weighing, control, rule.others_by_change
        )
        served = frozenset(
            name
            for layer in plan.layout.layers
            for name in (layer.shapes if serves_all else layer.matrices).keys() - layer.left_out
        )
        rows = [expert.calibration for expert in plan.experts] if rule.is_built_whole else []
        teachers = distillation if rule.needs_teachers else None
        inputs = RuleInputs(anchor, vectors, teachers, rows, served)

        data = [artifact.key for artifact in grams] if rule.needs_grams else None
        recipe: Any = [anchor.name, anchor.options, teachers.key if teachers else data]
        recipe += [rule.source] if rule.source else []
        recipe += [anchor.schedules, plan.expert_indices] if anchor.schedules else []
        recipe += [control] if control else []
        if plan.anchor_checkpoint:
            recipe = store.fingerprint(plan.anchor_checkpoint)
        weights = store.fingerprint(plan.base), list(map(store.fingerprint, experts))
        part: list[object] = [only.model_dump()] if only else []
        part += ["adapter"] if plan.job.export.lora else []
        artifact = store.artifact("anchors", (plan.layout.key, *weights), recipe, *part)
        return cls(inputs, artifact, grams, rule.survey(inputs, store), not streams_anchor(plan))

    @property
    def rule(self) -> MergeRule:
        return rule_of(self.inputs.anchor)

    @property
    def missing_layers(self) -> list[Layer]:
        layers = self.inputs.vectors.layout.layers if self.is_stored else ()
        return [layer for layer in layers if not self.artifact.has(layer.name)]

    @property
    def steps(self) -> int:
        """The number of notes that `build_whole` yields."""
        training = self.rule.training_steps(self.inputs.anchor.options)
        return training + len(self.inputs.vectors.layout.layers)

    def with_weights(self, weights: Mapping[str, Any]) -> Self:
        vectors = self.inputs.vectors
        vectors = replace(vectors, weighing=replace(vectors.weighing, weights=weights))
        return replace(self, inputs=replace(self.inputs, vectors=vectors), is_stored=False)

    def build_whole(self, model: ResidentModel) -> Iterator[str]:
        """Store all layers of a rule that is built whole, and yield a note after each step."""
        layers = yield from self.rule.build(self.inputs, model, self.survey)
        for layer, merged in layers:
            self.artifact.write(layer.name, merged)
            yield ""

    def build_layer(self, layer: Layer, device: torch.device) -> None:
        self.artifact.write(layer.name, self._merged(layer, device))

    def read_layer(self, layer: Layer) -> dict[str, torch.Tensor]:
        if self.is_stored:
            return self.artifact.read_all(layer.name)
        return self._merged(layer, torch.device("cpu"))

    def _merged(self, layer: Layer, device: torch.device) -> dict[str, torch.Tensor]:
        return {name: self.tensor(layer, name, device).cpu() for name in layer.shapes}

    def tensor(self, layer: Layer, name: str, device: torch.device) -> torch.Tensor:
        rule, vectors, options = self.rule, self.inputs.vectors, self.inputs.anchor.options
        if name not in self.inputs.served:
            return vectors.unmerged(layer, name, device)
        position, defaults = position_of(vectors.layout, layer, name), rule.defaults
        given = {
            key: vectors.weighing.option(value, position, defaults[key])
            for key, value in options.items()
            if key in defaults
        }
        if rule.takes("base"):
            given["base"] = vectors.weight(layer, name, vectors.base).to(device)
        if rule.needs_grams:
            source = layer.matrices[name].source
            given["grams"] = read_each(self.gram_artifacts, layer.name, source, device)
        if self.survey:
            given |= self.survey.arguments(layer, name, device)
        if rule.takes("seeds"):
            experts, seed = range(len(vectors.experts)), options.get("seed", 0)
            given["seeds"] = [int(digest(seed, name, expert), 16) for expert in experts]
        if not rule.takes("weights"):
            return rule.merge(vectors.weighted(layer, name, device), **given)
        deltas, weights = vectors.deltas(layer, name, device), vectors.weights(layer, name)
        if (own := vectors.weighing.of_base(position)) is not None:
            deltas, weights = _and_no_change(deltas), [*weights, own]
        return rule.merge(deltas, weights=weights, **given)


def _and_no_change(deltas: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    def delta(at: int) -> torch.Tensor:
        return deltas[at] if at < len(deltas) else torch.zeros_like(deltas[0])

    return LazySequence(delta, range(len(deltas) + 1))
