"""From a static input ``[B, ...]``, or a sequence of values, to the sequence ``[T, B, ...]`` that a network gets."""

import torch
from torch import Tensor, nn

from snn.errors import check_positive
from snn.layers.checks import check_real, check_sequence, check_state, check_tensor
from snn.layers.state import Carry, Streaming
from snn.registry import register
from snn.surrogate import spike, working_dtype


@register("encoder", "direct")
class DirectEncoder(nn.Module):
    """The input itself at every step, as a view that takes no memory."""

    def forward(self, x: Tensor, timesteps: int) -> Tensor:
        check_tensor(self, x)
        return x.expand(timesteps, *x.shape)


@register("encoder", "poisson")
class PoissonEncoder(nn.Module):
    """``sign(x)`` with probability ``|x| / rescale``, else 0, drawn anew at each step (Kim and Panda, 2021).

    It draws from PyTorch's generator, as dropout does, and in eval mode too.
    """

    def __init__(self, rescale: float = 2.0) -> None:
        super().__init__()
        check_positive("rescale", rescale)
        self.rescale = rescale

    def forward(self, x: Tensor, timesteps: int) -> Tensor:
        check_real(self, x)
        noise = torch.rand(timesteps, *x.shape, dtype=working_dtype(x), device=x.device)
        return torch.where(x.isnan(), x, x.sign()) * (self.rescale * noise <= x.abs())

    def extra_repr(self) -> str:
        return f"rescale={self.rescale}"


@register("encoder", "latency")
class LatencyEncoder(nn.Module):
    """``sign(x)`` once, and the earlier the larger ``|x|`` is (Thorpe, Delorme and Van Rullen, 2001).

    The step falls linearly from the last, for ``|x|`` near 0, to the first, for ``|x|`` of ``rescale`` or more.
    """

    def __init__(self, rescale: float = 2.0) -> None:
        super().__init__()
        check_positive("rescale", rescale)
        self.rescale = rescale

    def forward(self, x: Tensor, timesteps: int) -> Tensor:
        check_real(self, x)
        strength = (x.to(working_dtype(x)).abs() / self.rescale).clamp_max(1)
        steps = torch.arange(timesteps, device=x.device).view(-1, *(1,) * x.dim())
        return torch.where(x.isnan(), x, x.sign()) * (steps == ((timesteps - 1) * (1 - strength)).round())

    def extra_repr(self) -> str:
        return f"rescale={self.rescale}"


@register("encoder", "delta")
class DeltaEncoder(Streaming):
    """1 where a sequence rises by more than ``threshold`` from one step to the next, and -1 where it so falls.

    This is an event camera's code (Lichtsteiner, Posch and Delbruck, 2008), but measured from the step before.
    It maps a sequence to a sequence, from a start at 0. A static input therefore fires only at the first step.
    """

    __constants__ = ("threshold",)

    def __init__(self, threshold: float = 0.5) -> None:
        super().__init__()
        check_positive("threshold", threshold)
        self.threshold = threshold

    def forward(self, x: Tensor, *, carry: Carry | None = None) -> Tensor:
        check_sequence(self, x)
        values = x.to(working_dtype(x))
        before = torch.zeros_like(values[0]) if carry is None or carry.state is None else carry.state
        check_state(before, x)
        if carry is not None:
            carry.state = values[-1].clone()  # The caller may fill its buffer anew.
        change = (values - torch.cat([before[None], values[:-1]])) / self.threshold
        spikes = spike(change - 1) - spike(-change - 1)
        return spikes.to(x.dtype) if x.is_floating_point() else spikes

    def extra_repr(self) -> str:
        return f"threshold={self.threshold}"
