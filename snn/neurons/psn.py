"""The parallel spiking neuron."""

import torch
from torch import Tensor, nn

from snn.errors import InputError, check_count
from snn.layers.checks import check_sequence
from snn.layers.state import Carry
from snn.neurons.base import MIN_THRESHOLD, ThresholdNeuron
from snn.registry import register
from snn.surrogate import Surrogate, Triangle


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
