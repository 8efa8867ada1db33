"""The leaky integrate-and-fire neuron, its variants, and the two ends of a conversion from an ANN."""

import math

import torch
from torch import Tensor
from typing_extensions import Unpack

from snn.activations import QCFS_LEVELS, QCFS_THRESHOLD, clip_floor_shift
from snn.errors import check_count, check_positive, check_range
from snn.layers.state import initial_value, parameter_or_buffer
from snn.neurons.base import Logged, Reset
from snn.neurons.declared import FiringOptions, IntegerOptions, LayerOptions, NeuronOptions, ResetOptions
from snn.neurons.step import StepNeuron
from snn.ops.backend import Backend
from snn.ops.reference import Variables
from snn.registry import register
from snn.surrogate import Surrogate, Triangle, working_dtype


@register("neuron", "lif")
class LIF(StepNeuron):
    """A layer of leaky integrate-and-fire (LIF) neurons, trained with a surrogate gradient.

    ``x`` is the input current after ``norm``, θ the threshold and ``s`` the spikes. The membrane potential is ``h``
    before the reset and ``u`` after it, and starts at 0 in each call:

    ```
    h[t] = leak · u[t-1] + x[t]
    s[t] = 1 if h[t] > θ else 0
    u[t] = h[t] - θ · s[t]        reset="soft"
    u[t] = h[t] · (1 - s[t])      reset="hard"
    ```

    Args:
        threshold: The initial firing threshold θ, of either sign.
        leak: The membrane potential's decay per step, exp(-dt/τ) for the time constant τ, from 0 to 1; β in snnTorch.
            A vector ``[C]`` gives each channel its own.
        reset: ``soft`` is reset by subtraction, ``hard`` is reset to zero, and ``none`` is no reset.
        learn_threshold: Whether the threshold is a learnable ``nn.Parameter``. Otherwise it is a buffer.
        learn_leak: Whether the leak is a learnable ``nn.Parameter``. Otherwise it is a buffer.
        channels: The number of channels C, to give each its own threshold. By default the layer has one threshold.
        norm: A normalisation of the input, such as ``snn.BNTT``. ``snn``'s norms run inside the neuron's kernel.
        surrogate: The surrogate gradient, which replaces the spike's derivative. See ``snn.surrogate``.
        backend: ``cpu`` and ``triton`` are the fused kernels, ``reference`` is a loop in plain PyTorch, and ``auto``
            chooses by the input's device.
        min_threshold: The forward pass keeps the threshold this far from 0, on the side where it began. A negative
            value is a plain lower bound.
        detach_reset: Whether the spike in the reset is detached, so that no gradient passes through it.
        relative: Whether the surrogate is evaluated at ``(h - θ) / |θ|`` (Kim and Panda, 2021) or at ``h - θ``.
        inclusive: Whether the neuron fires at ``h >= θ`` instead of ``h > θ``.
        threshold_steps: The number of time steps T, to give each its own threshold.

    Shape:
        The input is ``[T, B, C, ...]``: time steps, batch, channels and any further axes. The output has the same
        shape and dtype, and holds 0 and 1.

    Example:
        ```python
        lif = snn.LIF(threshold=1.0, leak=0.9, norm=snn.BNTT(16, timesteps=4))
        spikes = lif(torch.randn(4, 8, 16))  # [4, 8, 16]
        spikes.mean().backward()  # The threshold gets a gradient too.
        ```
    """

    spike_range = (0, 1)

    def step(self, x: Tensor, state: Variables, threshold: Tensor, leak: Tensor) -> tuple[Tensor, Tensor, Variables]:
        charge = leak * state[0] + x
        spikes = self.fire(charge, threshold)
        return spikes, charge, (self.discharge(charge, spikes, threshold),)

    def _for_stream(self, state: Variables) -> Variables | Tensor:
        return state[0] if len(state) == 1 else state


