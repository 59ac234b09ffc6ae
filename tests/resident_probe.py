"""Assembles `bmm` candidates on the simulated device, with room for all, half and none of them."""

from collections import Counter
from dataclasses import replace

import torch

from raymerge.methods.assembly.assembler import Assembler
from raymerge.methods.linalg.factor_cache import FactorCache
from raymerge.storage.counts import counting
from tests import simulated_device as device
from tests.helpers import candidate_of, plan_of, prepare_layers


def main(job):
    plan = plan_of(job, {"method": {"name": "bmm", "factorisation": "eigen"}})
    layers, first = prepare_layers(plan), candidate_of(plan)
    second = replace(first, change=replace(first.change, ridge=((0.5,) * 4,)))

    def second_trial(room):
        assembler = Assembler(plan.layout, layers, FactorCache(0), device.DEVICE)
        assembler.resident_bytes = room
        list(assembler.weights(first))
        before = device.counts.uploaded
        with counting(Counter()) as counts:
            weights = {name: x.cpu() for name, x in assembler.weights(second)}
        assert counts["uploaded"] == device.counts.uploaded - before
        assert not counts["factorisations"]
        return weights, counts["uploaded"]

    expected, whole = second_trial(0)
    for room, fewest, most in ((whole / 2, 0.4 * whole, 0.6 * whole), (whole, 0, 0)):
        weights, uploaded = second_trial(room)
        assert fewest <= uploaded <= most, (room, uploaded)
        torch.testing.assert_close(weights, expected, rtol=0, atol=0)
    print("checked")
