"""Activations with a hand-written backward: each an autograd Function under a module that holds its numbers."""

from typing import Any

import torch
from torch import Tensor, nn

from snn.errors import InputError, check_count, check_positive, check_range
from snn.registry import register

__all__ = ["QCFS", "LeakyReLU", "QuantizedReLU", "Step", "TopKTanh"]

QCFS_THRESHOLD, QCFS_LEVELS = 2.0, 4

register("neuron", "relu")(nn.ReLU)


@register("neuron", "leaky_relu")
class LeakyReLU(nn.Module):
    """``x`` where it is positive, else ``slope * x``. ``slope`` is a parameter, or a buffer when it is fixed."""

    slope: Tensor

    def __init__(self, slope: float = 0.01, learn_slope: bool = True) -> None:
        super().__init__()
        check_range("slope", slope)
        if learn_slope:
            self.slope = nn.Parameter(torch.tensor(float(slope)))
        else:
            self.register_buffer("slope", torch.tensor(float(slope)))

    def forward(self, x: Tensor) -> Tensor:
        _check_floating(x)
        return _LeakyReLU.apply(x, self.slope)


class _LeakyReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, slope: Tensor) -> Tensor:
        positive = x > 0
        # Only the slope's gradient needs the values.
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else positive, slope)
        return torch.where(positive, x, (_widen(x) * slope).to(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        saved, slope = ctx.saved_tensors
        wide = _widen(grad)
        positive, grad_slope = saved, None
        if saved.is_floating_point():
            positive, grad_slope = saved > 0, (wide * saved.clamp_max(0)).sum().to(slope.dtype)
        return torch.where(positive, grad, (wide * slope).to(grad.dtype)), grad_slope


@register("neuron", "step")
class Step(nn.Module):
    """1 where ``x > threshold``, else 0.

    The backward is a ReLU's: the gradient passes where ``x > 0``, wherever the threshold lies.
    """

    threshold: Tensor

    def __init__(self, threshold: float = 0.5) -> None:
        super().__init__()
        check_range("threshold", threshold)
        self.register_buffer("threshold", torch.tensor(float(threshold)))

    def forward(self, x: Tensor) -> Tensor:
        _check_floating(x)
        return _Step.apply(x, self.threshold)


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, threshold: Tensor) -> Tensor:
        ctx.save_for_backward(x > 0)
        return torch.where(x.isnan(), x, _widen(x) > threshold)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (positive,) = ctx.saved_tensors
        return torch.where(positive, grad, 0), None


@register("neuron", "quantized_relu")
class QuantizedReLU(nn.Module):
    """Rounds ``x`` to the nearest of ``2**bits`` evenly spaced levels from 0 to ``clip``.

    The gradient passes where the input lies strictly between 0 and ``clip``, even if it rounds to one of them.
    """

    clip: Tensor
    bits: Tensor

    def __init__(self, clip: float = 6.0, bits: int = 8, inplace: bool = False) -> None:
        super().__init__()
        check_positive("clip", clip)
        check_count("bits", bits)
        check_range("bits", bits, 1, 24)  # float32 cannot count more levels
        self.register_buffer("clip", torch.tensor(float(clip)))
        self.register_buffer("bits", torch.tensor(int(bits)))
        self.inplace = inplace

    def forward(self, x: Tensor) -> Tensor:
        _check_floating(x)
        if self.inplace and torch.compiler.is_compiling():  # not every release traces mark_dirty
            return x.copy_(_QuantizedReLU.apply(x, self.clip, self.bits, False))
        return _QuantizedReLU.apply(x, self.clip, self.bits, self.inplace)


class _QuantizedReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, clip: Tensor, bits: Tensor, inplace: bool) -> Tensor:
        wide = _widen(x)
        ctx.save_for_backward((wide > 0) & (wide < clip))
        steps = 2**bits - 1
        y = wide.clamp_min_(0) if inplace else wide.clamp_min(0)
        # In this order the top level is exactly the clip.
        y.clamp_max_(clip).div_(clip).mul_(steps).round_().div_(steps).mul_(clip)
        if not inplace:
            return y.to(x.dtype)
        ctx.mark_dirty(x)
        return x.copy_(y)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (between,) = ctx.saved_tensors
        return torch.where(between, grad, 0), None, None, None


