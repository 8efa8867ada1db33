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
    """Direct (constant current) encoding: the input itself at every time step, ``y[t] = x``.

    The first layer of neurons then turns the real values into spikes. The output is a view that takes no memory.

    Shape:
        ``encoder(x, timesteps)`` maps ``[B, ...]`` to ``[T, B, ...]``.

    Example:
        ```python
        currents = snn.DirectEncoder()(torch.randn(8, 20), timesteps=4)  # [4, 8, 20]
        ```
    """

    def forward(self, x: Tensor, timesteps: int) -> Tensor:
        check_tensor(self, x)
        return x.expand(timesteps, *x.shape)


class _Rescaled(nn.Module):
    def __init__(self, rescale: float = 2.0) -> None:
        super().__init__()
        check_positive("rescale", rescale)
        self.rescale = rescale

    def extra_repr(self) -> str:
        return f"rescale={self.rescale}"


@register("encoder", "poisson")
class PoissonEncoder(_Rescaled):
    """Poisson rate coding with signed spikes (Kim and Panda, 2021), drawn independently at each time step.

    ```
    y[t] = sign(x) with the probability min(1, |x| / rescale), else 0
    ```

    It draws from PyTorch's random generator, as dropout does, and in eval mode too.

    Args:
        rescale: The magnitude at which an input fires at every step.

    Shape:
        ``encoder(x, timesteps)`` maps ``[B, ...]`` to ``[T, B, ...]``.

    Example:
        ```python
        spikes = snn.PoissonEncoder(rescale=1.0)(torch.rand(8, 20), timesteps=25)  # [25, 8, 20]
        ```
    """

    def forward(self, x: Tensor, timesteps: int) -> Tensor:
        check_real(self, x)
        noise = torch.rand(timesteps, *x.shape, dtype=working_dtype(x), device=x.device)
        return torch.where(x.isnan(), x, x.sign()) * (self.rescale * noise <= x.abs())


@register("encoder", "normalized_poisson")
class NormalizedPoissonEncoder(nn.Module):
    """Poisson rate coding with spikes of 0 or 1, in which dim and bright images drive a layer alike.

    A sample's firing probabilities are ``gain · d / ‖d‖₂``, for ``d = x - min(x)``. A draw takes one random byte, so
    they are multiples of 1/256, up to 255/256. ``encoder(x, timesteps)`` maps ``[B, ...]`` to ``[T, B, ...]``.

    Example:
        ```python
        spikes = snn.NormalizedPoissonEncoder()(torch.rand(8, 1, 28, 28), timesteps=12)  # [12, 8, 1, 28, 28]
        ```
    """

    def __init__(self, gain: float = 5.0) -> None:
        super().__init__()
        check_positive("gain", gain)
        self.gain = gain

    def forward(self, x: Tensor, timesteps: int) -> Tensor:
        check_real(self, x)
        rows, size = x.detach().reshape(len(x), x.shape[1:].numel()).to(working_dtype(x)), timesteps * x.numel()
        rates = self.gain * nn.functional.normalize(rows - rows.amin(1, keepdim=True))
        words = torch.randint(-(1 << 63), (1 << 63) - 1, (-(-size // 8),), device=x.device)
        noise = words.view(torch.uint8)[:size].view(timesteps, *rows.shape)
        levels = (256 * rates).round().clamp_max(255).to(torch.uint8)
        # Arithmetic on bytes is several times as fast as a comparison. The last term passes a NaN on.
        spikes = levels.maximum(noise).sub_(noise).clamp_max_(1).to(rates.dtype).add_(rates - rates)
        return spikes.view(timesteps, *x.shape).to(x.dtype if x.is_floating_point() else rates.dtype)

    def extra_repr(self) -> str:
        return f"gain={self.gain}"


@register("encoder", "latency")
class LatencyEncoder(_Rescaled):
    """Latency (time-to-first-spike) coding: each input fires once, and larger ones fire earlier.

    The code follows Thorpe, Delorme and Van Rullen (2001). Steps count from 0, and an input of 0 never fires:

    ```
    y[t] = sign(x) if t = round((T - 1) · (1 - min(1, |x| / rescale))) else 0
    ```

    Args:
        rescale: The magnitude at which an input fires at the first step.

    Shape:
        ``encoder(x, timesteps)`` maps ``[B, ...]`` to ``[T, B, ...]``.

    Example:
        ```python
        spikes = snn.LatencyEncoder(rescale=1.0)(torch.tensor([[1.0, 0.5, 0.1]]), timesteps=5)  # [5, 1, 3]
        assert spikes.argmax(0).tolist() == [[0, 2, 4]]
        ```
    """

    def forward(self, x: Tensor, timesteps: int) -> Tensor:
        check_real(self, x)
        strength = (x.to(working_dtype(x)).abs() / self.rescale).clamp_max(1)
        steps = torch.arange(timesteps, device=x.device).view(-1, *(1,) * x.dim())
        return torch.where(x.isnan(), x, x.sign()) * (steps == ((timesteps - 1) * (1 - strength)).round())


@register("encoder", "delta")
class DeltaEncoder(Streaming):
    """Delta modulation: a signed spike wherever a sequence changes by more than a threshold.

    ```
    y[t] = 1 if x[t] - x[t-1] > threshold, -1 if x[t] - x[t-1] < -threshold, else 0
    ```

    This is an event camera's code (Lichtsteiner, Posch and Delbruck, 2008), but the change is measured from the step
    before, and not from the last event. The input before the first step is 0, so a static input fires only there.

    Args:
        threshold: The change that a spike must exceed.

    Shape:
        The input and the output are ``[T, B, ...]``.

    Example:
        ```python
        signal = torch.tensor([0.0, 1.0, 1.2, 0.1]).view(4, 1, 1)
        assert snn.DeltaEncoder(threshold=0.5)(signal).flatten().tolist() == [0, 1, 0, -1]
        ```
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
