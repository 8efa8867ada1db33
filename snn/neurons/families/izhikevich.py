"""Izhikevich's neuron."""

import torch
from torch import Tensor, nn

from snn.errors import check_positive, check_range
from snn.layers.norms import Norm
from snn.neurons.step import StepNeuron
from snn.neurons.threshold import MIN_THRESHOLD
from snn.ops.backend import Backend
from snn.ops.reference import Variables
from snn.registry import register
from snn.surrogate import Surrogate, Triangle

_START = -70.0  # mV


@register("neuron", "izhikevich")
class Izhikevich(StepNeuron):
    """Izhikevich's (2003) neurons, in mV and ms: currents ``[T, B, C, ...]`` in, spikes of that shape out.

    ```
    v' = v + dt · (0.04 · v² + 5 · v + 140 - w + input_gain · x)
    w' = w + dt · a · (b · v - w)
    s  = 1 if v' > θ else 0, and a spike sets v' = c and adds d to w'
    ```

    It starts from ``v = -70`` and ``w = b · v``. The defaults of ``a``, ``b``, ``c`` and ``d`` give tonic firing. The
    relative surrogate sees ``(v' - θ) / (θ + 70)``, so that it reaches down to the resting potential. The other
    arguments are those of ``LIF``.

    Args:
        threshold: The spike's peak, in mV.
        input_gain: The paper's is 1, at which a normalised input does not fire.
        dt: The length of a step, in ms.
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
        channels: int | None = None,
        norm: nn.Module | None = None,
        surrogate: Surrogate = Triangle(),
        backend: Backend = "auto",
        min_threshold: float = MIN_THRESHOLD,
        relative: bool = True,
        inclusive: bool = False,
        threshold_steps: int | None = None,
    ) -> None:
        super().__init__(
            threshold,
            reset="hard",
            detach_reset=detach_reset,
            learn_threshold=learn_threshold,
            channels=channels,
            norm=norm,
            surrogate=surrogate,
            backend=backend,
            min_threshold=min_threshold,
            relative=relative,
            inclusive=inclusive,
            threshold_steps=threshold_steps,
        )
        check_positive("input_gain", input_gain)
        check_positive("dt", dt)
        for name, value in (("a", a), ("b", b), ("c", c), ("d", d)):
            check_range(name, value)
        self.input_gain, self.dt, self.a, self.b, self.c, self.d = input_gain, dt, a, b, c, d
        if isinstance(norm, Norm):
            norm.adopt_threshold(1.0)  # input_gain sets the scale, and tdBN would multiply it by the 30 mV.

    def initial_state(self, x: Tensor) -> Variables:
        return torch.full_like(x, _START), torch.full_like(x, self.b * _START)

    def step(self, x: Tensor, state: Variables, threshold: Tensor, leak: Tensor) -> tuple[Tensor, Tensor, Variables]:
        v, w = state
        charge = v + self.dt * (0.04 * v.square() + 5 * v + 140 - w + self.input_gain * x)
        w = w + self.dt * self.a * (self.b * v - w)
        spikes = self.fire(charge - _START, threshold - _START)
        fired = spikes.detach() if self.detach_reset else spikes
        return spikes, charge, (self.discharge(charge, spikes, threshold) + self.c * fired, w + self.d * fired)
