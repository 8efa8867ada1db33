"""What counts as a synapse, and the synapse with learnable delays."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from snn.errors import InputError, check_count, check_positive, check_range
from snn.layers.checks import check_sequence, check_state
from snn.layers.introspection import has_hooks
from snn.layers.state import Carry, Streaming, parameter_or_buffer
from snn.ops.convolution import convolve_causal, convolve_spectra, spectra_win
from snn.ops.reference import bounded
from snn.ops.sparse import skipping_wins, sparse_causal, sparse_linear

_FAINTEST = -40  # The logarithm of a tap. Fainter ones would lead to subnormal numbers, which are slow.


class DelayedLinear(Streaming):
    """A linear layer with a learnable synaptic delay on each connection (Hammouamri et al., 2024).

    ```
    y[t, o] = bias[o] + Σ_i Σ_k weight[o, i] · tap[k, o, i] · x[t - k, i]        k = 0 ... max_delay
    ```

    In eval mode the tap at ``k = round(delay[o, i])`` is 1, and the others are 0. In training the taps are a Gaussian
    ``exp(-(k - delay[o, i])² / (2 · sigma²))``, normalised to sum to 1, which gives the delays a gradient.
    ``snn.narrow_delays`` anneals ``sigma``. The input before the first step is 0, and a stream's state is the last
    ``max_delay`` steps of the input.

    Args:
        in_features: The number of inputs.
        out_features: The number of outputs.
        max_delay: The longest delay, in time steps. The delays are initialised uniformly from 0 to this.
        bias: Whether the layer has a learnable bias.
        learn_delays: Whether the delays are learnt. Otherwise they stay as drawn, and training rounds them too.
        final_sigma: The value at which ``sigma`` ends. It starts at ``max_delay / 2``.
        anneal_epochs: The number of epochs after which ``sigma`` ends, or if under 1 their fraction of all epochs.

    Shape:
        The input is ``[T, B, in_features]``, and the output ``[T, B, out_features]``.

    Example:
        ```python
        synapse = snn.DelayedLinear(12, 16, max_delay=8)
        currents = synapse(torch.rand(20, 8, 12).round())  # [20, 8, 16]
        delays = synapse.rounded_delays()  # [16, 12]
        ```
    """

    skips_weight_decay = ("delay",)
    backend = "auto"
    """``reference`` keeps it to PyTorch's own operators."""
    delay: Tensor
    sigma: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        max_delay: int = 24,
        bias: bool = True,
        *,
        learn_delays: bool = True,
        final_sigma: float = 0.5,
        anneal_epochs: float = 0.25,
    ) -> None:
        super().__init__()
        for name, count in (("in_features", in_features), ("out_features", out_features), ("max_delay", max_delay)):
            check_count(name, count)
        check_positive("final_sigma", final_sigma)
        check_range("anneal_epochs", anneal_epochs, 0)
        self.in_features, self.out_features, self.max_delay = in_features, out_features, max_delay
        self.learn_delays, self.final_sigma, self.anneal_epochs = learn_delays, final_sigma, anneal_epochs
        bound = 1 / math.sqrt(in_features)  # as in nn.Linear
        self.weight = nn.Parameter(torch.empty(out_features, in_features).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(out_features).uniform_(-bound, bound)) if bias else None
        parameter_or_buffer(self, "delay", torch.empty(out_features, in_features).uniform_(0, max_delay), learn_delays)
        # A buffer, so that checkpoints, compiled code, CUDA graphs and an average of the weights all follow it.
        self.register_buffer("sigma", torch.tensor(self._sigma_at(0, 1)))

    def forward(self, x: Tensor, *, carry: Carry | None = None) -> Tensor:
        check_sequence(self, x)
        if x.dim() != 3 or x.shape[2] != self.in_features:
            raise InputError(f"DelayedLinear expects [T, B, {self.in_features}], but got the shape {list(x.shape)}.")
        x = self._after_earlier_steps(x, carry)
        smooth = self.training and self.learn_delays
        kernel = self._gaussian_kernel() if smooth else self.weight * (self._lags() == self.rounded_delays())
        if self.training and spectra_win(x, kernel):  # In eval mode no rounding error is to come from a later step.
            y = convolve_spectra(x, kernel)
        elif self.backend != "reference" and not x.requires_grad and skipping_wins(x, kernel):
            y = sparse_causal(x, kernel)
        else:
            y = convolve_causal(x, kernel)
        return (y if self.bias is None else y + self.bias.to(y.dtype)).contiguous()

    def rounded_delays(self) -> Tensor:
        """Return the delays that eval mode uses, ``[out_features, in_features]``, in whole time steps."""
        return self.delay.detach().clamp(0, self.max_delay).round()

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, max_delay={self.max_delay}, bias={self.bias is not None}"

    def _after_earlier_steps(self, x: Tensor, carry: Carry | None) -> Tensor:
        if carry is None or carry.state is None:
            joined = functional.pad(x, (0, 0, 0, 0, self.max_delay, 0))
        else:
            check_state(carry.state, x, self.max_delay)
            joined = torch.cat([carry.state.to(x.dtype), x])
        if carry is not None:
            carry.state = joined[-self.max_delay :].clone()
        return joined

    def _lags(self) -> Tensor:
        return torch.arange(self.max_delay + 1, dtype=self.delay.dtype, device=self.delay.device)[:, None, None]

    def _gaussian_kernel(self) -> Tensor:
        delay = bounded(self.delay, 0, self.max_delay)
        nearest = (self.rounded_delays() - delay.detach()).square()  # The largest tap is 1, for any sigma.
        exponents = ((self._lags() - delay).square() - nearest) * (-0.5 / self.sigma.square())
        taps = exponents.clamp_min(_FAINTEST).exp()
        return taps * (self.weight / taps.sum(0))

    def _sigma_at(self, epoch: float, epochs: int) -> float:
        start = max(self.max_delay / 2, self.final_sigma)
        end = self.anneal_epochs * (epochs if self.anneal_epochs < 1 else 1)
        return start * (self.final_sigma / start) ** (epoch / end) if epoch < end else float(self.final_sigma)


