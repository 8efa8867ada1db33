"""What all of a network's nonlinear layers share, and the two that have no loop over time."""

import math
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from snn.errors import InputError, check_count, check_range
from snn.layers.checks import check_norm, check_sequence, check_tensor
from snn.layers.introspection import has_hooks
from snn.layers.norms import Norm
from snn.layers.passes import watchers_of
from snn.layers.state import Carry, Streaming, call, initial_value, join, parameter_or_buffer
from snn.ops.backend import is_eager
from snn.ops.reference import UNBOUNDED, Affine, Bounds, bounded
from snn.registry import is_plain, register
from snn.surrogate import Surrogate, Triangle, check_surrogate, spike, working_dtype


class Logged(NamedTuple):
    parameter: Tensor
    value: Tensor
    """What it stands for in the forward pass, such as a time constant."""


class Neuron(Streaming):
    """A layer of neurons with the norm before it. ``snn.record`` and the trainer's logs follow these."""

    norm: nn.Module | None
    streams = True
    """Whether each step's output depends only on the steps so far."""
    spike_range: tuple[int, int] | None = None
    """The least and the greatest output, if all are whole numbers. Backward then keeps them in few bits."""

    _foreign = ""
    """Of a ported neuron: the attributes that only the original reads. A list would be checked at each call."""

    def __init__(self, norm: nn.Module | None) -> None:
        super().__init__()
        check_norm(norm)
        self.register_module("norm", norm)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "norm":
            check_norm(value)
        if name in self._foreign.split() and not (is_plain(value) and vars(self).get(name, ...) == value):
            raise InputError(
                f"This sets a neuron's {name}, which the ported one does not read. Set it before you port, or change "
                "threshold, leak or surrogate. For a state, use snn.scan."
            )
        super().__setattr__(name, value)

    def effective_threshold(self) -> Tensor | None:
        """The threshold that the forward pass uses, or ``None`` for a layer that has none."""
        return None

    def _logged_parameters(self) -> dict[str, Logged]:
        """Its parameters but for its norm's, by the names that the logs give them."""
        return {key: Logged(value, value) for key, value in self.named_parameters() if not key.startswith("norm.")}

    def _by_step(self) -> tuple[str, ...]:
        """The names of its own tensors whose first axis is the step, and that fewer steps take the first rows of."""
        return ()

    def _fuses_norm(self) -> bool:
        """Whether no module is called between the input and the kernel."""
        norm = self.norm
        return norm is None or (isinstance(norm, Norm) and type(norm).forward is Norm.forward and not has_hooks(norm))

    def _normalize(self, x: Tensor, backend: str, carry: Carry | None) -> tuple[Tensor, Affine | None]:
        """The ``x`` to go on with, and the scale and shift that are still to be applied to it."""
        if isinstance(self.norm, Norm) and self._fuses_norm():
            return self.norm.coefficients(x, backend, carry)
        if isinstance(self.norm, Norm):
            x = x.to(working_dtype(x))  # As in the kernel, the normalised value is not rounded to the input's type.
        return self._apply_norm(x, carry), None

    def _currents(self, x: Tensor, carry: Carry | None) -> Tensor:
        """The normalised input in plain PyTorch, in float32 at least."""
        working = working_dtype(x)
        return self._apply_norm(x.to(working) if isinstance(self.norm, Norm) else x, carry).to(working)

    def _sample(self, device: torch.device) -> Tensor:
        """An input for asking about the back end before there is any."""
        return torch.zeros(1, 1, 1, device=device)

    def _apply_norm(self, x: Tensor, carry: Carry | None) -> Tensor:
        """Call the norm as a module of its own. ``carry`` holds its state alone."""
        if self.norm is not None:
            return call(self.norm, x, carry)
        join(carry, [])
        return x

    def _show_membranes(self, membranes: Tensor) -> None:
        for watcher in watchers_of(self):
            watcher(membranes)


class Activation(Neuron):
    """An ordinary activation function in a neuron's place, for an artificial neural network (ANN) baseline.

    It computes ``y[t] = function(norm(x)[t])``, and has no membrane potential and no spikes. ``snn.record`` and the
    trainer's logs follow it as they follow a layer of neurons.

    Args:
        function: An elementwise module, such as ``nn.ReLU()`` or one from ``snn.activations``.
        norm: A normalisation of the input, such as ``snn.BatchNorm``.

    Shape:
        The input and the output are ``[T, B, C, ...]``.

    Example:
        ```python
        ann = snn.models.mlp(20, (), timesteps=1, hidden=[16], neuron=lambda norm: snn.Activation(nn.ReLU(), norm))
        logits = ann(torch.randn(8, 20))  # [8, 10]
        ```
    """

    def __init__(self, function: nn.Module, norm: nn.Module | None = None) -> None:
        super().__init__(norm)
        self.function = function

    def forward(self, x: Tensor, *, carry: Carry | None = None) -> Tensor:
        check_tensor(self, x)
        return self.function(self._apply_norm(x, carry))

    def _logged_parameters(self) -> dict[str, Logged]:
        return {key.removeprefix("function."): logged for key, logged in super()._logged_parameters().items()}


