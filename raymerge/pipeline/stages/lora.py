"""Truncating the merge's change to a LoRA adapter, and scoring that on validation rows."""

import json
import uuid
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from raymerge.methods.linalg.truncation import truncated
from raymerge.methods.sizes import Sizes
from raymerge.models.checkpoints.adapter import Adapter
from raymerge.models.checkpoints.checkpoint import ADAPTER_CONFIG, Checkpoint
from raymerge.models.layout.layers import Layer
from raymerge.models.layout.parts import adapted
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.stages.stage import Stage, StageEstimate
from raymerge.runtime.worker import Work, Worker
from raymerge.storage import paths
from raymerge.storage.store.artifacts import read_each
from raymerge.tasks.plan import Plan

#: Its name among a result's models, and its folder in the export.
ADAPTER = "adapter"


class Truncation(Stage):
    def applies(self, plan: Plan) -> bool:
        return bool(plan.job.export.lora)

    def estimate(self, sizes: Sizes) -> StageEstimate:
        sides = [min(x.shapes[name]) for x in sizes.layout.layers for name in x.solved]
        return StageEstimate(
            max_workers=sizes.layout.depth,
            operations=2 * sizes.product_operations,
            eigen_operations=sum(side**3 for side in sides),
            scoring_operations=sum(sizes.split_operations.values()),
        )

    def run(self, context: Context, state: State) -> State:
        if standing := context.standing_export(state):
            return _with_adapter(context, state, standing.model.folder / ADAPTER)
        plan, layout, model = context.plan, context.plan.layout, state.best.model
        rank, grams = plan.job.export.lora or 0, context.preparation.gram_artifacts
        solution = state.solution

        def gram_of(layer: Layer, name: str, device: torch.device) -> torch.Tensor | None:
            source = layer.matrices[name].source
            if solution and (gram := solution.input_gram(layer, name, device)) is not None:
                return gram
            own = (
                x / (float(x.trace()) or 1) for x in read_each(grams, layer.name, source, device)
            )
            return sum(own, torch.zeros((), device=device)) if grams else None

        def factors(worker: Worker, position: int) -> dict[str, torch.Tensor]:
            layer, device = layout.layers[position], worker.device
            found: dict[str, torch.Tensor] = {}
            if isinstance(model, Checkpoint):
                merged = {name: layout.read(model, name, plan.base) for name in layer.solved}
            else:
                merged = worker.layer_weights(model, position)
            for name in adapted(layer):
                delta = merged[name].float() - layout.read(plan.base, name, plan.base)
                if (delta := layer.orient(name, delta).to(device)).any():
                    up, down = truncated(delta, rank, gram_of(layer, name, device))
                    module = f"base_model.model.{name.removesuffix('.weight')}"
                    found |= {f"{module}.lora_B.weight": up, f"{module}.lora_A.weight": down}
            return {key: x.to(layout.dtype).cpu().contiguous() for key, x in found.items()}

        # Under a name of its own, since it is quick to make and is dropped as the run ends.
        artifact = context.store.artifact("adapters", uuid.uuid4().hex)
        context.hold.add([artifact.name])
        layers = context.each("Adapter", factors, range(layout.depth), Work.ENGINE)
        tensors = {key: tensor for _, found in layers for key, tensor in found.items()}
        if not tensors:
            context.progress.give_notice("The model is the base, so there is no adapter to export.")
            return state
        with paths.writing_model(artifact.folder) as folder:
            _write_adapter(folder, tensors, plan)
        state = replace(state, temporary=(*state.temporary, artifact))
        return _with_adapter(context, state, paths.readable_model(artifact.folder))


def _with_adapter(context: Context, state: State, folder: Path) -> State:
    if not (folder / ADAPTER_CONFIG).is_file():
        return state
    adapter = Adapter(folder, None, context.plan.base.trusted, base=context.plan.base)
    scores = context.evaluator(state).whole("Adapter on validation rows", adapter, "validation")
    return replace(state, models={**state.models, ADAPTER: (adapter, scores)})


def _write_adapter(folder: Path, tensors: dict[str, torch.Tensor], plan: Plan) -> None:
    rank, layers = plan.job.export.lora, plan.layout.layers
    modules = {key.removeprefix("base_model.model.").rsplit(".", 2)[0] for key in tensors}
    settings = {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM" if plan.layout.family.is_seq2seq else "CAUSAL_LM",
        "base_model_name_or_path": plan.base.hub_name or plan.base.folder.name,
        "r": rank,
        "lora_alpha": rank,
        "target_modules": sorted(modules),
        "fan_in_fan_out": any(x.transposed for layer in layers for x in layer.matrices.values()),
        "bias": "none",
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    (folder / ADAPTER_CONFIG).write_text(json.dumps(settings, indent=2), encoding="utf-8")


STAGE = Truncation()
