"""Neurons whose membrane potential can oscillate: resonate-and-fire, and Izhikevich's."""

import torch
from torch import Tensor
from typing_extensions import Unpack

from snn.errors import InputError, check_positive, check_range
from snn.layers.norms import Norm
from snn.layers.passes import this_pass
from snn.neurons.declared import FiringOptions, Range, check_ends, uniform
from snn.neurons.step import StepNeuron
from snn.ops.reference import Variables
from snn.registry import register

_MOST_TURN = 0.99  # of dt · omega: at 1 the root's gradient is infinite, and above it the root is NaN


@register("neuron", "brf")
class BRF(StepNeuron):
    """A layer of balanced resonate-and-fire (BRF) neurons, whose membrane potential is a damped oscillator.

    The equations are those of Higuchi et al. (2024). ``u`` and ``v`` are the real and imaginary parts of the membrane
    potential, ``q`` is the refractory variable, ``s`` the spikes and θ the threshold:

    ```
    b    = (sqrt(1 - (dt · omega)²) - 1) / dt - abs(damping) - q[t-1]
    u[t] = u[t-1] + dt · (b · u[t-1] - omega · v[t-1] + input_gain · x[t])
    v[t] = v[t-1] + dt · (omega · u[t-1] + b · v[t-1])
    s[t] = 1 if u[t] > θ + q[t-1] else 0
    q[t] = refractory_leak · q[t-1] + s[t]
    ```

    There is no reset: a spike raises the threshold and the damping. Each channel learns its ``damping`` and its
    angular frequency ``omega``, which is clamped to [0, 0.99 / dt]. The other arguments are those of ``snn.LIF``.

    Args:
        features: The number of channels.
        input_gain: A factor on the input. The paper's is 1, at which a normalised input does not fire in a few steps.
        dt: The duration of a time step.
        omega_range: The range in which the angular frequencies are initialised uniformly.
        damping_range: The range in which ``damping`` is initialised uniformly.
        refractory_leak: The decay per step of the refractory variable ``q``.

    Shape:
        The input currents and the output spikes are ``[T, B, features, ...]``.

    Example:
        ```python
        spikes = snn.BRF(16, omega_range=(5, 10))(torch.randn(20, 8, 16))  # [20, 8, 16]
        ```
    """

    variables = 3
    spike_range = (0, 1)
    __constants__ = ("input_gain", "dt", "refractory_leak")

    def __init__(
        self,
        features: int,
        *,
        threshold: float = 1.0,
        input_gain: float = 100.0,
        dt: float = 0.01,
        omega_range: Range = (5.0, 10.0),
        damping_range: Range = (2.0, 3.0),
        refractory_leak: float = 0.9,
        learn_threshold: bool = False,
        **options: Unpack[FiringOptions],
    ) -> None:
        super().__init__(threshold, reset="none", learn_threshold=learn_threshold, **options)
        check_positive("input_gain", input_gain)
        check_positive("dt", dt)
        check_range("refractory_leak", refractory_leak, 0, 1)
        check_ends("omega_range", omega_range, 0)
        check_ends("damping_range", damping_range, 0)
        if omega_range[1] * dt > _MOST_TURN:
            raise InputError(
                f"omega_range={list(omega_range)} is too fast for dt={dt:g}, which serves up to {_MOST_TURN / dt:g}. "
                "Give lower frequencies, or a shorter dt.",
                key="omega_range",
            )
        self.input_gain, self.dt, self.refractory_leak = input_gain, dt, refractory_leak
        self.declare("omega", uniform(features, omega_range), axes="C", bounds=(0, _MOST_TURN / dt))
        self.declare("damping", uniform(features, damping_range), axes="C")

    def step(  # type: ignore[override]
        self, x: Tensor, state: Variables, threshold: Tensor, omega: Tensor, damping: Tensor
    ) -> tuple[Tensor, Tensor, Variables]:
        u, v, q = state
        b = ((1 - (self.dt * omega).square()).sqrt() - 1) / self.dt - damping.abs() - q
        u, v = u + self.dt * (b * u - omega * v + self.input_gain * x), v + self.dt * (omega * u + b * v)
        spikes = self.fire(u - q, threshold)
        return spikes, u, (u, v, self.refractory_leak * q + spikes)


