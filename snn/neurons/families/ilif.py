"""The LIF neuron with integer spikes."""

from torch import Tensor, nn

from snn.errors import check_count
from snn.neurons.step import StepNeuron
from snn.neurons.threshold import MIN_THRESHOLD
from snn.ops.backend import Backend
from snn.ops.reference import Variables
from snn.registry import register


@register("neuron", "ilif")
class ILIF(StepNeuron):
    """Integer LIF neurons (Luo et al., 2024): currents ``[T, B, C, ...]`` in, counts of spikes in that shape out.

    ```
    h  = leak · u + x
    s  = round(clamp(h / θ, 0, max_spikes))
    u' = h - θ · s
    ```

    Halves round to even. The gradient passes the rounding wherever ``h / θ`` is from 0 to ``max_spikes``, so there is
    no surrogate. Firing rates and energy count an output of 3 as three spikes. The other arguments are those of
    ``LIF``. A network that is trained with these at one step runs on binary spikes through ``snn.to_binary``.

    Args:
        max_spikes: The most spikes at one step, the paper's D.
    """

    spike_range: tuple[int, int]

    def __init__(
        self,
        threshold: float = 1.0,
        *,
        max_spikes: int = 4,
        leak: float | Tensor = 0.25,
        learn_threshold: bool = False,
        learn_leak: bool = False,
        channels: int | None = None,
        norm: nn.Module | None = None,
        backend: Backend = "auto",
        min_threshold: float = MIN_THRESHOLD,
        detach_reset: bool = True,
        threshold_steps: int | None = None,
    ) -> None:
        super().__init__(
            threshold,
            leak=leak,
            learn_threshold=learn_threshold,
            learn_leak=learn_leak,
            channels=channels,
            norm=norm,
            backend=backend,
            min_threshold=min_threshold,
            detach_reset=detach_reset,
            threshold_steps=threshold_steps,
        )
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
