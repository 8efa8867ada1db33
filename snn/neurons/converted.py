"""The two ends of a conversion: the activation that is trained for it, and the neuron that takes its place."""

import torch
from torch import Tensor
from typing_extensions import Unpack

from snn.activations import QCFS_LEVELS, QCFS_THRESHOLD, clip_floor_shift
from snn.errors import check_count
from snn.neurons.lif import IF
from snn.neurons.options import LayerOptions
from snn.neurons.step import StepNeuron
from snn.ops.backend import Backend
from snn.ops.reference import Variables
from snn.registry import register
from snn.surrogate import Surrogate, Triangle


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
