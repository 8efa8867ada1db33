"""The leaky integrate-and-fire neuron."""

from typing import get_args

import torch
from torch import Tensor, nn

from snn.errors import InputError, check_choice
from snn.layers.checks import check_leak, check_sequence, check_state, check_tensor
from snn.layers.hooks import has_hooks
from snn.layers.norms import Affine, Norm
from snn.layers.parameters import bounded, initial_value, parameter_or_buffer
from snn.layers.state import Carry, join, split
from snn.neurons.threshold import LEAK, MIN_THRESHOLD, ThresholdNeuron
from snn.ops import dispatch, reference
from snn.ops.backend import Backend, choose_backend
from snn.ops.codegen.lowering import lower
from snn.ops.rule import Fusion, Reset, Rule
from snn.registry import register
from snn.surrogate import Surrogate, Triangle, check_surrogate, working_dtype


@register("neuron", "lif")
class LIF(ThresholdNeuron):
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
    """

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
        backend: Backend = "auto",
        min_threshold: float = MIN_THRESHOLD,
        detach_reset: bool = True,
        relative: bool = True,
    ) -> None:
        super().__init__(threshold, channels, learn_threshold, norm, surrogate, min_threshold, relative)
        check_choice("reset", reset, get_args(Reset))
        check_choice("backend", backend, get_args(Backend))
        parameter_or_buffer(self, "leak", initial_value("leak", leak, 0, 1), learn_leak)
        self.reset, self.detach_reset, self.backend = reset, detach_reset, backend
        self._derivative = lower(surrogate)  # Here and not in forward, where it would break a compiled graph.

    def backend_for(self, x: Tensor) -> str:
        """The back end that runs this layer on ``x``."""
        check_tensor(self, x)
        if not self._derivative.describes(self.surrogate):
            check_surrogate(self.surrogate)
            self._derivative = torch.compiler.disable(lower)(self.surrogate)
        return choose_backend(self.backend, x, self._derivative)

    def forward(self, x: Tensor, *, carry: Carry | None = None, fusion: Fusion = Fusion()) -> Tensor:
        self._check_input(x)
        dtype = x.dtype if x.is_floating_point() else self.threshold.dtype
        x = x.to(dtype)
        working, contiguous = working_dtype(x), x[0].is_contiguous()
        backend = self.backend_for(x)
        rule = Rule(self.reset, self.detach_reset, self.relative, self._derivative)
        own, norm_carry = parts = split(carry, 2)
        membrane = None if own is None else _initial(x, own.state)

        x, affine = self._normalize(x, backend, norm_carry)
        inputs = (x, affine, self._threshold(working), bounded(self.leak.to(working), 0.0, 1.0), membrane, rule)
        spikes, membrane = dispatch.lif(*inputs, backend, fusion)
        if own is not None:
            own.state = membrane
        join(carry, parts)
        if self._membrane_watchers:
            self._show_membranes(torch.stack(reference.lif(*inputs)[1]))
        # The kernels work channels-last. A caller who gave contiguous steps may count on .view().
        return spikes.to(dtype).contiguous() if contiguous else spikes.to(dtype)

    def _fuses_norm(self) -> bool:
        """Whether no module is called between the input and the kernel."""
        norm = self.norm
        return norm is None or (isinstance(norm, Norm) and type(norm).forward is Norm.forward and not has_hooks(norm))

    def _normalize(self, x: Tensor, backend: str, carry: Carry | None) -> tuple[Tensor, Affine | None]:
        if isinstance(self.norm, Norm) and self._fuses_norm():
            return self.norm.coefficients(x, backend, carry)
        if isinstance(self.norm, Norm):
            x = x.to(working_dtype(x))  # As in the kernel, the normalised value is not rounded to the input's type.
        return self._apply_norm(x, carry), None

    def _check_input(self, x: Tensor) -> None:
        check_sequence(self, x, len(self.threshold) if self.threshold.dim() else None)
        check_leak(self.leak, x)
        if x.device != (device := self.threshold.device):
            name = type(self).__name__
            raise InputError(f"{name} is on {device}, but its input is on {x.device}: move one with .to().")

    def extra_repr(self) -> str:
        return f"reset={self.reset}, surrogate={self.surrogate}, backend={self.backend}"


def _initial(x: Tensor, membrane: Tensor | None) -> Tensor:
    """The membrane that a piece of a stream starts from."""
    if membrane is None:
        return torch.zeros_like(x[0], dtype=working_dtype(x))
    check_state(membrane, x)
    return membrane.to(working_dtype(x))
