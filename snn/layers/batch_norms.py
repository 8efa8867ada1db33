"""Plain batch norm, and the two norms that weight its steps."""

import torch
from torch import Tensor, nn

from snn.errors import InputError, check_count
from snn.layers.norms import Affine, Count, StatisticsNorm, Steps
from snn.layers.parameters import parameter_or_buffer
from snn.registry import register


@register("norm", "bn")
class BatchNorm(StatisticsNorm):
    """Batch norm (Ioffe and Szegedy, 2015) that takes the steps for more samples."""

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

    def _affine(self, x: Tensor, steps: Steps, backend: str) -> tuple[Tensor, Affine]:
        x, mean, inverse = self._standardize(x, steps, backend)
        scale = self.weight.to(inverse.dtype) * inverse
        return x, (scale, self.bias.to(inverse.dtype) - mean * scale)


@register("norm", "tebn")
class TEBN(BatchNorm):
    """Temporal effective batch norm (Duan et al., 2022): batch norm, times a learnt weight for each step."""

    step_weight: Tensor

    def __init__(
        self, channels: int, timesteps: int, *, learn_scale: bool = True, eps: float = 1e-5, momentum: float = 0.1
    ) -> None:
        check_count("timesteps", timesteps)
        super().__init__(channels, learn_scale=learn_scale, eps=eps, momentum=momentum)
        self.max_steps = timesteps
        parameter_or_buffer(self, "step_weight", torch.ones(timesteps), learn_scale)

    def _affine(self, x: Tensor, steps: Steps, backend: str) -> tuple[Tensor, Affine]:
        x, (scale, shift) = super()._affine(x, steps, backend)
        factor = self.step_weight[steps, None].to(scale.dtype)
        return x, (factor * scale, factor * shift)


@register("norm", "tab")
class TAB(StatisticsNorm):
    """Temporal accumulated batch norm (Jiang et al., 2024): each step's statistics cover the steps up to it.

    Each step has its own scale and shift, and a weight on both, which is squared to keep it positive.
    """

    step_weight: Tensor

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
        x, mean, inverse = self._standardize(x, steps, backend)
        factor = self.step_weight[steps, None].to(inverse.dtype).square()
        scale = factor * self.weight[steps].to(inverse.dtype) * inverse
        return x, (scale, factor * self.bias[steps].to(inverse.dtype) - mean * scale)

    def _cover(self, mean: Tensor, var: Tensor, count: Count) -> tuple[Tensor, Tensor, Tensor]:
        steps = torch.arange(1, len(mean) + 1, dtype=mean.dtype, device=mean.device)[:, None]
        offsets = mean - mean[0]  # Squares of the means themselves would cancel, and lose digits.
        offset = offsets.cumsum(0) / steps
        var = (var + offsets.square()).cumsum(0) / steps - offset.square()
        return mean[0] + offset, var, steps * count / (steps * count - 1)

    def _cover_unequal(self, mean: Tensor, var: Tensor, count: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        total, offsets = count.cumsum(0), mean - mean[0]
        offset = (count * offsets).cumsum(0) / total
        var = (count * (var + offsets.square())).cumsum(0) / total - offset.square()
        return mean[0] + offset, var, total.where(count > 0, 0)  # A step that is all padding leaves its row as it is.
