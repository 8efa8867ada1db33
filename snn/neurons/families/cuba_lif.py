"""The current-based neuron."""

from torch import Tensor, nn

from snn.errors import check_range
from snn.neurons.step import StepNeuron
from snn.neurons.threshold import LEAK, MIN_THRESHOLD, Reset
from snn.ops.backend import Backend
from snn.ops.reference import Variables
from snn.registry import register
from snn.surrogate import Surrogate, Triangle


@register("neuron", "cuba_lif")
class CubaLIF(StepNeuron):
    """LIF neurons that are charged by a synaptic current (Neftci, Mostafa and Zenke, 2019).

    Each step keeps the share ``synaptic_leak`` of the current. The other arguments are those of ``StepNeuron``.
    """

    variables = 2
    spike_range = (0, 1)
    __constants__ = ("synaptic_leak",)

    def __init__(
        self,
        threshold: float = 1.0,
        *,
        synaptic_leak: float = 0.5,
        leak: float | Tensor = LEAK,
        reset: Reset = "soft",
        learn_threshold: bool = True,
        learn_leak: bool = False,
        channels: int | None = None,
        norm: nn.Module | None = None,
        surrogate: Surrogate = Triangle(),
        backend: Backend = "auto",
        min_threshold: float = MIN_THRESHOLD,
        detach_reset: bool = True,
        relative: bool = True,
        inclusive: bool = False,
        threshold_steps: int | None = None,
    ) -> None:
        super().__init__(
            threshold,
            leak=leak,
            reset=reset,
            learn_threshold=learn_threshold,
            learn_leak=learn_leak,
            channels=channels,
            norm=norm,
            surrogate=surrogate,
            backend=backend,
            min_threshold=min_threshold,
            detach_reset=detach_reset,
            relative=relative,
            inclusive=inclusive,
            threshold_steps=threshold_steps,
        )
        check_range("synaptic_leak", synaptic_leak, 0, 1)
        self.synaptic_leak = synaptic_leak

    def step(self, x: Tensor, state: Variables, threshold: Tensor, leak: Tensor) -> tuple[Tensor, Tensor, Variables]:
        membrane, current = state
        current = self.synaptic_leak * current + x
        charge = leak * membrane + current
        spikes = self.fire(charge, threshold)
        return spikes, charge, (self.discharge(charge, spikes, threshold), current)
