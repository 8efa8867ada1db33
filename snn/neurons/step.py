"""Neurons in plain PyTorch, each written as one step."""

from abc import ABC, abstractmethod
from typing import get_args

import torch
from torch import Tensor, nn

from snn.errors import InputError, check_choice
from snn.layers.checks import check_leak, check_sequence, check_state
from snn.layers.norms import Norm
from snn.layers.parameters import bounded, initial_value, parameter_or_buffer
from snn.layers.state import Carry, join, split
from snn.neurons.threshold import LEAK, MIN_THRESHOLD, ThresholdNeuron
from snn.ops import reference
from snn.ops.rule import Reset
from snn.surrogate import Surrogate, Triangle, working_dtype

Variables = tuple[Tensor, ...]


class UnfusedNeuron(ThresholdNeuron):
    """The base of the neurons that have no kernel."""

    def fire(self, charge: Tensor, threshold: Tensor) -> Tensor:
        """1 where ``charge`` exceeds ``threshold``, with this layer's surrogate as its derivative."""
        return reference.fire(charge, threshold, self.surrogate, self.relative)

    def _currents(self, x: Tensor, norm_carry: Carry | None) -> tuple[Tensor, torch.dtype]:
        """The normalised input in float32 at least, and the type that the spikes are to have."""
        dtype = x.dtype if x.is_floating_point() else self.threshold.dtype
        x = x.to(dtype)
        working = working_dtype(x)
        return self._apply_norm(x.to(working) if isinstance(self.norm, Norm) else x, norm_carry).to(working), dtype


class StepNeuron(UnfusedNeuron, ABC):
    """Subclass this and write ``step``: the time loop, streaming and recording follow.

    The arguments are those of ``snn.LIF``, without ``backend``.
    """

    variables = 1
    """The number of tensors in the state. Each has the shape of one step, and starts at 0."""
    leak: Tensor

    def __init__(
        self,
        threshold: float = 1.0,
        leak: float | Tensor = LEAK,
        reset: Reset = "soft",
        *,
        learn_threshold: bool = True,
        learn_leak: bool = False,
        channels: int | None = None,
        norm: nn.Module | None = None,
        surrogate: Surrogate = Triangle(),
        min_threshold: float = MIN_THRESHOLD,
        detach_reset: bool = True,
        relative: bool = True,
    ) -> None:
        super().__init__(threshold, channels, learn_threshold, norm, surrogate, min_threshold, relative)
        check_choice("reset", reset, get_args(Reset))
        parameter_or_buffer(self, "leak", initial_value("leak", leak, 0, 1), learn_leak)
        self.reset, self.detach_reset = reset, detach_reset

    @abstractmethod
    def step(self, x: Tensor, state: Variables, threshold: Tensor, leak: Tensor) -> tuple[Tensor, Tensor, Variables]:
        """From one step's normalised input and the state, to the spikes, the charge that fired, and the next state."""

    def discharge(self, charge: Tensor, spikes: Tensor, threshold: Tensor) -> Tensor:
        """The membrane that this layer's reset leaves."""
        return reference.discharge(charge, spikes, threshold, self.reset, self.detach_reset)

    def forward(self, x: Tensor, *, carry: Carry | None = None) -> Tensor:
        check_sequence(self, x, len(self.threshold) if self.threshold.dim() else None)
        check_leak(self.leak, x)
        own, norm_carry = parts = split(carry, 2)
        state = None if own is None else own.state
        x, dtype = self._currents(x, norm_carry)
        threshold, leak = self.effective_threshold().to(x.dtype), bounded(self.leak.to(x.dtype), 0.0, 1.0)
        threshold, leak = reference.along_channels(threshold, x), reference.along_channels(leak, x)
        if state is None:
            state = tuple(torch.zeros_like(x[0]) for _ in range(self.variables))
        check_state(state[0], x)

        spikes, charges = [], []
        for current in x.unbind():
            fired, charge, state = self.step(current, state, threshold, leak)
            if not isinstance(state, tuple) or len(state) != self.variables:
                raise InputError(
                    f"variables={self.variables}, so {type(self).__name__}.step must return its state as a tuple of "
                    f"{self.variables}. For another number, set the class attribute."
                )
            spikes.append(fired.to(dtype))
            if self._membrane_watchers:
                charges.append(charge)
        if own is not None:
            own.state = state
        join(carry, parts)
        if charges:
            self._show_membranes(torch.stack(charges))
        return torch.stack(spikes)

    def extra_repr(self) -> str:
        return f"reset={self.reset}, surrogate={self.surrogate}"
