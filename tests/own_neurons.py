"""Neurons as users write them."""

import torch
from torch import nn

import snn


class Ternary(snn.StepNeuron):
    def step(self, x, state, threshold, leak):
        charge = leak * state[0] + x
        spikes = self.fire(charge, threshold) - self.fire(-charge, threshold)
        return spikes, charge, (charge - threshold * spikes.detach(),)


class Burst(snn.StepNeuron):
    """From 0 to 4 spikes at a step."""

    def step(self, x, state, threshold, leak):
        charge = leak * state[0] + x
        spikes = sum(self.fire(charge - level * threshold, threshold) for level in range(4))
        return spikes, charge, (charge - threshold * spikes.detach(),)


class OwnBarrier(snn.StepNeuron):
    """It never uses ``threshold``."""

    def __init__(self, **options):
        super().__init__(**options)
        self.barrier, self.gains = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.ones(2))

    def step(self, x, state, threshold, leak):
        charge = leak * state[0] + self.gains.prod() * x
        spikes = self.fire(charge, self.barrier)
        return spikes, charge, (self.discharge(charge, spikes, self.barrier),)


class Fixed(snn.StepNeuron):
    """It repeats ``outputs`` over its channels. Its threshold's gradient is 0, and not absent."""

    def __init__(self, outputs: list[float], **options):
        super().__init__(**options)
        self.outputs = outputs

    def step(self, x, state, threshold, leak):
        pattern = torch.tensor(self.outputs).repeat(x.shape[1])[: x.shape[1]]
        return pattern + 0 * x + 0 * threshold, x, state


def own(name):
    return f"+neuron._target_={__name__}.{name}"
