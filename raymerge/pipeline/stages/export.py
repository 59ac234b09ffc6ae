"""Writing the model and its recipe."""

import logging
import shutil
from pathlib import Path

from raymerge.methods.sizes import Sizes
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.export.writer import export_model
from raymerge.models.heads.embedder import Embedder
from raymerge.models.heads.task_heads import NamedHead, has_head
from raymerge.models.layout.layers import Weights
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.costs.scoring import assembly_bytes
from raymerge.pipeline.exported import record_export
from raymerge.pipeline.stages.lora import ADAPTER
from raymerge.pipeline.stages.stage import MemoryEstimate, Stage, StageEstimate
from raymerge.report.model_card import model_card
from raymerge.report.recipe import read_recipe
from raymerge.storage.files import write_text
from raymerge.storage.output.folder import DRAWS_FILE, REPLIES, REPORT
from raymerge.tasks.plan import Plan

# Whatever the model's size: its config, its tokenizer and its heads, and waiting for the disk.
_SECONDS = 2
log = logging.getLogger(__name__)


class Exporting(Stage):
    def estimate(self, sizes: Sizes) -> StageEstimate:
        layer = sizes.layer * sizes.stored / 4
        # The model that was last scored is still there. vLLM's is counted with its process.
        scored = sizes.parameters * sizes.settings.dtype.itemsize
        scored *= bool(sizes.plan.tasks) and not sizes.settings.uses_vllm
        memory = MemoryEstimate(
            "Export",
            layer,
            assembly_bytes(sizes) + scored,
            shares_layers=True,
            driver=sizes.shard + layer,
            max_workers=1,
        )
        return StageEstimate([memory], 1, disk=2 * sizes.model, seconds=_SECONDS)

    def run(self, context: Context, state: State) -> State:
        plan, output, best = state.as_run(context.plan), context.output, state.best
        heads = _heads(plan)
        with context.progress.bar("Export"), output.replacing("recipe.yaml") as recipe:
            write_text(recipe, best.recipe)
            if standing := context.standing_export(state):
                weights = standing.weights
            else:
                with output.replacing("model") as folder:
                    _write_model(folder, context, state, heads)
                    scores = state.objective.summary(best.validation)
                    weights = record_export(
                        output.place, folder, best.recipe, scores, context.exported
                    )
            # Only now, so that a model which outlives a failed export keeps its result.
            output.remove("result.json", REPORT, REPLIES, DRAWS_FILE)
        if plan.tasks_with("test"):
            log.info("The model is ready in %s. Its test scores follow.", output.place / "model")
        return state.reporting(
            weights=weights,
            heads=list(heads),
            embeds=bool(plan.embedders),
            architecture=plan.layout.architecture,
        )


def _write_model(folder: Path, context: Context, state: State, heads: dict[str, NamedHead]) -> None:
    plan, layout, model = context.plan, context.plan.layout, state.best.model
    weights: Weights
    if isinstance(model, Checkpoint):
        read = layout.read_all(model, plan.base)
        weights = ((name, x.to(layout.dtype_of(name))) for name, x in read)
    else:
        layers = (context.layer_weights(model, at) for at in range(len(layout.layers)))
        weights = (item for layer in layers for item in layer.items())
    recipe, classifiers = read_recipe(state.best.recipe), plan.job.export.classifiers
    if state.best.origin == "earlier":
        # The files that it has lost are made again around the very same weights.
        had = recipe.get("export", {}).get("classifiers")
        classifiers = had if "recipe_format" in recipe else bool(had)
    card = (
        model_card(plan, recipe, list(heads), state.result["method"] == "base") if recipe else None
    )
    export_model(
        folder, weights, plan.base, layout, plan.tokenizer, heads, card,
        [expert.checkpoint for expert in plan.experts], plan.embedders,
        classifiers,
    )  # fmt: skip
    if ADAPTER in state.models and isinstance(adapter := state.models[ADAPTER][0], Checkpoint):
        shutil.copytree(adapter.folder, folder / ADAPTER)


def _heads(plan: Plan) -> dict[str, NamedHead]:
    if plan.layout.is_whole:
        return {}
    if shared := plan.mean_head:
        return {"shared": NamedHead(shared)}
    heads = {
        task.name: NamedHead(task.head, task.spec.classes)
        for task in plan.job_tasks
        if task.head and not isinstance(task.head, Embedder)
    }
    used = {head.checkpoint for head in heads.values()}
    for expert in plan.experts:
        # An expert with no task keeps its head too, under its own name.
        if expert.checkpoint not in used and has_head(expert.checkpoint):
            heads.setdefault(expert.name, NamedHead(expert.checkpoint))
    return heads


STAGE = Exporting()