def neuron_layers(model: nn.Module) -> dict[str, Neuron]:
    """The neuron layers of ``model`` by name, in the order in which they were registered.

    A neuron inside another, as in ``Recurrent``, is a part of that layer.
    """
    found: dict[str, Neuron] = {}
    for name, module in model.named_modules():
        if isinstance(module, Neuron) and not any(not outer or name.startswith(f"{outer}.") for outer in found):
            found[name] = module
    return found


def neuron_parameters(model: nn.Module) -> dict[str, dict[str, Tensor]]:
    """The values in effect, by name and then by layer. Thresholds are left out: they have their own place in logs."""
    found: dict[str, dict[str, Tensor]] = {}
    for place, layer in neuron_layers(model).items():
        for name, (_, value) in layer._logged_parameters().items():
            if value.numel() and (name != "threshold" or layer.effective_threshold() is None):
                found.setdefault(name, {})[place] = (value.abs() if value.is_complex() else value).detach().float()
    return found


def declared_values(model: nn.Module) -> dict[str, Tensor]:
    """By key, the tensors that the neurons have declared."""
    layers = ((f"{path}." if path else "", m) for path, m in model.named_modules() if isinstance(m, Neuron))
    return {prefix + name: getattr(layer, name) for prefix, layer in layers for name in getattr(layer, "_declared", ())}


def backend_in_use(model: nn.Module, device: torch.device) -> str:
    """The back end that the neurons run on ``device``. Layers with no kernel count as ``reference``."""
    layers = [layer for layer in neuron_layers(model).values() if hasattr(layer, "backend_for")]
    used = {layer.backend_for(layer._sample(device)) for layer in layers}  # type: ignore[operator]
    return min(used - {"reference"}, default="reference")


def values_by_step(model: nn.Module) -> dict[str, Tensor]:
    """By key, the neurons' tensors that have a row for each step."""
    layers = ((f"{path}." if path else "", m) for path, m in model.named_modules() if isinstance(m, Neuron))
    return {prefix + name: getattr(layer, name) for prefix, layer in layers for name in layer._by_step()}


MIN_THRESHOLD = 0.01
LEAK = 0.95

Reset = Literal["soft", "hard", "none"]


class ThresholdNeuron(Neuron):
    """A threshold with its bounds, and a surrogate. The threshold has an axis for ``steps`` and for ``channels``."""

    threshold: Tensor
    inclusive = False

    def __init__(
        self,
        threshold: float | Tensor,
        steps: int | None,
        channels: int | None,
        learn_threshold: bool,
        norm: nn.Module | None,
        surrogate: Surrogate,
        min_threshold: float,
        relative: bool,
    ) -> None:
        super().__init__(norm)
        check_range("min_threshold", min_threshold)
        if min_threshold == 0:
            raise InputError(
                "min_threshold=0 would let a relative surrogate shrink to nothing: give another number, such as 1e-6.",
                key="min_threshold",
            )
        initial = initial_value("threshold", threshold, *UNBOUNDED)
        if initial.dim():
            raise InputError(
                f"threshold has the shape {list(initial.shape)}: give one number. For a threshold in each channel, "
                "give channels= too, and copy your values into layer.threshold."
            )
        start = float(threshold)
        self.min_threshold, self._side = min_threshold, (start > 0) - (start < 0)
        check_range("threshold", start, *self._threshold_bounds())
        check_surrogate(surrogate)
        sizes = {name: size for name, size in (("threshold_steps", steps), ("channels", channels)) if size is not None}
        for name, size in sizes.items():
            check_count(name, size)
        parameter_or_buffer(self, "threshold", initial.expand([*sizes.values()]).clone(), learn_threshold)
        self.surrogate, self.relative = surrogate, relative and start != 0
        if isinstance(norm, Norm):
            norm.adopt_threshold(abs(start) or 1.0)

    def effective_threshold(self) -> Tensor:
        return bounded(self.threshold.to(working_dtype(self.threshold)), *self._threshold_bounds())

    def _threshold_bounds(self) -> Bounds:
        """A threshold is the scale of its surrogate, so it keeps away from 0, on the side where it began."""
        if self._side > 0 or self.min_threshold < 0:
            return self.min_threshold, math.inf
        return (-math.inf, -self.min_threshold) if self._side < 0 else UNBOUNDED

    def fire(self, charge: Tensor, threshold: Tensor | float) -> Tensor:
        """Return the spikes: 1 where the membrane potential exceeds the threshold, or reaches it if ``inclusive``.

        The backward pass uses this layer's surrogate gradient, at ``(h - θ) / |θ|`` if ``relative`` and θ is not 0, and
        else at ``h - θ``.

        Args:
            charge: The membrane potential ``h`` before the reset. The spikes have its shape.
            threshold: The threshold θ, of either sign, which broadcasts against it.

        Example:
            ```python
            assert snn.LIF().fire(torch.tensor([0.5, 1.25]), torch.tensor(1.0)).tolist() == [0, 1]
            ```
        """
        # Subtracting first keeps the sign exact, where charge / threshold could round to 1.
        distance = charge - threshold
        if self.relative and (width := _width(threshold)) is not None:
            distance = distance / width
        return spike(distance, self.surrogate, inclusive=self.inclusive)


