"""Recurrent connections within a layer of neurons."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod

from snn.errors import InputError, check_count
from snn.layers.checks import check_sequence, check_state
from snn.layers.folding import may_replace
from snn.layers.image_layers import suits_winograd
from snn.layers.introspection import Observer, has_hooks
from snn.layers.norms import Norm
from snn.layers.over_time import OverTime
from snn.layers.passes import asking, this_pass, watchers_of, watching
from snn.layers.state import Carry, has_state, join, split
from snn.neurons.base import Activation, Logged, Neuron
from snn.neurons.direct import SMALL
from snn.neurons.feedback import Feedback, fastest_on_a_card, linear_form
from snn.neurons.lif import LIF
from snn.neurons.step import StepNeuron
from snn.ops.backend import choose_backend, needs_plain_operations
from snn.ops.convolution import convolve
from snn.ops.reference import over_channels
from snn.ops.rows import Plan
from snn.registry import register
from snn.surrogate import working_dtype


def _of_the_neuron(name: str) -> property:
    return property(lambda self: getattr(self.neuron, name), lambda self, value: setattr(self.neuron, name, value))


class Recurrent(Neuron):
    """A recurrent layer of spiking neurons, which get their own spikes back as input (Zenke and Vogels, 2021).

    ```
    input of the neuron at step t = norm(x)[t] + W · s[t-1]
    ```

    ``W`` is ``feedback``, by default an ``nn.Linear`` without a bias that connects the channels all-to-all, at each
    pixel of a feature map. One fused kernel then runs the whole sequence. This module takes over the neuron's norm,
    which then applies to the input and not to the feedback.

    Args:
        neuron: A layer of spiking neurons, such as ``snn.LIF()`` or your own ``snn.StepNeuron``. Give it
            ``detach_reset=False``: the reset's gradient keeps the feedback's from exploding over long sequences.
        channels: The number of channels C.
        feedback: Any module from one step's spikes ``[B, C, ...]`` to currents of that shape, such as an
            ``nn.Conv2d``. A linear layer acts on the channels. The kernel takes in a matrix, a gain for each channel
            or a small convolution. Any other module is called between the kernel's steps.

    Shape:
        The input currents and the output spikes are ``[T, B, C, ...]``.

    Example:
        ```python
        layer = snn.Recurrent(snn.LIF(leak=0.9, detach_reset=False), channels=16)
        spikes = layer(torch.randn(20, 8, 16))  # [20, 8, 16]
        ```
    """

    surrogate = _of_the_neuron("surrogate")
    backend = _of_the_neuron("backend")

    def __init__(self, neuron: nn.Module, channels: int, feedback: nn.Module | None = None) -> None:
        if not isinstance(neuron, Neuron) or isinstance(neuron, Activation) or not neuron.streams:
            raise InputError(
                f"neuron={type(getattr(neuron, 'function', neuron)).__name__} cannot be recurrent: that takes a neuron "
                "which spikes, one step after another. Give neuron=lif, or a model such as mlp."
            )
        check_count("channels", channels)
        if not isinstance(feedback, nn.Module | None):
            raise InputError(f"feedback={feedback!r} is no module: give one such as nn.Conv2d(C, C, 3, padding=1).")
        super().__init__(neuron.norm)
        neuron.norm = None
        self.feedback = nn.Linear(channels, channels, bias=False) if feedback is None else feedback
        self.neuron, self.channels = neuron, channels

    def __setattr__(self, name: str, value: Any) -> None:
        for layer in value.modules() if name == "feedback" and isinstance(value, nn.Module) else ():
            if has_state(layer) or isinstance(layer, OverTime):
                raise InputError(
                    f"feedback gets one step [B, C, ...], but its {type(layer).__name__} takes sequences. "
                    "Give ordinary PyTorch layers."
                )
        super().__setattr__(name, value)

    def backend_for(self, x: Tensor) -> str:
        """Return the back end that runs this layer on ``x``: ``"cpu"`` or ``"triton"`` if fused, or ``"reference"``."""
        return self._plan(x).backend

    def effective_threshold(self) -> Tensor | None:
        return self.neuron.effective_threshold()

    def _logged_parameters(self) -> dict[str, Logged]:
        """The feedback is a synapse."""
        logged, others = super()._logged_parameters(), ("neuron.", "feedback.")
        return self.neuron._logged_parameters() | {key: logged[key] for key in logged if not key.startswith(others)}

    def forward(self, x: Tensor, *, carry: Carry | None = None) -> Tensor:
        check_sequence(self, x, self.channels)
        own, norm_carry = parts = split(carry, 2)
        fired, state = (None, None) if own is None or own.state is None else own.state
        x = x if x.is_floating_point() else x.to(self._weight_type(x))
        fired = torch.zeros_like(x[0], dtype=working_dtype(x)) if fired is None else fired
        check_state(fired, x)
        fired = fired.detach() if this_pass().eprop else fired
        plan, inner = self._plan(x), Carry(state)
        charges: list[Tensor] = []
        with asking(**watching({self.neuron: charges.append})) if watchers_of(self) else nullcontext():
            if self._runs_all_steps() and not has_hooks(self.neuron):
                spikes, fired = self._scan(x, fired, plan, norm_carry, inner)
            else:
                spikes, fired = self._loop(self._currents(x, norm_carry), fired, inner)
        if charges:
            self._show_membranes(torch.cat(charges))
        if own is not None:
            own.state = (fired, inner.state)
        join(carry, parts)
        return spikes.to(x.dtype)

    def _plan(self, x: Tensor) -> Plan:
        """The neuron's kernel, unless the neuron must be called at each step."""
        neuron = self.neuron
        if not isinstance(neuron, StepNeuron) or watchers_of(self) or needs_plain_operations(x):
            return Plan()
        if (plan := neuron._plan(x)).backend == "reference":
            return plan
        if plan.backend == "triton" and choose_backend(neuron.backend, x, fused="recurrence") == "reference":
            return Plan()
        if self._runs_all_steps() and not has_hooks(neuron, (Observer,)):
            return Plan() if has_hooks(neuron) else plan  # An analysis counts those calls.
        obstacle = "Recurrent cannot be fused, since its neuron has a hook, a norm or a forward of its own"
        return Plan(choose_backend("auto", x, obstacle))

    def _runs_all_steps(self) -> bool:
        """Whether the neuron does nothing but its step, so that it need not be called at each."""
        return type(self.neuron).forward is StepNeuron.forward and self.neuron.norm is None

    def _scan(self, x: Tensor, fired: Tensor, plan: Plan, norm: Carry | None, inner: Carry) -> tuple[Tensor, Tensor]:
        assert isinstance(self.neuron, StepNeuron)
        self.neuron._check_input(x)
        fused, dtype = plan.backend != "reference", self._weight_type(x)
        linear = linear_form(self.feedback, fired.to(dtype), plan, x.shape[0]) if fused else None
        if linear is None and plan.backend == "cpu" and not plan.traced.draws and fired.numel() < SMALL:
            plan = Plan()  # A launch for each step would cost more than it saves.
        elif plan.backend == "triton" and self.backend == "auto":
            linear, plan = fastest_on_a_card(linear, plan, fired)
        passed, affine = self._normalize(x, plan.backend, norm)
        feedback = Feedback(partial(self._fed_back, dtype, fused=fused), linear, fired.to(working_dtype(x)))
        spikes, last = self.neuron._run(passed, inner, plan, affine, feedback)
        observed = linear is not None and has_hooks(self.feedback, (BasePruningMethod,))
        if observed:  # An analysis counts what the kernel has fed back.
            feedback.function(torch.cat([feedback.fired[None], spikes[:-1]]).flatten(0, 1))
        return spikes.contiguous() if x[0].is_contiguous() else spikes, last[-1]

    def _loop(self, x: Tensor, fired: Tensor, inner: Carry) -> tuple[Tensor, Tensor]:
        # A kernel for each single step would cost more than it saves.
        options = {"plan": Plan()} if type(self.neuron).forward is StepNeuron.forward else {}
        spikes, weights = [], self._weight_type(x)
        for current in x.unbind():
            fired = self.neuron((current + self._fed_back(weights, fired))[None], carry=inner, **options).squeeze(0)
            spikes.append(fired)
        return torch.stack(spikes), fired

    def _fed_back(self, dtype: torch.dtype, spikes: Tensor, fused: bool = False) -> Tensor:
        layer: Any = self.feedback
        spikes = spikes.detach() if this_pass().eprop else spikes
        spikes, plain_conv = spikes.to(dtype), fused and type(layer) is nn.Conv2d and layer.stride == (1, 1)
        if hasattr(layer, "in_features"):  # A quantised linear layer is no nn.Linear.
            currents = over_channels(layer, spikes)
        elif plain_conv and spikes.dim() == 4 and may_replace(layer, spikes):
            spikes = spikes.contiguous(memory_format=torch.channels_last)
            currents = convolve(spikes, layer.weight, layer.bias) if suits_winograd(layer, spikes) else layer(spikes)
        else:
            currents = layer(spikes.contiguous())
        if currents.shape != spikes.shape:
            raise InputError(
                f"feedback turns spikes {list(spikes.shape)} into {list(currents.shape)}, but must keep their shape. "
                'Give as many outputs as inputs, and a convolution padding="same".'
            )
        return currents

    def _weight_type(self, x: Tensor) -> torch.dtype:
        # A quantised layer lists no parameters, and neither does a replica in nn.DataParallel.
        return next(self.feedback.parameters(), x if x.is_floating_point() else x.float()).dtype

    def _sample(self, device: torch.device) -> Tensor:
        return self.neuron._sample(device)


@register("neuron", "rlif")
class RecurrentLIF(Recurrent):
    """``Recurrent`` around a ``LIF`` of these ``options``, as wide as its norm."""

    options_of = LIF

    def __init__(self, *, norm: Norm, **options: Any) -> None:
        super().__init__(LIF(norm=norm, **options), norm.channels)
