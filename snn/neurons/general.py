"""The linear neuron with every value of its own, for imported networks that ``LIF`` and ``CubaLIF`` do not cover."""

from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from snn.layers.checks import check_sequence
from snn.neurons.declared import NeuronOptions
from snn.neurons.step import StepNeuron
from snn.ops.reference import Variables


class GeneralLIF(StepNeuron):
    """``CubaLIF`` with four more values for each channel. Unless it ``fires``, its output is ``h``.

    ```
    i[t] = synaptic_leak · i[t-1] + x[t] + late_bias        with no late_bias at the first step
    h[t] = leak · u[t-1] + i[t] + drift
    u[t] = v_reset after a spike, with reset="hard"
    ```
    """

    variables = 2
    VALUES = ("synaptic_leak", "late_bias", "drift", "v_reset")

    def __init__(
        self, features: int, threshold: float = 1.0, *, fires: bool = True, **options: Unpack[NeuronOptions]
    ) -> None:
        super().__init__(threshold, **options)
        self.fires, self.spike_range = fires, (0, 1) if fires else None
        for name in self.VALUES:
            self.declare(name, torch.zeros(features), axes="C", learn=False)

    def step(
        self, x: Tensor, state: Variables, threshold: Tensor, leak: Tensor, **own: Tensor
    ) -> tuple[Tensor, Tensor, Variables]:
        current = state[1] + x
        charge = leak * state[0] + current + own["drift"]
        kept = own["synaptic_leak"] * current + own["late_bias"]
        if not self.fires:
            return charge, charge, (charge, kept)
        spikes = self.fire(charge, threshold)
        membrane = self.discharge(charge, spikes, threshold) + own["v_reset"] * self._in_reset(spikes)
        return spikes, charge, (membrane, kept)


class PixelLIF(GeneralLIF):
    """The same with values for each neuron of a feature map, which it runs as one long vector."""

    def forward(self, x: Tensor, **options: Any) -> Tensor:
        check_sequence(self, x)
        return super().forward(x.flatten(2), **options).view(x.shape)