def _width(threshold: Any) -> Tensor | float | None:
    """``|θ|``, or 1 for a θ of 0. Where the loop can read θ for nothing, it is spared operations: for 1, all."""
    if is_eager(threshold):
        value = threshold.item() if threshold.is_cpu and not threshold.dim() else math.nan
        if value > 0 and threshold.requires_grad:
            return threshold
        if value > 0:
            return None if value == 1 else value
    return abs(threshold) + (threshold == 0)


@register("neuron", "psn")
class PSN(ThresholdNeuron):
    """A layer of parallel spiking neurons (PSN; Fang et al., 2023), which have no reset and so no loop over time.

    A learnt matrix ``weight``, ``[T, T]``, gives the membrane potential, and each step has its own threshold:

    ```
    h[t] = Σ_k weight[t, k] · x[k]
    s[t] = 1 if h[t] > θ[t] else 0
    ```

    Each step depends on later ones too, so the layer cannot stream or be recurrent. It runs in plain PyTorch. The
    symbols and the other arguments are those of ``snn.LIF``.

    Args:
        timesteps: The number of time steps T. The input must have exactly this many.

    Shape:
        The input currents and the output spikes are ``[T, B, C, ...]``.

    Example:
        ```python
        spikes = snn.PSN(timesteps=4)(torch.randn(4, 8, 16))  # [4, 8, 16]
        ```
    """

    streams = False
    spike_range = (0, 1)

    def __init__(
        self,
        timesteps: int,
        threshold: float = 1.0,
        *,
        learn_threshold: bool = True,
        norm: nn.Module | None = None,
        surrogate: Surrogate = Triangle(),
        min_threshold: float = MIN_THRESHOLD,
        relative: bool = True,
    ) -> None:
        check_count("timesteps", timesteps)
        super().__init__(threshold, timesteps, None, learn_threshold, norm, surrogate, min_threshold, relative)
        bound = timesteps**-0.5
        # The paper starts from the noise alone. A static input then meets its rows' sums, which may all be near 0.
        self.weight = nn.Parameter(torch.eye(timesteps) + torch.empty(timesteps, timesteps).uniform_(-bound, bound))

    def forward(self, x: Tensor, *, carry: Carry | None = None) -> Tensor:
        if carry is not None:
            raise InputError("neuron=psn cannot stream, since each step sees the later ones: give whole sequences.")
        check_sequence(self, x)
        if len(x) != len(self.weight):
            raise InputError(f"timesteps={len(x)}, but this PSN has weights for exactly {len(self.weight)} steps.")
        dtype = x.dtype if x.is_floating_point() else self.threshold.dtype
        x = self._currents(x.to(dtype), None)
        weight, threshold = self.weight.to(x.dtype), self.effective_threshold().to(x.dtype)
        # A NaN in one step's parameters must show at the last step too, which is where the trainer looks.
        threshold = threshold + 0 * (weight.sum() + threshold.sum()).detach()
        with torch.autocast(x.device.type, enabled=False):
            charge = torch.tensordot(weight, x, dims=1)
        self._show_membranes(charge)
        return self.fire(charge, threshold.view(-1, *(1,) * (x.dim() - 1))).to(dtype)

    def extra_repr(self) -> str:
        return f"timesteps={len(self.weight)}, surrogate={self.surrogate}"
