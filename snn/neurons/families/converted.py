"""The neuron of converted networks."""

import torch
from torch import Tensor

from snn.errors import check_count
from snn.neurons.families.lif_variants import IF
from snn.ops.backend import Backend
from snn.ops.reference import Variables
from snn.registry import register
from snn.surrogate import Surrogate, Triangle

SURROGATE = Triangle(scale=1.0)
"""It gives gradients of the ANN's size. No norm is left to make up for a smaller scale in every layer."""


@register("neuron", "converted")
class ConvertedIF(IF):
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
            learn_threshold=learn_threshold,
            channels=channels,
            surrogate=surrogate,
            backend=backend,
            min_threshold=1e-12,  # Thresholds are in the ANN's units, however small.
            detach_reset=False,  # Otherwise, with no leak, each layer's gradient would grow with T.
            inclusive=inclusive,
        )
        check_count("features", features)
        self.declare("bias", torch.zeros(features), axes="C")

    def step(  # type: ignore[override]
        self, x: Tensor, state: Variables, threshold: Tensor, leak: Tensor, bias: Tensor
    ) -> tuple[Tensor, Tensor, Variables]:
        gained = state[0] + x + bias  # The state counts from θ / 2, so that it starts at 0 like any other.
        charge = gained + 0.5 * threshold
        spikes = self.fire(charge, threshold)
        return spikes, charge, (self.discharge(gained, spikes, threshold),)