class QCFS(nn.Module):
    """Quantisation clip-floor-shift (Bu et al., 2022): a ReLU for a network that ``snn.convert`` will make spike.

    ```
    y = λ / L · floor(L · clamp(x / λ, 0, 1) + 1/2)
    ```

    That is λ times the firing rate of an integrate-and-fire neuron over L steps. The gradient passes the floor, and
    λ is learnt, so give each layer a module of its own. It takes any shape; ``neuron=qcfs`` is the fused form.

    Args:
        threshold: The initial λ.
        levels: L.

    Example:
        ```python
        ann = nn.Sequential(nn.Linear(784, 256), nn.BatchNorm1d(256), snn.activations.QCFS(), nn.Linear(256, 10))
        ```
    """

    def __init__(self, threshold: float = QCFS_THRESHOLD, levels: int = QCFS_LEVELS) -> None:
        super().__init__()
        check_positive("threshold", threshold)
        check_count("levels", levels)
        self.threshold, self.levels = nn.Parameter(torch.tensor(float(threshold))), levels

    def forward(self, x: Tensor) -> Tensor:
        _check_floating(x)
        return clip_floor_shift(_widen(x), self.threshold, self.levels).to(x.dtype)


def clip_floor_shift(x: Tensor, threshold: Tensor, levels: int) -> Tensor:
    rate = (x / threshold).clamp(0, 1)
    return threshold * ((rate.detach() * levels + 0.5).floor() / levels + (rate - rate.detach()))


@register("neuron", "topk_tanh")
class TopKTanh(nn.Module):
    """``tanh``, whose backward keeps the fraction ``keep`` of the input's gradients, the largest by magnitude.

    Of a tensor's ``n`` gradients the nearest whole number to ``keep * n`` stay, at least one; among equals, the
    earliest. ``keep=1`` is plain tanh. Each forward reads the buffer, so ``module.keep.fill_(0.1)`` takes effect.
    """

    keep: Tensor

    def __init__(self, keep: float = 1.0) -> None:
        super().__init__()
        check_range("keep", keep, 0, 1, exclude_low=True)
        self.register_buffer("keep", torch.tensor(float(keep)))

    def forward(self, x: Tensor) -> Tensor:
        _check_floating(x)
        return _TopKTanh.apply(x, self.keep)


class _TopKTanh(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, keep: Tensor) -> Tensor:
        y = x.tanh()
        ctx.save_for_backward(y, keep.clone())  # a schedule may change the buffer before backward
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        y, keep = ctx.saved_tensors
        grad = torch.ops.aten.tanh_backward(grad, y)
        # In fixed point, as float32 miscounts past 2**24 and some devices have no float64.
        count = ((keep.float() * 2**30).long() * grad.numel() + 2**29) // 2**30
        return torch.where(_largest(grad, count.clamp_min(1)), grad, 0), None


def _largest(x: Tensor, count: Tensor) -> Tensor:
    """A mask of the ``count`` largest magnitudes. It sorts, because ``topk`` would need the count on the host."""
    magnitude = _widen(x.detach()).abs().flatten()
    # The bits of magnitudes order as their values do, with NaN on top, and integers sort faster.
    key = -magnitude.view(torch.int64 if magnitude.dtype == torch.float64 else torch.int32)
    leading = torch.arange(x.numel(), device=x.device) < count
    return torch.empty_like(leading).scatter_(0, key.argsort(stable=True), leading).view(x.shape)


def _widen(x: Tensor) -> Tensor:
    """``x`` in float32 at least, so that a module's numbers are not rounded to a half-precision input's type."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _check_floating(x: Tensor) -> None:
    if not x.is_floating_point():
        raise InputError(f"x has dtype {x.dtype}: give a floating-point tensor, such as x.float().")
