"""The leaky integrate-and-fire neuron."""

from typing import get_args

import torch
from torch import Tensor, nn

from snn.errors import InputError, check_choice, check_range
from snn.layers.checks import check_sequence, check_state
from snn.layers.norms import Affine, Norm
from snn.layers.parameters import bounded, register
from snn.layers.state import Carry, has_hooks
from snn.neurons.threshold import MIN_THRESHOLD, ThresholdNeuron
from snn.ops import dispatch, reference, saving
from snn.ops.backend import Backend, choose_backend
from snn.ops.codegen.lowering import lower
from snn.ops.rule import Reset, Rule, Shortcuts
from snn.surrogate import Surrogate, Triangle, check_surrogate, working_dtype


class LIF(ThresholdNeuron):
    """Leaky integrate-and-fire neurons: currents ``[T, B, C, ...]`` in, spikes of the same shape and type out.

    At each step the membrane is multiplied by ``leak`` and charged with the normalised current. It fires where it
    then exceeds ``threshold``, and is reset.

    Args:
        threshold: The initial threshold.
        leak: The share of the membrane that one step keeps, from 0 to 1.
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
        leak: float = 0.95,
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
        check_range("leak", leak, 0, 1)
        check_choice("reset", reset, get_args(Reset))
        check_choice("backend", backend, get_args(Backend))
        register(self, "leak", torch.tensor(float(leak)), learn_leak)
        self.reset, self.detach_reset, self.backend = reset, detach_reset, backend
        self._derivative = lower(surrogate)  # Here and not in forward, where it would break a compiled graph.

    def backend_for(self, x: Tensor) -> str:
        """The back end that runs this layer on ``x``."""
        if not self._derivative.describes(self.surrogate):
            check_surrogate(self.surrogate)
            self._derivative = torch.compiler.disable(lower)(self.surrogate)
        return choose_backend(self.backend, x, self._derivative)

    def forward(self, x: Tensor, *, carry: Carry | None = None) -> Tensor:
        self._check_input(x)
        carry = carry or Carry()
        dtype = x.dtype if x.is_floating_point() else self.threshold.dtype
        x = x.to(dtype)
        working, contiguous = working_dtype(x), x[0].is_contiguous()
        backend = self.backend_for(x)
        rule = Rule(self.reset, self.detach_reset, self.relative, self._derivative)
        membrane, norm_carry = self._unpack(x, carry)
        if backend == "reference" or not (self.norm is None or self._fuses_norm()):
            carry.shortcuts = Shortcuts()

        if self._forward_pre_hooks or (self.norm is not None and has_hooks(self.norm)):
            saving.forget(x)
        with saving.compactly(x):
            x, affine = self._normalize(x, backend, norm_carry)
            inputs = (x, affine, self._threshold(working), bounded(self.leak.to(working), 0.0, 1.0), membrane, rule)
            spikes, membrane = dispatch.lif(*inputs, backend, carry.shortcuts)
        if carry.streaming:
            carry.state = (membrane, () if norm_carry.state is None else norm_carry.state)
        if carry.wants_membranes:
            carry.membranes = torch.stack(reference.lif(*inputs)[1])
        # The kernels work channels-last. A caller who gave contiguous steps may count on .view().
        spikes = spikes.to(dtype).contiguous() if contiguous else spikes.to(dtype)
        if not has_hooks(self):
            saving.note_spikes(spikes, backend, 4 if carry.shortcuts.pool else 1)
        return spikes

    def _fuses_norm(self) -> bool:
        return isinstance(self.norm, Norm) and type(self.norm).forward is Norm.forward and not has_hooks(self.norm)

    def _normalize(self, x: Tensor, backend: str, carry: Carry) -> tuple[Tensor, Affine | None]:
        if isinstance(self.norm, Norm) and self._fuses_norm():
            return self.norm.coefficients(x, backend, carry)
        if isinstance(self.norm, Norm):
            x = x.to(working_dtype(x))  # As in the kernel, the normalised value is not rounded to the input's type.
        return self._apply_norm(x, carry), None

    def _unpack(self, x: Tensor, carry: Carry) -> tuple[Tensor | None, Carry]:
        """The membrane to start from, and the norm's own carry."""
        if not carry.streaming:
            return None, Carry()
        if carry.state is None:
            return torch.zeros_like(x[0], dtype=working_dtype(x)), Carry(streaming=True)
        membrane, norm_state = carry.state
        check_state(membrane, x)
        return membrane.to(working_dtype(x)), Carry(streaming=True, state=norm_state)

    def _check_input(self, x: Tensor) -> None:
        check_sequence(self, x, len(self.threshold) if self.threshold.dim() else None)
        if x.device != (device := self.threshold.device):
            name = type(self).__name__
            raise InputError(f"{name} is on {device}, but its input is on {x.device}: move one with .to().")

    def extra_repr(self) -> str:
        return f"reset={self.reset}, surrogate={self.surrogate}, backend={self.backend}"
