"""What SpikingJelly and snnTorch compute, where none of our neurons and surrogates does just that."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from snn.errors import InputError
from snn.neurons.lif import LIF, PLIF
from snn.neurons.step import StepNeuron
from snn.surrogate import Surrogate


@dataclass(frozen=True)
class Borrowed(Surrogate):
    """The gradient of another library's spike ``function``. ``name`` tells it from others in a run's checksum."""

    name: str
    function: Callable[[Tensor], Tensor]

    def derivative(self, x: Tensor) -> Tensor:
        with torch.enable_grad():
            spikes = self.function(x := x.detach().requires_grad_())
        return torch.autograd.grad(spikes, x, torch.ones_like(spikes))[0]


class UnscaledPLIF(PLIF):
    spike_range, step = (0, 1), LIF.step  # as with SpikingJelly's decay_input=False


class SnnTorchLIF(StepNeuron):
    """snnTorch's reset comes a step after the potential has exceeded the threshold, and without a delay also at once.

    ``drops_input`` is whether a reset to zero wipes out that step's input. ``axes`` is how many a sample must have,
    since snnTorch counts those of a vector from the end. ``alpha`` is the decay of a synaptic current.
    """

    spike_range = (0, 1)

    def __init__(self, reset_delay: bool, drops_input: bool, axes: int, alpha: Any, learn_alpha: bool, **options: Any):
        super().__init__(**options)
        self.reset_delay, self.drops_input, self.axes = reset_delay, drops_input, axes
        if alpha is not None:
            self.variables = 2
            self.declare("alpha", alpha, "C" if alpha.dim() else "", (0, 1), learn_alpha)

    def step(self, x: Tensor, state: Any, threshold: Tensor, leak: Tensor, alpha: Tensor | None = None) -> Any:
        current, due = x if alpha is None else alpha * state[1] + x, (state[0] > threshold).to(x.dtype)
        if self.reset == "hard" and not self.drops_input:
            charge = leak * self.discharge(state[0], due, threshold) + current
        else:
            charge = self.discharge(leak * state[0] + current, due, threshold)
        spikes = self.fire(charge, threshold)
        membrane = charge if self.reset_delay else self.discharge(charge, spikes - due, threshold)
        return spikes, charge, (membrane, current)[: self.variables]

    def _check_input(self, x: Tensor) -> None:
        super()._check_input(x)
        if self.axes not in (0, x.dim() - 2):
            raise InputError(f"snnTorch would not lay a vector along the channels of {list(x.shape)}: give [C, 1, 1].")
