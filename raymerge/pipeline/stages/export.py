"""Writing the model and its recipe."""

import shutil

from raymerge.methods.sizes import Sizes
from raymerge.models.checkpoint import Checkpoint
from raymerge.models.embedder import Embedder
from raymerge.models.export import export_model
from raymerge.models.heads import has_head
from raymerge.models.layout import Weights
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.stages.lora import ADAPTER
from raymerge.pipeline.stages.scoring_costs import assembly_bytes
from raymerge.pipeline.stages.stage import MemoryEstimate, Stage, StageEstimate
from raymerge.report.model_card import model_card
from raymerge.report.recipe import method_keys, recipe_of, write_recipe
from raymerge.storage.output import DRAWS_FILE, REPLIES, REPORT
from raymerge.tasks.plan import Plan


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
            "lower `resources.factor_cache_gb`",
            shares_layers=True,
            driver=sizes.shard + layer,
            max_workers=1,
        )
        return StageEstimate([memory], 1, disk=2 * sizes.model)

    def run(self, context: Context, state: State) -> State:
        plan, layout, output = state.as_run(context.plan), context.plan.layout, context.output
        candidate, heads = state.winner.candidate, _heads(plan)
        kept = state.polished if state.polished and state.polished.is_kept else None
        distiller = kept.distiller if kept else None
        card = model_card(plan, recipe_of(plan, candidate, distiller), list(heads))
        layers = (context.layer_weights(candidate, at) for at in range(len(layout.layers)))
        weights: Weights = (item for layer in layers for item in layer.items())
        if kept and not candidate.is_polished:
            weights = layout.read_all(kept.model, plan.base)
        with context.progress.bar("Export"):
            # The last result describes the last model, so it mustn't outlive it.
            for name in ("result.json", REPORT, REPLIES, DRAWS_FILE):
                (output.folder / name).unlink(missing_ok=True)
                output.publish(name)
            with output.replacing("model") as folder:
                export_model(
                    folder, weights, plan.base, layout, plan.tokenizer, heads, card,
                    [expert.checkpoint for expert in plan.experts], plan.embedders,
                    plan.job.export.classifiers,
                )  # fmt: skip
                if ADAPTER in state.models and isinstance(
                    x := state.models[ADAPTER][0], Checkpoint
                ):
                    shutil.copytree(x.folder, folder / ADAPTER)
            with output.replacing("recipe.yaml") as path:
                write_recipe(path, plan, candidate, distiller)
        method = method_keys(plan, candidate)["name"]
        return state.reporting(method=method, heads=list(heads), embeds=bool(plan.embedders))


def _heads(plan: Plan) -> dict[str, Checkpoint]:
    heads = {
        task.name: task.head
        for task in plan.tasks
        if task.head and not isinstance(task.head, Embedder)
    }
    used = set(heads.values())
    for expert in plan.experts:
        # An expert with no task keeps its head too, under its own name.
        if (
            expert.checkpoint not in used
            and has_head(expert.checkpoint)
            and not plan.layout.generates
        ):
            heads.setdefault(expert.name, expert.checkpoint)
    return heads


STAGE = Exporting()
