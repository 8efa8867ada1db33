"""The batch norms: plain, through time, threshold-dependent, and the two that weight the steps."""

import torch
from torch import Tensor, nn

from snn.errors import InputError, check_count, check_positive
from snn.layers.norms import Affine, Count, StatisticsNorm
from snn.layers.state import Steps, parameter_or_buffer
from snn.ops.reference import accumulated
from snn.registry import register
from snn.surrogate import working_dtype


@register("norm", "bn")
class BatchNorm(StatisticsNorm):
    """Batch normalisation (Ioffe and Szegedy, 2015) over time steps and samples together.

    ```
    y[t] = weight · (x[t] - mean) / sqrt(var + eps) + bias
    ```

    In training, ``mean`` and ``var`` are each channel's statistics over all time steps, samples and pixels, as in
    ``nn.BatchNorm2d`` on a batch of ``T · B``. Eval mode uses their running averages.

    Args:
        channels: The number of channels C.
        timesteps: Unused. Every norm accepts it, so that a model can build any as ``norm(channels, timesteps)``.
        learn_scale: Whether ``weight`` is learnt. Otherwise it stays 1. ``bias`` is always learnt.
        eps: Added to the variance for numerical stability.
        momentum: The weight of each batch in the running statistics, as in ``nn.BatchNorm2d``.

    Shape:
        The input and the output are ``[T, B, C, ...]``, for any T.

    Example:
        ```python
        spikes = snn.LIF(norm=snn.BatchNorm(16))(torch.randn(4, 8, 16))  # [4, 8, 16]
        ```
    """

    def __init__(
        self,
        channels: int,
        timesteps: int | None = None,
        *,
        learn_scale: bool = True,
        eps: float = 1e-5,
        momentum: float = 0.1,
    ) -> None:
        super().__init__(channels, None, learn_scale, eps, momentum)
        self.bias = nn.Parameter(torch.zeros(channels))

    def _weight_and_bias(self) -> tuple[Tensor, ...]:
        return self.weight, self.bias


@register("norm", "bntt")
class BNTT(StatisticsNorm):
    """Batch normalisation through time (BNTT; Kim and Panda, 2021), with statistics and a scale for each time step.

    ```
    y[t] = weight[t] · (x[t] - mean[t]) / sqrt(var[t] + eps)
    ```

    In training, ``mean[t]`` and ``var[t]`` are each channel's statistics over the batch and the pixels of step ``t``.
    Eval mode uses their running averages. As in the paper, there is no learnt shift.

    Args:
        channels: The number of channels C.
        timesteps: The number of time steps that it has values for. The input may have fewer, but not more.
        learn_scale: Whether ``weight``, ``[timesteps, C]``, is learnt. Otherwise it stays 1.
        eps: Added to the variance for numerical stability.
        momentum: The weight of each batch in the running statistics, as in ``nn.BatchNorm2d``.

    Shape:
        The input and the output are ``[T, B, C, ...]``.

    Example:
        ```python
        lif = snn.LIF(norm=snn.BNTT(16, timesteps=4))  # The norm runs inside the neuron's kernel.
        spikes = lif(torch.randn(4, 8, 16, 5, 5))  # [4, 8, 16, 5, 5]
        ```
    """

    def __init__(
        self, channels: int, timesteps: int, *, learn_scale: bool = True, eps: float = 1e-4, momentum: float = 0.1
    ) -> None:
        check_count("timesteps", timesteps)
        super().__init__(channels, timesteps, learn_scale, eps, momentum)

    def _weight_and_bias(self) -> tuple[Tensor, ...]:
        return (self.weight,)


@register("norm", "tdbn")
class TdBN(StatisticsNorm):
    """Threshold-dependent batch normalisation (tdBN; Zheng et al., 2021), which scales its output to the threshold.

    ```
    y[t] = weight · alpha · threshold · (x[t] - mean) / sqrt(var + eps) + bias
    ```

    In training, ``mean`` and ``var`` are each channel's statistics over all time steps, samples and pixels. Eval mode
    uses their running averages. The other arguments are those of ``snn.BatchNorm``.

    Args:
        alpha: The paper's factor on the threshold.
        threshold: By default the initial threshold of the neuron that owns this norm, or 1 without one. It stays
            constant, since following a learnable threshold would cancel that threshold's gradient.

    Shape:
        The input and the output are ``[T, B, C, ...]``, for any T.

    Example:
        ```python
        lif = snn.LIF(threshold=0.5, norm=snn.TdBN(16))
        spikes = lif(torch.randn(4, 8, 16))  # [4, 8, 16]
        ```
    """

    gain: Tensor

    def __init__(
        self,
        channels: int,
        timesteps: int | None = None,
        *,
        alpha: float = 1.0,
        threshold: float | None = None,
        learn_scale: bool = True,
        eps: float = 1e-5,
        momentum: float = 0.1,
    ) -> None:
        super().__init__(channels, None, learn_scale, eps, momentum)
        check_positive("alpha", alpha)
        if threshold is not None:
            check_positive("threshold", threshold)
        self._gain_per_threshold = alpha if threshold is None else None
        self.bias = nn.Parameter(torch.zeros(channels))
        self.register_buffer("gain", torch.tensor(float(alpha * (threshold or 1))))

    def adopt_threshold(self, threshold: float) -> None:
        if self._gain_per_threshold is not None:
            self.gain.fill_(self._gain_per_threshold * threshold)

    def _weight_and_bias(self) -> tuple[Tensor, ...]:
        return self.weight.to(working_dtype(self.weight)) * self.gain, self.bias