_START = -70.0  # mV


@register("neuron", "izhikevich")
class Izhikevich(StepNeuron):
    """A layer of Izhikevich (2003) neurons, with the membrane potential ``v`` in mV and the recovery variable ``w``.

    ```
    v[t] = v[t-1] + dt · (0.04 · v[t-1]² + 5 · v[t-1] + 140 - w[t-1] + input_gain · x[t])
    w[t] = w[t-1] + dt · a · (b · v[t-1] - w[t-1])
    s[t] = 1 if v[t] > θ else 0        a spike then sets v[t] = c, and adds d to w[t]
    ```

    The state starts at ``v = -70`` and ``w = b · v``. The defaults of ``a``, ``b``, ``c`` and ``d`` give tonic firing.
    The relative surrogate is evaluated at ``(v - θ) / (θ + 70)``, so that it reaches down to the resting potential.
    The other arguments are those of ``snn.LIF``.

    Args:
        threshold: The peak θ of a spike, in mV.
        input_gain: A factor on the input. The paper's is 1, at which a normalised input does not fire.
        dt: The duration of a time step, in ms.
        a: The rate of the recovery variable, in 1/ms.
        b: The sensitivity of the recovery variable to the membrane potential.
        c: The reset potential, in mV.
        d: The rise of the recovery variable after a spike.

    Shape:
        The input currents and the output spikes are ``[T, B, C, ...]``.

    Example:
        ```python
        spikes = snn.Izhikevich(c=-50.0, d=2.0)(torch.rand(20, 8, 16))  # [20, 8, 16]
        ```
    """

    variables = 2
    spike_range = (0, 1)
    __constants__ = ("input_gain", "dt", "a", "b", "c", "d")

    def __init__(
        self,
        threshold: float = 30.0,
        *,
        input_gain: float = 200.0,
        dt: float = 0.25,
        a: float = 0.02,
        b: float = 0.2,
        c: float = -65.0,
        d: float = 6.0,
        detach_reset: bool = True,
        learn_threshold: bool = False,
        **options: Unpack[FiringOptions],
    ) -> None:
        super().__init__(threshold, reset="hard", detach_reset=detach_reset, learn_threshold=learn_threshold, **options)
        check_positive("input_gain", input_gain)
        check_positive("dt", dt)
        for name, value in (("a", a), ("b", b), ("c", c), ("d", d)):
            check_range(name, value)
        self.input_gain, self.dt, self.a, self.b, self.c, self.d = input_gain, dt, a, b, c, d
        self.relative = options.get("relative", True)  # Also at a peak of 0 mV, since it counts from the start.
        if isinstance(self.norm, Norm):
            self.norm.adopt_threshold(1.0)  # input_gain sets the scale, and tdBN would multiply it by the 30 mV.

    def initial_state(self, x: Tensor) -> Variables:
        return torch.full_like(x, _START), torch.full_like(x, self.b * _START)

    def step(self, x: Tensor, state: Variables, threshold: Tensor, leak: Tensor) -> tuple[Tensor, Tensor, Variables]:
        v, w = state
        charge = v + self.dt * (0.04 * v.square() + 5 * v + 140 - w + self.input_gain * x)
        w = w + self.dt * self.a * (self.b * v - w)
        spikes = self.fire(charge - _START, threshold - _START)
        fired = self._in_reset(spikes)
        w = w + self.d * (spikes if this_pass().eprop else fired)  # E-prop keeps an adaptation's gradient.
        return spikes, charge, (self.discharge(charge, spikes, threshold) + self.c * fired, w)
