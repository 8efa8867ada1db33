"""What all neurons with a threshold share."""

import math

import torch
from torch import Tensor, nn

from snn.errors import InputError, check_count, check_positive
from snn.layers.norms import Norm
from snn.layers.parameters import bounded, initial_value, parameter_or_buffer
from snn.neurons.base import Logged, Neuron
from snn.surrogate import Surrogate, check_surrogate, working_dtype

MIN_THRESHOLD = 0.01
LEAK = 0.95


class ThresholdNeuron(Neuron):
    """A threshold with its floor, and a surrogate. ``channels`` is the number of thresholds, or ``None`` for one."""

    threshold: Tensor

    def __init__(
        self,
        threshold: float | Tensor,
        channels: int | None,
        learn_threshold: bool,
        norm: nn.Module | None,
        surrogate: Surrogate,
        min_threshold: float,
        relative: bool,
    ) -> None:
        super().__init__(norm)
        check_positive("min_threshold", min_threshold)
        initial = initial_value("threshold", threshold, min_threshold, math.inf)
        if initial.dim():
            raise InputError(
                f"threshold has the shape {list(initial.shape)}: give one number. For a threshold in each channel, "
                "give channels= too, and copy your values into layer.threshold."
            )
        check_surrogate(surrogate)
        if channels is not None:
            check_count("channels", channels)
        parameter_or_buffer(self, "threshold", initial.repeat(channels) if channels else initial, learn_threshold)
        self.surrogate, self.min_threshold, self.relative = surrogate, min_threshold, relative
        if isinstance(norm, Norm):
            norm.adopt_threshold(float(threshold))

    def effective_threshold(self) -> Tensor:
        return self._threshold(working_dtype(self.threshold))

    def _logged_parameters(self) -> dict[str, Logged]:
        logged = super()._logged_parameters()
        if leak := logged.get("leak"):
            logged["leak"] = Logged(leak.parameter, leak.value.clamp(0, 1))
        return logged

    def _threshold(self, dtype: torch.dtype) -> Tensor:
        return bounded(self.threshold.to(dtype), self.min_threshold, math.inf)