@register("norm", "tebn")
class TEBN(BatchNorm):
    """Temporal effective batch normalisation (TEBN; Duan et al., 2022), with a learnt weight for each time step.

    ```
    y[t] = step_weight[t] · (weight · (x[t] - mean) / sqrt(var + eps) + bias)
    ```

    The statistics, which cover all time steps, and the other arguments are those of ``snn.BatchNorm``.

    Args:
        timesteps: The number of time steps that it has weights for. The input may have fewer, but not more.
        learn_scale: Whether ``weight`` and ``step_weight`` are learnt. Otherwise they stay 1.

    Shape:
        The input and the output are ``[T, B, C, ...]``.

    Example:
        ```python
        spikes = snn.LIF(norm=snn.TEBN(16, timesteps=4))(torch.randn(4, 8, 16))  # [4, 8, 16]
        ```
    """

    step_weight: Tensor
    _span = "all"

    def __init__(
        self, channels: int, timesteps: int, *, learn_scale: bool = True, eps: float = 1e-5, momentum: float = 0.1
    ) -> None:
        check_count("timesteps", timesteps)
        super().__init__(channels, learn_scale=learn_scale, eps=eps, momentum=momentum)
        self.max_steps = timesteps
        parameter_or_buffer(self, "step_weight", torch.ones(timesteps), learn_scale)

    def _weight_and_bias(self) -> tuple[Tensor, ...]:
        return _by_step(self.step_weight.to(working_dtype(self.weight)), self.weight, self.bias)


@register("norm", "tab")
class TAB(StatisticsNorm):
    """Temporal accumulated batch normalisation (TAB; Jiang et al., 2024), whose statistics cover the steps so far.

    ```
    y[t] = step_weight[t]² · (weight[t] · (x[t] - mean[t]) / sqrt(var[t] + eps) + bias[t])
    ```

    In training, ``mean[t]`` and ``var[t]`` are each channel's statistics over the steps up to and including ``t``, so
    it trains only on whole sequences. Eval mode uses their running averages. ``step_weight`` is squared to keep the
    factor positive. The other arguments are those of ``snn.BatchNorm``.

    Args:
        timesteps: The number of time steps that it has values for. The input may have fewer, but not more.
        learn_scale: Whether ``weight`` and ``step_weight`` are learnt. Otherwise they stay 1.

    Shape:
        The input and the output are ``[T, B, C, ...]``.

    Example:
        ```python
        spikes = snn.LIF(norm=snn.TAB(16, timesteps=4))(torch.randn(4, 8, 16))  # [4, 8, 16]
        ```
    """

    step_weight: Tensor
    _span = "so far"

    def __init__(
        self, channels: int, timesteps: int, *, learn_scale: bool = True, eps: float = 1e-5, momentum: float = 0.1
    ) -> None:
        check_count("timesteps", timesteps)
        super().__init__(channels, timesteps, learn_scale, eps, momentum)
        self.bias = nn.Parameter(torch.zeros(timesteps, channels))
        parameter_or_buffer(self, "step_weight", torch.ones(timesteps), learn_scale)

    def _affine(self, x: Tensor, steps: Steps, backend: str) -> tuple[Tensor, Affine]:
        if self.training and (isinstance(steps, Tensor) or steps.start > 0):
            raise InputError(
                "norm=tab cannot train on pieces, since its statistics cover all earlier steps. "
                "Give whole sequences, or call eval() first."
            )
        return super()._affine(x, steps, backend)

    def _weight_and_bias(self) -> tuple[Tensor, ...]:
        return _by_step(self.step_weight.to(working_dtype(self.weight)).square(), self.weight, self.bias)

    def _cover(self, mean: Tensor, var: Tensor, count: Count) -> tuple[Tensor, Tensor, Tensor]:
        mean, var, steps = accumulated(mean, var)
        return mean, var, steps * count / (steps * count - 1)

    def _cover_unequal(self, mean: Tensor, var: Tensor, count: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        total, offsets = count.cumsum(0), mean - mean[0]
        offset = (count * offsets).cumsum(0) / total
        var = (count * (var + offsets.square())).cumsum(0) / total - offset.square()
        return mean[0] + offset, var, total.where(count > 0, 0)  # A step that is all padding leaves its row as it is.


def _by_step(factors: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    """Both times each step's factor, as ``[T, C]``. One product takes fewer launches, above all in backward."""
    return (factors[:, None] * torch.stack([weight.expand_as(bias), bias]).view(2, -1, bias.shape[-1])).unbind()
