"""Recurrent connections within a layer of neurons."""

from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from snn.errors import InputError, check_count
from snn.layers.checks import check_sequence, check_state
from snn.layers.norms import Norm
from snn.layers.state import Carry
from snn.neurons.base import Activation, Neuron
from snn.neurons.lif import LIF
from snn.surrogate import working_dtype


def _of_the_neuron(name: str) -> property:
    return property(lambda self: getattr(self.neuron, name), lambda self, value: setattr(self.neuron, name, value))


class Recurrent(Neuron):
    """``neuron``, fed its own spikes of the step before through a linear layer (Zenke and Vogels, 2021).

    That layer connects the ``channels``, at each pixel of a feature map. This module takes over the neuron's norm,
    which then covers the input and not the feedback.
    """

    surrogate = _of_the_neuron("surrogate")
    backend = _of_the_neuron("backend")
    backend_for = _of_the_neuron("backend_for")

    def __init__(self, neuron: nn.Module, channels: int) -> None:
        if not isinstance(neuron, Neuron) or isinstance(neuron, Activation) or not neuron.streams:
            raise InputError(
                f"neuron={type(getattr(neuron, 'function', neuron)).__name__} cannot be recurrent: that takes a neuron "
                "which spikes, one step after another. Give neuron=lif, or a model such as mlp."
            )
        check_count("channels", channels)
        super().__init__(neuron.norm)
        neuron.norm = None
        self.feedback = nn.Linear(channels, channels, bias=False)
        self.neuron, self.channels = neuron, channels

    def effective_threshold(self) -> Tensor | None:
        return self.neuron.effective_threshold()

    def forward(self, x: Tensor, *, carry: Carry | None = None) -> Tensor:
        check_sequence(self, x, self.channels)
        carry = carry or Carry()
        fired, state, norm_state = (None, None, None) if carry.state is None else carry.state
        norm_carry = Carry(streaming=carry.streaming, state=norm_state)
        weights = next(self.feedback.parameters()).dtype
        x = x if x.is_floating_point() else x.to(weights)
        dtype, working = x.dtype, working_dtype(x)
        x = self._apply_norm(x.to(working) if isinstance(self.norm, Norm) else x, norm_carry).to(working)
        fired = torch.zeros_like(x[0]) if fired is None else fired
        check_state(fired, x)

        spikes, charges = [], []
        for current in x.unbind():
            feedback = self.feedback(fired.movedim(1, -1).to(weights)).movedim(-1, 1)
            inner = Carry(streaming=True, state=state, wants_membranes=carry.wants_membranes)
            fired, state = self.neuron((current + feedback)[None], carry=inner).squeeze(0), inner.state
            spikes.append(fired.to(dtype))
            if inner.membranes is not None:
                charges.append(inner.membranes)
        if carry.streaming:
            carry.state = (fired, state, () if norm_carry.state is None else norm_carry.state)
        if charges:
            carry.membranes = torch.cat(charges)
        return torch.stack(spikes)


@wraps(LIF, assigned=(), updated=())  # The config takes its keys from the signature, which so is LIF's.
def recurrent_lif(*, norm: Norm, **options: Any) -> Recurrent:
    return Recurrent(LIF(norm=norm, **options), norm.channels)