def narrow_delays(model: nn.Module, epoch: float, epochs: int) -> None:
    """Anneal the width ``sigma`` of every ``snn.DelayedLinear`` in ``model``. Call it before each epoch.

    ``sigma`` falls geometrically from ``max_delay / 2`` to the layer's ``final_sigma``. It never rises, so delays that
    were trained before stay sharp. ``snn train`` and ``snn.fit`` call this themselves.

    Args:
        model: Any module.
        epoch: The epoch that is about to start, counted from 0.
        epochs: The number of epochs in the whole training.

    Example:
        ```python
        synapse = snn.DelayedLinear(12, 16, max_delay=8, final_sigma=0.5)
        for epoch in range(8):
            snn.narrow_delays(synapse, epoch, epochs=8)  # Then train for one epoch.
        assert synapse.sigma == 0.5
        ```
    """
    check_range("epoch", epoch, 0)
    check_count("epochs", epochs)
    for layer in model.modules():
        if isinstance(layer, DelayedLinear):
            layer.sigma.clamp_(max=layer._sigma_at(epoch, epochs))


PlainSynapse = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d
"""One that acts on each step alone."""
Synapse = PlainSynapse | DelayedLinear
"""A layer of weighted connections. The first axis of its ``weight`` holds its outputs."""
Transposed = nn.ConvTranspose1d | nn.ConvTranspose2d | nn.ConvTranspose3d
"""No ``Synapse``, since that axis holds its inputs."""


def skips_zeros(layer: nn.Module, x: Tensor) -> bool:
    """Whether ``sparse_linear`` is faster than a call of ``layer``, and may stand for it."""
    if type(layer) is nn.Conv2d and layer.kernel_size == layer.stride == (1, 1) and layer.padding == (0, 0):
        fits = x.dim() == 4 and layer.groups == 1 and not has_hooks(layer)
        return fits and skipping_wins(x.movedim(1, -1), layer.weight.flatten(1), layer.bias)
    return type(layer) is nn.Linear and skipping_wins(x, layer.weight, layer.bias) and not has_hooks(layer)


def run_linear(layer: Any, x: Tensor) -> Tensor:
    """``layer(x)``, for any layer."""
    return sparse_linear(x, layer.weight, layer.bias) if skips_zeros(layer, x) else layer(x)


def synapses(model: nn.Module) -> dict[str, Synapse]:
    """By name, from input to output. One that is alone in its ``OverTime`` goes by that name: conv1, not conv1.0."""
    found = {}
    for name, module in model.named_modules():
        if isinstance(module, Synapse):
            parent_name = name.rpartition(".")[0]
            parent = model.get_submodule(parent_name)
            alone = parent_name and isinstance(parent, nn.Sequential) and len(parent) == 1
            found[parent_name if alone else name] = module
    return found
