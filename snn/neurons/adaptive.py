"""Neurons that adapt, by their threshold or by a current."""

import math

import torch
from torch import Tensor
from typing_extensions import Unpack

from snn.errors import check_positive, check_range
from snn.neurons.declared import FiringOptions, NeuronOptions, Range, check_ends, uniform
from snn.neurons.step import StepNeuron
from snn.ops.reference import Variables
from snn.registry import register


@register("neuron", "alif")
class ALIF(StepNeuron):
    """A layer of adaptive leaky integrate-and-fire (ALIF) neurons, whose threshold rises with each spike.

    This is the spike-frequency adaptation of Bellec et al. (2020), with the adaptation variable ``a``:

    ```
    h[t] = leak · u[t-1] + x[t]
    s[t] = 1 if h[t] > θ + adaptation · a[t-1] else 0
    u[t] = h[t] - θ · s[t]        with the default, reset="soft"
    a[t] = adaptation_leak · a[t-1] + s[t]
    ```

    As in the paper, the reset and the scale of the relative surrogate use the baseline threshold θ. The symbols and
    the other arguments are those of ``snn.LIF``.

    Args:
        adaptation: The rise of the threshold after one spike.
        adaptation_leak: The decay of that rise per step, exp(-dt/τ) for the adaptation time constant τ.

    Shape:
        The input currents and the output spikes are ``[T, B, C, ...]``.

    Example:
        ```python
        spikes = snn.ALIF(adaptation=0.5, adaptation_leak=0.95)(torch.rand(20, 8, 16))  # [20, 8, 16]
        ```
    """

    variables = 2
    spike_range = (0, 1)
    __constants__ = ("adaptation_leak",)

    def __init__(
        self,
        threshold: float = 1.0,
        *,
        adaptation: float = 0.2,
        adaptation_leak: float = 0.9,
        **options: Unpack[NeuronOptions],
    ) -> None:
        super().__init__(threshold, **options)
        check_range("adaptation", adaptation, 0)
        check_range("adaptation_leak", adaptation_leak, 0, 1)
        self.adaptation, self.adaptation_leak = adaptation, adaptation_leak

    def step(self, x: Tensor, state: Variables, threshold: Tensor, leak: Tensor) -> tuple[Tensor, Tensor, Variables]:
        membrane, trace = state
        charge = leak * membrane + x
        spikes = self.fire(charge - self.adaptation * trace, threshold)
        return spikes, charge, (self.discharge(charge, spikes, threshold), self.adaptation_leak * trace + spikes)


@register("neuron", "adlif")
class AdLIF(StepNeuron):
    """A layer of adaptive leaky integrate-and-fire (adLIF) neurons, which have an adaptation current.

    The equations are those of Bittar and Garner (2022), with the membrane potential ``u`` before the reset, the
    adaptation current ``w``, the spikes ``s`` and the threshold θ:

    ```
    w[t] = beta · w[t-1] + a · u[t-1] + b · s[t-1]
    u[t] = alpha · (u[t-1] - θ · s[t-1]) + (1 - alpha) · (input_gain · x[t] - w[t])
    s[t] = 1 if u[t] > θ else 0
    ```

    Each channel learns its own ``alpha``, ``beta``, ``a`` and ``b``, which are initialised uniformly in their ranges
    and clamped to them. The state starts at 0, whereas the authors draw it at random. Inside ``snn.Recurrent`` this
    is their recurrent adLIF (RadLIF). The other arguments are those of ``snn.LIF``.

    Args:
        features: The number of channels.
        input_gain: A factor on the input. The paper's is 1, at which a normalised input hardly fires in a few steps.
        tau_u_range: The range of the membrane time constant in steps, with ``alpha = exp(-1 / tau_u)``.
        tau_w_range: The range of the adaptation time constant in steps, with ``beta = exp(-1 / tau_w)``.
        a_range: The range of the subthreshold adaptation ``a``. The paper's is (-1, 1), but with a negative ``a`` the
            state can grow exponentially, and overflow on long sequences.
        b_range: The range of the spike-triggered adaptation ``b``.

    Shape:
        The input currents and the output spikes are ``[T, B, features, ...]``.

    Example:
        ```python
        radlif = snn.Recurrent(snn.AdLIF(16), 16)
        spikes = radlif(torch.randn(20, 8, 16))  # [20, 8, 16]
        ```
    """

    variables = 3
    spike_range = (0, 1)
    __constants__ = ("input_gain",)

    def __init__(
        self,
        features: int,
        *,
        threshold: float = 1.0,
        input_gain: float = 10.0,
        tau_u_range: Range = (5.0, 25.0),
        tau_w_range: Range = (30.0, 120.0),
        a_range: Range = (0.0, 1.0),
        b_range: Range = (0.0, 2.0),
        detach_reset: bool = False,
        learn_threshold: bool = False,
        **options: Unpack[FiringOptions],
    ) -> None:
        super().__init__(threshold, detach_reset=detach_reset, learn_threshold=learn_threshold, **options)
        check_positive("input_gain", input_gain)
        self.input_gain = input_gain
        for name, key, taus in (("alpha", "tau_u_range", tau_u_range), ("beta", "tau_w_range", tau_w_range)):
            check_ends(key, taus, 0, exclude_low=True)
            decays = (math.exp(-1 / taus[0]), math.exp(-1 / taus[1]))
            self.declare(name, uniform(features, decays), axes="C", bounds=decays)
        for name, ends in (("a", a_range), ("b", b_range)):
            check_ends(f"{name}_range", ends)
            self.declare(name, uniform(features, ends), axes="C", bounds=ends)

    def step(  # type: ignore[override]
        self, x: Tensor, state: Variables, threshold: Tensor, alpha: Tensor, beta: Tensor, a: Tensor, b: Tensor
    ) -> tuple[Tensor, Tensor, Variables]:
        u, w, spikes = state
        w = beta * w + a * u + b * spikes
        u = alpha * self.discharge(u, spikes, threshold) + (1 - alpha) * (self.input_gain * x - w)
        spikes = self.fire(u, threshold)
        return spikes, u, (u, w, spikes)


