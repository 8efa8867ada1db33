"""The current-based neuron."""

from typing import Any

from torch import Tensor

from snn.errors import check_range
from snn.neurons.step import StepNeuron, Variables


class CubaLIF(StepNeuron):
    """LIF neurons that are charged by a synaptic current (Neftci, Mostafa and Zenke, 2019).

    Each step keeps the share ``synaptic_leak`` of the current. The other arguments are those of ``StepNeuron``.
    """

    variables = 2
    __constants__ = ("synaptic_leak",)

    def __init__(self, threshold: float = 1.0, *, synaptic_leak: float = 0.5, **options: Any) -> None:
        super().__init__(threshold, **options)
        check_range("synaptic_leak", synaptic_leak, 0, 1)
        self.synaptic_leak = synaptic_leak

    def step(self, x: Tensor, state: Variables, threshold: Tensor, leak: Tensor) -> tuple[Tensor, Tensor, Variables]:
        membrane, current = state
        current = self.synaptic_leak * current + x
        charge = leak * membrane + current
        spikes = self.fire(charge, threshold)
        return spikes, charge, (self.discharge(charge, spikes, threshold), current)