@register("neuron", "if")
class IF(LIF):
    """A layer of integrate-and-fire (IF) neurons: ``snn.LIF`` with a membrane potential that does not leak.

    ```
    h[t] = u[t-1] + x[t]
    s[t] = 1 if h[t] > θ else 0
    u[t] = h[t] - θ · s[t]        with the default, reset="soft"
    ```

    The symbols and the arguments are those of ``snn.LIF``.

    Shape:
        The input currents and the output spikes are ``[T, B, C, ...]``.

    Example:
        ```python
        spikes = snn.IF()(torch.full((4, 1, 1), 0.6))  # [4, 1, 1]
        assert spikes.flatten().tolist() == [0, 1, 0, 1]
        ```
    """

    def __init__(self, threshold: float = 1.0, *, reset: Reset = "soft", **options: Unpack[ResetOptions]) -> None:
        super().__init__(threshold, 1.0, reset, **options)
        self.register_buffer("leak", self.leak, persistent=False)  # No checkpoint may make it leak.


@register("neuron", "precharged_if")
class PrechargedIF(IF):
    """A layer of integrate-and-fire neurons whose membrane potential starts at half the threshold.

    ```
    h[t] = u[t-1] + x[t]          u starts at θ / 2
    s[t] = 1 if h[t] > θ else 0
    u[t] = h[t] - θ · s[t]
    ```

    Under a constant current, the spike count over T steps is ``T · x / θ``, rounded and held between 0 and T (Bu et
    al., 2022). An ``snn.IF`` rounds down and fires later, an error that grows from layer to layer when T is small.
    The symbols and the arguments are those of ``snn.LIF``, but for the leak and the reset.

    Shape:
        The input currents and the output spikes are ``[T, B, C, ...]``.

    Example:
        ```python
        spikes = snn.PrechargedIF(threshold=1.0)(torch.full((4, 1, 1), 0.4))  # [4, 1, 1]
        assert spikes.flatten().tolist() == [0, 1, 0, 1]
        ```
    """

    spike_range = (0, 1)

    def __init__(
        self,
        threshold: float = 2.5,
        *,
        learn_threshold: bool = True,
        detach_reset: bool = False,  # Otherwise, with no leak, each layer's gradient would grow with T.
        **options: Unpack[FiringOptions],
    ) -> None:
        check_positive("threshold", float(threshold))
        super().__init__(threshold, learn_threshold=learn_threshold, detach_reset=detach_reset, **options)

    def step(self, x: Tensor, state: Variables, threshold: Tensor, leak: Tensor) -> tuple[Tensor, Tensor, Variables]:
        gained = state[0] + x  # The state counts from θ / 2, so that it starts at 0 like any other.
        charge = gained + 0.5 * threshold
        spikes = self.fire(charge, threshold)
        return spikes, charge, (self.discharge(gained, spikes, threshold),)


@register("neuron", "plif")
class PLIF(LIF):
    """A layer of parametric leaky integrate-and-fire (PLIF) neurons, which learn their time constant.

    The equations are those of Fang et al. (2021), with the paper's hard reset by default:

    ```
    h[t] = u[t-1] + (x[t] - u[t-1]) / tau
    s[t] = 1 if h[t] > θ else 0
    u[t] = h[t] · (1 - s[t])
    ```

    The learnt parameter is ``leak_logit``, the logit of the leak ``1 - 1 / tau``, which is the paper's ``-a``. The
    symbols and the other arguments are those of ``snn.LIF``.

    Args:
        tau: The initial membrane time constant in steps, above 1. A vector ``[C]`` gives each channel its own.
        learn_leak: Whether the time constant is learnt.

    Shape:
        The input currents and the output spikes are ``[T, B, C, ...]``.

    Example:
        ```python
        plif = snn.PLIF(tau=torch.full((16,), 2.0))
        spikes = plif(3 * torch.randn(4, 8, 16))  # [4, 8, 16]
        tau = 1 / (1 - plif.leak)  # [16]
        ```
    """

    spike_range = (0, 1)
    leak_logit: Tensor

    def __init__(
        self,
        threshold: float = 1.0,
        tau: float | Tensor = 2.0,
        reset: Reset = "hard",
        *,
        learn_leak: bool = True,
        **options: Unpack[ResetOptions],
    ) -> None:
        super().__init__(threshold, 0.0, reset, **options)
        if isinstance(tau, Tensor):
            logit = (initial_value("tau", tau, math.nextafter(1, 2), math.inf) - 1).log()
        else:
            check_range("tau", tau, 1, exclude_low=True)
            logit = torch.tensor(math.log(tau - 1))
        del self.leak
        parameter_or_buffer(self, "leak_logit", logit, learn_leak)

    @property
    def leak(self) -> Tensor:  # type: ignore[override]
        return self.leak_logit.to(working_dtype(self.leak_logit)).sigmoid()

    def step(self, x: Tensor, state: Variables, threshold: Tensor, leak: Tensor) -> tuple[Tensor, Tensor, Variables]:
        return super().step((1 - leak) * x, state, threshold, leak)

    def _logged_parameters(self) -> dict[str, Logged]:
        logged = super()._logged_parameters()
        if logit := logged.pop("leak_logit", None):
            logged["tau"] = Logged(logit.parameter, 1 + logit.value.exp())
        return logged