@register("neuron", "se_adlif")
class SEAdLIF(StepNeuron):
    """A layer of adaptive leaky integrate-and-fire neurons in the symplectic Euler discretisation (SE-adLIF).

    The equations are those of Baronig et al. (2025). The membrane potential is ``h`` before the reset and ``u`` after
    it, ``w`` is the adaptation current, ``alpha = exp(-1 / tau_u)`` and ``beta = exp(-1 / tau_w)``:

    ```
    h[t] = alpha · u[t-1] + (1 - alpha) · (input_gain · x[t] - w[t-1])
    s[t] = 1 if h[t] > θ else 0
    u[t] = h[t] · (1 - s[t])
    w[t] = beta · w[t-1] + (1 - beta) · adaptation_gain · (a · u[t] + b · s[t])
    ```

    ``w`` is updated from the new membrane potential, which keeps the neuron's oscillation stable. Each channel learns
    ``a`` in [0, 1], ``b`` in [0, 2], and the positions of its two time constants in their ranges, ``tau_u_fraction``
    and ``tau_w_fraction`` in [0, 1]. All are initialised uniformly. The other arguments are those of ``snn.LIF``.

    Args:
        features: The number of channels.
        input_gain: A factor on the input. The paper's is 1, at which a normalised input hardly fires in a few steps.
        tau_u_range: The range of the membrane time constant, in steps.
        tau_w_range: The range of the adaptation time constant, in steps.
        adaptation_gain: The factor on ``a`` and ``b``.

    Shape:
        The input currents and the output spikes are ``[T, B, features, ...]``.

    Example:
        ```python
        spikes = snn.SEAdLIF(16, tau_u_range=(5, 25))(torch.randn(20, 8, 16))  # [20, 8, 16]
        ```
    """

    variables = 2
    spike_range = (0, 1)
    __constants__ = ("input_gain", "adaptation_gain")

    def __init__(
        self,
        features: int,
        *,
        threshold: float = 1.0,
        input_gain: float = 10.0,
        tau_u_range: Range = (5.0, 25.0),
        tau_w_range: Range = (60.0, 300.0),
        adaptation_gain: float = 120.0,
        detach_reset: bool = True,
        learn_threshold: bool = False,
        **options: Unpack[FiringOptions],
    ) -> None:
        super().__init__(threshold, reset="hard", detach_reset=detach_reset, learn_threshold=learn_threshold, **options)
        check_positive("input_gain", input_gain)
        check_range("adaptation_gain", adaptation_gain, 0)
        check_ends("tau_u_range", tau_u_range, 0, exclude_low=True)
        check_ends("tau_w_range", tau_w_range, 0, exclude_low=True)
        self.input_gain, self.adaptation_gain = input_gain, adaptation_gain
        self.tau_u_range, self.tau_w_range = tau_u_range, tau_w_range
        for name, high in (("tau_u_fraction", 1), ("tau_w_fraction", 1), ("a", 1), ("b", 2)):
            self.declare(name, uniform(features, (0, high)), axes="C", bounds=(0, high))

    def step(  # type: ignore[override]
        self,
        x: Tensor,
        state: Variables,
        threshold: Tensor,
        tau_u_fraction: Tensor,
        tau_w_fraction: Tensor,
        a: Tensor,
        b: Tensor,
    ) -> tuple[Tensor, Tensor, Variables]:
        u, w = state
        alpha, beta = decay_of(self.tau_u_range, tau_u_fraction), decay_of(self.tau_w_range, tau_w_fraction)
        charge = alpha * u + (1 - alpha) * (self.input_gain * x - w)
        spikes = self.fire(charge, threshold)
        u = self.discharge(charge, spikes, threshold)
        return spikes, charge, (u, beta * w + (1 - beta) * self.adaptation_gain * (a * u + b * spikes))


def decay_of(taus: Range, fraction: Tensor) -> Tensor:
    return torch.exp(-1 / (taus[0] + (taus[1] - taus[0]) * fraction))
