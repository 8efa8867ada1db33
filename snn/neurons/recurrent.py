"""Recurrent connections within a layer of neurons."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from snn.errors import InputError, check_count
from snn.layers.checks import check_sequence, check_state
from snn.layers.norms import Norm
from snn.layers.state import Carry, join, split
from snn.neurons.base import Activation, Logged, Neuron, watch_membranes
from snn.neurons.lif import LIF
from snn.registry import register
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

    def _logged_parameters(self) -> dict[str, Logged]:
        """The feedback is a synapse."""
        own = {
            key: v for key, v in super()._logged_parameters().items() if not key.startswith(("neuron.", "feedback."))
        }
        return self.neuron._logged_parameters() | own

    def forward(self, x: Tensor, *, carry: Carry | None = None) -> Tensor:
        check_sequence(self, x, self.channels)
        own, norm_carry = parts = split(carry, 2)
        fired, state = (None, None) if own is None or own.state is None else own.state
        # A quantised layer lists no parameters, and neither does a replica in nn.DataParallel.
        weights = next(self.feedback.parameters(), x if x.is_floating_point() else x.float()).dtype
        x = x if x.is_floating_point() else x.to(weights)
        dtype, working = x.dtype, working_dtype(x)
        x = self._apply_norm(x.to(working) if isinstance(self.norm, Norm) else x, norm_carry).to(working)
        fired = torch.zeros_like(x[0]) if fired is None else fired
        check_state(fired, x)

        spikes, inner = [], Carry(state)
        charges: list[Tensor] = []
        with watch_membranes(self.neuron, charges.append) if self._membrane_watchers else nullcontext():
            for current in x.unbind():
                feedback = self.feedback(fired.movedim(1, -1).to(weights)).movedim(-1, 1)
                fired = self.neuron((current + feedback)[None], carry=inner).squeeze(0)
                spikes.append(fired.to(dtype))
        if own is not None:
            own.state = (fired, inner.state)
        join(carry, parts)
        if charges:
            self._show_membranes(torch.cat(charges))
        return torch.stack(spikes)


@register("neuron", "rlif")
class RecurrentLIF(Recurrent):
    """``Recurrent`` around a ``LIF`` of these ``options``, as wide as its norm."""

    options_of = LIF

    def __init__(self, *, norm: Norm, **options: Any) -> None:
        super().__init__(LIF(norm=norm, **options), norm.channels)
