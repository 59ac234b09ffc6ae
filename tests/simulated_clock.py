"""A clock that only a model's linear layers move, on a machine whose speed can change."""

import math
import time
from dataclasses import dataclass

import torch

from raymerge.models.device import DeviceSettings
from raymerge.pipeline.costs.rates import Rates

#: Operations a second. At this rate the tiny suite's default takes some minutes.
RATE = 5e7


@dataclass
class SimulatedClock:
    first_rate: float = RATE
    now: float = 0.0
    #: From this time on, the machine is `factor` times as fast.
    changes_at: float = math.inf
    factor: float = 1.0
    #: How many times too slow the timing of matrix products makes the machine seem.
    pessimism: float = 1.0

    @property
    def rate(self):
        return self.first_rate * (self.factor if self.now >= self.changes_at else 1)

    def install(self, monkeypatch):
        def forward(module, inputs):
            outputs = linear(module, inputs)
            passes = 3 if outputs.requires_grad else 1
            self.now += passes * 2 * outputs.numel() * module.in_features / self.rate
            return outputs

        def rates(*_):
            # The solves take no time here.
            return Rates(100 * RATE, 2 * self.rate / self.pessimism)

        linear = torch.nn.Linear.forward
        monkeypatch.setattr(torch.nn.Linear, "forward", forward)
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        monkeypatch.setattr(DeviceSettings, "clock", lambda _: self.now)
        monkeypatch.setattr(DeviceSettings, "present_speed", lambda _: self.rate)
        monkeypatch.setattr(Rates, "measure", rates)
        return self
