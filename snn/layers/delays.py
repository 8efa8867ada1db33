"""Synapses with learnable delays."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from snn.errors import InputError, check_count, check_positive, check_range
from snn.layers.checks import check_sequence
from snn.layers.parameters import parameter_or_buffer
from snn.layers.state import Carry, Streaming
from snn.ops.bounds import bounded
from snn.ops.causal import convolve, convolve_spectra, spectra_win

_FAINTEST = -40  # The logarithm of a tap. Fainter ones would lead to subnormal numbers, which are slow.


class DelayedLinear(Streaming):
    """A weight and a delay for each connection (Hammouamri et al., 2024): ``[T, B, I]`` in, ``[T, B, O]`` out.

    ```
    y[t, o] = bias[o] + Σ_i Σ_k weight[o, i] · tap[k, o, i] · x[t - k, i]        k = 0 ... max_delay
    ```

    In eval mode the one tap at ``k = round(delay[o, i])`` is 1. In training the taps sum to 1 and follow
    ``exp(-(k - delay[o, i])² / (2 · sigma²))``, which gives the delays a gradient. ``narrow_delays`` lowers ``sigma``
    as training goes on. The input before the first step is 0, and a stream's state is its last ``max_delay`` steps.

    Args:
        in_features: ``I``.
        out_features: ``O``.
        max_delay: The longest delay, in steps. Delays start uniformly from 0 to this.
        bias: Whether there is one.
        learn_delays: Without it, the delays stay as they were drawn, and training uses the one tap too.
        final_sigma: ``sigma`` starts at half of ``max_delay``, and ends here.
        anneal_epochs: When it gets there: after a number of epochs, or under 1 after a share of them.
    """

    skips_weight_decay = ("delay",)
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
        kernel = self._gaussian_kernel() if smooth else self._rounded_kernel()
        # In eval mode not even a rounding error comes from a later step.
        y = (convolve_spectra if self.training and spectra_win(x, kernel) else convolve)(x, kernel)
        return (y if self.bias is None else y + self.bias.to(y.dtype)).contiguous()

    def rounded_delays(self) -> Tensor:
        """The delays of eval mode, ``[O, I]``, in whole steps."""
        return self.delay.detach().clamp(0, self.max_delay).round()

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, max_delay={self.max_delay}, bias={self.bias is not None}"

    def _after_earlier_steps(self, x: Tensor, carry: Carry | None) -> Tensor:
        if carry is None or carry.state is None:
            joined = functional.pad(x, (0, 0, 0, 0, self.max_delay, 0))
        elif carry.state.shape != (self.max_delay, *x.shape[1:]) or carry.state.device != x.device:
            raise InputError(
                f"The state has the shape {list(carry.state.shape)} on {carry.state.device}, but these steps need "
                f"{[self.max_delay, *x.shape[1:]]} on {x.device}. Start a new batch with state=None."
            )
        else:
            joined = torch.cat([carry.state.to(x.dtype), x])
        if carry is not None:
            carry.state = joined[-self.max_delay :].clone()
        return joined

    def _lags(self) -> Tensor:
        return torch.arange(self.max_delay + 1, dtype=self.delay.dtype, device=self.delay.device)[:, None, None]

    def _rounded_kernel(self) -> Tensor:
        return self.weight * (self._lags() == self.rounded_delays())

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
    """Lower the ``sigma`` of each ``DelayedLinear``, geometrically. Call it before each ``epoch``, counted from 0.

    It never rises, so delays that were trained before stay sharp.
    """
    check_range("epoch", epoch, 0)
    check_count("epochs", epochs)
    for layer in model.modules():
        if isinstance(layer, DelayedLinear):
            layer.sigma.clamp_(max=layer._sigma_at(epoch, epochs))
