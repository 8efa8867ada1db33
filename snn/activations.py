"""Activation functions with a custom backward pass, for artificial neural network (ANN) baselines and for conversion.

Each is an ``nn.Module`` without state over time, whose output has the shape of its input. ``snn.Activation`` puts one
in a neuron's place.
"""

from typing import Any

import torch
from torch import Tensor, nn

from snn.errors import InputError, check_count, check_positive, check_range
from snn.registry import Recorded, register

__all__ = ["QCFS", "LeakyReLU", "QuantizedReLU", "Step", "TopKTanh"]

QCFS_THRESHOLD, QCFS_LEVELS = 2.0, 4

register("neuron", "relu")(nn.ReLU)


@register("neuron", "leaky_relu")
class LeakyReLU(Recorded, nn.Module):
    """A leaky rectified linear unit (ReLU) whose negative slope can be learnt, as in a parametric ReLU.

    ```
    y = x if x > 0 else slope · x
    ```

    Args:
        slope: The initial slope for negative inputs.
        learn_slope: Whether the slope is a learnable ``nn.Parameter``. Otherwise it is a buffer.

    Example:
        ```python
        assert snn.activations.LeakyReLU(slope=0.25)(torch.tensor([-2.0, 3.0])).tolist() == [-0.5, 3]
        ```
    """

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
class Step(Recorded, nn.Module):
    """A binary step function with the gradient of a rectified linear unit (ReLU). It has no membrane potential.

    ```
    y     = 1 if x > threshold else 0
    dy/dx = 1 if x > 0 else 0
    ```

    Args:
        threshold: The fixed position of the step. It does not affect the gradient.

    Example:
        ```python
        assert snn.activations.Step(threshold=0.5)(torch.tensor([0.25, 0.75])).tolist() == [0, 1]
        ```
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
class QuantizedReLU(Recorded, nn.Module):
    """A clipped and quantised rectified linear unit (ReLU), with a straight-through estimator as its gradient.

    ```
    y     = clip / n · round(n · clamp(x / clip, 0, 1))        n = 2**bits - 1
    dy/dx = 1 if 0 < x < clip else 0
    ```

    Args:
        clip: The largest output.
        bits: The output takes ``2**bits`` evenly spaced levels from 0 to ``clip``. Give 1 to 24.
        inplace: Whether the output overwrites the input.

    Example:
        ```python
        quantize = snn.activations.QuantizedReLU(clip=3.0, bits=2)
        assert quantize(torch.tensor([-1.0, 0.8, 5.0])).tolist() == [0, 1, 3]
        ```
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


class QCFS(Recorded, nn.Module):
    """The quantisation clip-floor-shift (QCFS) activation of Bu et al. (2022), for ANN-to-SNN conversion.

    Train with it in place of ReLU, and ``snn.convert`` then gives a spiking network that needs few time steps.

    ```
    y = λ / L · floor(L · clamp(x / λ, 0, 1) + 1/2)
    ```

    That is λ times the firing rate of an integrate-and-fire neuron over L steps. The gradient passes straight through
    the floor. λ is learnt, so give each layer a module of its own. ``neuron=qcfs`` is the fused form.

    Args:
        threshold: The initial λ, which becomes the neuron's threshold.
        levels: The number of quantisation levels above 0, L.

    Example:
        ```python
        ann = nn.Sequential(nn.Linear(20, 16), nn.BatchNorm1d(16), snn.activations.QCFS(), nn.Linear(16, 10))
        logits = ann(torch.randn(8, 20))  # [8, 10]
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
class TopKTanh(Recorded, nn.Module):
    """``tanh`` with top-k gradient sparsification: the backward pass keeps only the gradients of largest magnitude.

    Of the input's ``n`` gradients, the nearest whole number to ``keep · n`` are kept, and at least one. The others are
    set to 0. Among equal magnitudes, the earliest are kept.

    Args:
        keep: The fraction to keep, where 1 gives plain ``tanh``. It is a buffer that each forward pass reads, so
            ``module.keep.fill_(0.1)`` takes effect.

    Example:
        ```python
        x = torch.randn(8, 10, requires_grad=True)
        snn.activations.TopKTanh(keep=0.25)(x).sum().backward()
        assert x.grad.count_nonzero() == 20
        ```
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
