"""The numeric core in the test's own process, with no Ray."""

import torch

from raymerge.assembly.assembler import Assembler
from raymerge.assembly.candidate import Candidate, Solve
from raymerge.assembly.preparation import Preparation
from raymerge.job_file import load_job
from raymerge.planner import make_plan
from raymerge.statistics.factor_cache import FactorCache
from raymerge.statistics.store import Store

CPU = torch.device("cpu")


def plan_of(job, overrides=None, purpose="merge"):
    return make_plan(load_job(job, overrides), purpose)


def prepare_layers(plan, anchor_scale=1.0, device=CPU):
    preparation = Preparation.of(plan, Store(plan.job.store), device.type == "cuda")
    for index in range(len(preparation.gram_entries)):
        preparation.collect_grams(index, plan.experts[index].calibration, device)
    for layer in plan.layout.layers:
        preparation.build_anchor(anchor_of(plan).anchor, layer, device)
        for kind in plan.gram_kinds:
            preparation.sum_moments(kind, layer, device)
    chosen = anchor_of(plan, anchor_scale)
    return [preparation.load_layer(layer, chosen) for layer in plan.layout.layers]


def anchor_of(plan, anchor_scale=1.0):
    return Candidate(*plan.anchors, anchor_scale)


def candidate_of(plan, anchor_scale=1.0):
    method = plan.job.method
    return Candidate(*plan.anchors, anchor_scale, Solve(method.ridge, method.scale, method.mix))


def merged_weights(job, overrides=None, anchor_scale=1.0, device=CPU):
    plan = plan_of(job, overrides)
    layers = prepare_layers(plan, anchor_scale, device)
    assembler = Assembler(plan.layout, layers, FactorCache(10**8), device)
    return {name: w.cpu() for name, w in assembler.weights(candidate_of(plan, anchor_scale))}
