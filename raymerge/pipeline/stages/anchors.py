"""Building the task vector of each anchor that the run may choose."""

from collections.abc import Iterator
from dataclasses import replace

from raymerge.config.anchor import METHOD_OPTIONS
from raymerge.methods.rules import rule_of, streams_anchor
from raymerge.methods.rules.rule import Survey
from raymerge.methods.sizes import Sizes
from raymerge.models.layout.layers import Layer
from raymerge.pipeline.context import Context, State
from raymerge.pipeline.stages.stage import SMOKE_STEPS, MemoryEstimate, Stage, StageEstimate
from raymerge.runtime.worker import Work, Worker
from raymerge.tasks.plan import Plan


class Anchors(Stage):
    def estimate(self, sizes: Sizes) -> StageEstimate:
        plan, rules = sizes.plan, list(map(rule_of, sizes.plan.anchors.values()))
        host, device = map(max, zip(*(rule.memory(sizes) for rule in rules), strict=True))
        stored = 0 if streams_anchor(plan) else sum(rule.stored_bytes(sizes) for rule in rules)
        sides = [min(x.shapes[name]) for x in sizes.layout.layers for name in x.matrices]
        spectra = sum(rule.decompositions(len(plan.experts)) for rule in rules)
        return StageEstimate(
            [MemoryEstimate("Anchor", host, device)],
            1 if all(rule.is_built_whole for rule in rules) else sizes.layout.depth,
            operations=2 * len(plan.experts) * sizes.product_operations,
            eigen_operations=spectra * sum(side**3 for side in sides),
            stored=stored,
            disk=stored + len(rules) * sizes.checkpoints(len(plan.experts) + 1),
        )

    def shrink(self, plan: Plan) -> Plan:
        name, anchor = next(iter(plan.anchors.items()))
        if "steps" in METHOD_OPTIONS.get(anchor.name or "", ()):
            anchor = anchor.with_options({"steps": SMOKE_STEPS})
        return replace(plan, anchors={name: anchor})

    def run(self, context: Context, state: State) -> State:
        builders = context.preparation.anchors
        missing = {name: layers for name, x in builders.items() if (layers := x.missing_layers)}
        # By key, since the variants of one rule share their surveys.
        surveys = {
            artifact.key: (survey, expert)
            for name in missing
            if (survey := builders[name].survey)
            for expert, artifact in enumerate(survey.artifacts)
            if not survey.is_done(expert)
        }
        context.run("Surveys of the experts", _survey, list(surveys.values()), Work.MODEL)

        def build_layer(worker: Worker, item: tuple[str, Layer]) -> None:
            builders[item[0]].build_layer(item[1], worker.device)

        def build_whole(worker: Worker, name: str) -> Iterator[str]:
            return builders[name].build_whole(worker.model)

        whole = [name for name in missing if builders[name].rule.is_built_whole]
        layers_to_build = [
            (name, x) for name in missing if name not in whole for x in missing[name]
        ]
        context.run("Anchor", build_layer, layers_to_build, Work.TENSORS)
        if whole:
            with context.progress.bar("Anchor", sum(builders[x].steps for x in whole)) as advance:
                for note in context.executor.stream(build_whole, whole):
                    advance(note)
        return state.reporting(anchors_built=len(missing))


def _survey(worker: Worker, item: tuple[Survey, int]) -> None:
    item[0].run(worker.model, item[1])


STAGE = Anchors()
