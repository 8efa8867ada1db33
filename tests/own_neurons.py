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


class Adapting(snn.StepNeuron):
    """It needs the layer's width and the number of steps."""

    variables = 2

    def __init__(self, features, timesteps, gain: float = 0.5, **options):
        super().__init__(**options)
        self.declare("gain", torch.full((features,), gain), axes="C", bounds=(0, 1))
        self.declare("offset", torch.zeros(timesteps, features), axes="TC")

    def step(self, x, state, threshold, leak, gain, offset):
        u, a = state
        h = leak * u + x - gain * a
        s = self.fire(h, threshold + offset)
        return s, h, (self.discharge(h, s, threshold), 0.9 * a + s)


class Signed(Ternary):
    spike_range = (-1, 1)


class Overshooting(Burst):
    """It breaks the range that it declares."""

    spike_range = (0, 1)


def own(name):
    return f"+neuron._target_={__name__}.{name}"
