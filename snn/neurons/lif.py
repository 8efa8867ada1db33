"""The leaky integrate-and-fire neuron."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from snn.layers.origin import written_in
from snn.neurons.step import StepNeuron
from snn.ops.reference import Variables
from snn.registry import register


@register("neuron", "lif")
class LIF(StepNeuron):
    """Leaky integrate-and-fire neurons: currents ``[T, B, C, ...]`` in, spikes of the same shape and type out.

    At each step the membrane is multiplied by ``leak`` and charged with the normalised current. It fires where it
    then exceeds ``threshold``, and is reset.

    Args:
        threshold: The initial threshold.
        leak: The membrane potential's decay per step, exp(-dt/τ), from 0 to 1; β in snnTorch. A vector
            gives each channel its own.
        reset: ``soft`` subtracts the threshold, ``hard`` sets the membrane to 0, and ``none`` leaves it.
        learn_threshold: Whether ``threshold`` is a parameter or a buffer.
        learn_leak: The same for ``leak``.
        channels: A number gives each of that many channels a threshold of its own.
        norm: A norm of the input. ``snn``'s own run inside the neuron's kernel.
        surrogate: The spike's derivative.
        backend: ``auto``, ``reference``, ``cpu`` or ``triton``.
        min_threshold: The floor of the threshold in effect.
        detach_reset: Whether the gradient skips the spike in the reset.
        relative: Whether the surrogate sees ``h / threshold - 1``, as in BNTT, or ``h - threshold``.
        inclusive: Whether a charge that equals the threshold fires.
        threshold_steps: A number gives each of that many steps a threshold of its own.
    """

    spike_range = (0, 1)

    def step(self, x: Tensor, state: Variables, threshold: Tensor, leak: Tensor) -> tuple[Tensor, Tensor, Variables]:
        charge = leak * state[0] + x
        spikes = self.fire(charge, threshold)
        return spikes, charge, (self.discharge(charge, spikes, threshold),)

    def _step_function(self) -> Callable[..., Any]:
        return self.step if self._has_usable_step() else self._inherited_step

    @torch.compiler.assume_constant_result
    def _has_usable_step(self) -> bool:
        """A subclass may use the name for something else, such as a counter or a schedule."""
        return inspect.ismethod(self.step) and _takes_values(self.step.__func__)

    def _inherited_step(self, x: Tensor, state: Variables, threshold: Tensor, leak: Tensor) -> Any:
        ours = next(kind for kind in type(self).__mro__ if written_in(kind, "snn.neurons."))
        return ours.step(self, x, state, threshold, leak)  # type: ignore[attr-defined]

    def _for_stream(self, state: Variables) -> Variables | Tensor:
        return state[0] if len(state) == 1 else state


@functools.lru_cache(256)
def _takes_values(step: Callable[..., Any]) -> bool:
    parameters = inspect.signature(step).parameters.values()
    return len(parameters) > 3 or any(p.kind is p.VAR_POSITIONAL for p in parameters)