@register("neuron", "cuba_lif")
class CubaLIF(StepNeuron):
    """A layer of current-based (CUBA) leaky integrate-and-fire neurons, whose synaptic current decays exponentially.

    This is the second-order neuron of Neftci, Mostafa and Zenke (2019), with the synaptic current ``i``:

    ```
    i[t] = synaptic_leak · i[t-1] + x[t]
    h[t] = leak · u[t-1] + i[t]
    s[t] = 1 if h[t] > θ else 0
    u[t] = h[t] - θ · s[t]        with the default, reset="soft"
    ```

    The symbols and the other arguments are those of ``snn.LIF``.

    Args:
        synaptic_leak: The synaptic current's decay per step, exp(-dt/τ) for the synaptic time constant τ; ``alpha`` in
            snnTorch's ``Synaptic``.

    Shape:
        The input currents and the output spikes are ``[T, B, C, ...]``.

    Example:
        ```python
        spikes = snn.CubaLIF(synaptic_leak=0.8, leak=0.9)(torch.randn(20, 8, 16))  # [20, 8, 16]
        ```
    """

    variables = 2
    spike_range = (0, 1)
    __constants__ = ("synaptic_leak",)

    def __init__(self, threshold: float = 1.0, *, synaptic_leak: float = 0.5, **options: Unpack[NeuronOptions]) -> None:
        super().__init__(threshold, **options)
        check_range("synaptic_leak", synaptic_leak, 0, 1)
        self.synaptic_leak = synaptic_leak

    def step(self, x: Tensor, state: Variables, threshold: Tensor, leak: Tensor) -> tuple[Tensor, Tensor, Variables]:
        membrane, current = state
        current = self.synaptic_leak * current + x
        charge = leak * membrane + current
        spikes = self.fire(charge, threshold)
        return spikes, charge, (self.discharge(charge, spikes, threshold), current)


@register("neuron", "ilif")
class ILIF(StepNeuron):
    """A layer of integer leaky integrate-and-fire (I-LIF) neurons, which fire several spikes in one time step.

    The equations are those of Luo et al. (2024), where halves round to the even number:

    ```
    h[t] = leak · u[t-1] + x[t]
    s[t] = round(clamp(h[t] / θ, 0, max_spikes))
    u[t] = h[t] - θ · s[t]
    ```

    The backward pass is a straight-through estimator wherever ``h / θ`` is in [0, max_spikes], so there is no
    ``surrogate`` to choose. Firing rates and energy count an output of 3 as three spikes. ``snn.to_binary`` makes a
    trained network run on binary spikes. The symbols and the other arguments are those of ``snn.LIF``.

    Args:
        max_spikes: The largest number of spikes in one time step, the paper's D.

    Shape:
        The input currents and the output spike counts are ``[T, B, C, ...]``.

    Example:
        ```python
        counts = snn.ILIF(max_spikes=4)(torch.tensor([[[-1.0, 0.7, 2.2, 9.0]]]))  # [1, 1, 4]
        assert counts.flatten().tolist() == [0, 1, 2, 4]
        ```
    """

    spike_range: tuple[int, int]

    def __init__(
        self,
        threshold: float = 1.0,
        *,
        max_spikes: int = 4,
        leak: float | Tensor = 0.25,
        learn_threshold: bool = False,
        **options: Unpack[IntegerOptions],
    ) -> None:
        super().__init__(threshold, leak, learn_threshold=learn_threshold, **options)
        check_positive("min_threshold", self.min_threshold)  # The threshold is the size of one spike.
        check_positive("threshold", float(threshold))
        check_count("max_spikes", max_spikes)
        self.spike_range = (0, int(max_spikes))

    def step(self, x: Tensor, state: Variables, threshold: Tensor, leak: Tensor) -> tuple[Tensor, Tensor, Variables]:
        charge = leak * state[0] + x
        level, (least, most) = charge / threshold, self.spike_range
        inside = level.where((level >= least) & (level <= most), 0)  # The ends pass the gradient too.
        spikes = level.detach().clamp(least, most).round() + (inside - inside.detach())
        return spikes, charge, (self.discharge(charge, spikes, threshold),)

    def extra_repr(self) -> str:
        return f"max_spikes={self.spike_range[1]}, backend={self.backend}"


@register("neuron", "qcfs")
class FusedQCFS(StepNeuron):
    """``snn.activations.QCFS`` on ``[T, B, C, ...]``, in one kernel with its norm. It does not spike."""

    def __init__(
        self,
        threshold: float = QCFS_THRESHOLD,
        *,
        levels: int = QCFS_LEVELS,
        learn_threshold: bool = True,
        **options: Unpack[LayerOptions],
    ) -> None:
        super().__init__(threshold, 0.0, learn_threshold=learn_threshold, **options)
        check_positive("threshold", float(threshold))
        check_count("levels", levels)
        self.levels = levels
        self.register_buffer("leak", self.leak, persistent=False)  # It has no membrane.

    def step(self, x: Tensor, state: Variables, threshold: Tensor, leak: Tensor) -> tuple[Tensor, Tensor, Variables]:
        return clip_floor_shift(x, threshold, self.levels), x, state

    def extra_repr(self) -> str:
        return f"levels={self.levels}, backend={self.backend}"


SURROGATE = Triangle(scale=1.0)
"""It gives gradients of the ANN's size. No norm is left to make up for a smaller scale in every layer."""


@register("neuron", "converted")
class ConvertedIF(PrechargedIF):
    """Integrate-and-fire neurons in the place of a ReLU: currents ``[T, B, C, ...]`` in, spikes of 0 and 1 out.

    ```
    h  = u + x + bias        u starts at θ / 2
    s  = 1 if h ≥ θ, else 0
    u' = h - θ · s
    ```

    For a constant input, θ times the firing rate is the ReLU of ``x + bias``, clipped at θ and rounded to a multiple
    of θ / T. The other arguments are those of ``LIF``.

    Args:
        features: The number of channels.
        source: The settings of the run that was converted, by which a report tells such runs apart.
    """

    spike_range = (0, 1)
    bias: Tensor

    def __init__(
        self,
        features: int,
        *,
        source: str | None = None,
        learn_threshold: bool = False,
        channels: int | None = None,
        surrogate: Surrogate = SURROGATE,
        backend: Backend = "auto",
        inclusive: bool = True,
    ) -> None:
        super().__init__(
            1.0,
            learn_threshold=learn_threshold,
            channels=channels,
            surrogate=surrogate,
            backend=backend,
            min_threshold=1e-12,  # Thresholds are in the ANN's units, however small.
            inclusive=inclusive,
        )
        check_count("features", features)
        self.declare("bias", torch.zeros(features), axes="C")

    def step(  # type: ignore[override]
        self, x: Tensor, state: Variables, threshold: Tensor, leak: Tensor, bias: Tensor
    ) -> tuple[Tensor, Tensor, Variables]:
        return super().step(bias, (state[0] + x,), threshold, leak)  # In this order, which decides the rounding.
