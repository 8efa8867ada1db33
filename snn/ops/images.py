"""What lies between convolutions on the CPU, each in one pass over images ``[N, C, H, W]`` of either layout."""

import functools
import importlib.util
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from snn.hardware import allocate
from snn.ops.rows import needs_plain_gradient
from snn.surrogate import working_dtype


def has_kernels(x: Tensor) -> bool:
    stored = x.dtype in (torch.float32, torch.bfloat16, torch.float64) and x.layout == torch.strided
    return type(x) is Tensor and x.is_cpu and x.dim() == 4 and stored and _has_compiler()


@functools.cache
def _has_compiler() -> bool:
    return importlib.util.find_spec("llvmlite") is not None


def in_planes(x: Tensor) -> bool:
    """Whether PyTorch's layers answer ``x`` with a contiguous tensor, and not with a channels-last one."""
    return x.stride(1) != 1 or x.is_contiguous()


def rescale(x: Tensor, scale: Tensor | None, shift: Tensor | None, *, planes: bool) -> Tensor:
    """``x · scale + shift`` with values for each channel: contiguous if ``planes``, and otherwise channels-last."""
    if scale is None and shift is None and in_planes(x) == planes:
        return x
    from_planes = in_planes(x) and not planes and scale is None
    y = _Rescale.apply((x if from_planes else x.movedim(1, -1)).contiguous(), scale, shift, (from_planes, planes))
    return y if planes else y.movedim(-1, 1)


class _Rescale(torch.autograd.Function):
    """On contiguous tensors, with the axes in the order of the memory. With a scale, ``x`` is channels-last."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor | None, shift: Tensor | None, planes: tuple[bool, bool]) -> Tensor:
        from snn.ops.cpu import images

        ones = x.new_ones(x.shape[1 if planes[0] else 3], dtype=working_dtype(x))
        scale, ctx.planes = ones if scale is None else scale, planes
        ctx.save_for_backward(scale, *[x] * ctx.needs_input_grad[1])
        return images.rescale(x, (scale, 0 * ones if shift is None else shift), planes, None)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        from snn.ops.cpu import images

        (scale, *x), needs = ctx.saved_tensors, ctx.needs_input_grad
        if needs_plain_gradient(grad):
            pixels = (grad.movedim(1, -1) if ctx.planes[1] else grad).to(scale.dtype)
            grad_x, sums = pixels * scale, [terms.sum((0, 1, 2)) for terms in (pixels, *(pixels * own for own in x))]
            grad_x = (grad_x.movedim(-1, 1) if ctx.planes[0] else grad_x).to(grad.dtype)
        else:
            affine, others = (scale, torch.zeros_like(scale)), x if needs[1] or needs[2] else None
            grad_x, totals = images.rescale(grad.contiguous(), affine, ctx.planes[::-1], others)
            sums = list(totals)
        return grad_x, sums[1] if needs[1] else None, sums[0] if needs[2] else None, None


def max_pool(x: Tensor) -> Tensor:
    """Of size 2, also on lines. Backward keeps a byte for each window, where PyTorch's keeps eight and the input."""
    if x.dim() == 3:
        return max_pool(x[:, :, None]).squeeze(2)
    if in_planes(x):
        return _MaxPool.apply(x.contiguous(), True)
    return _MaxPool.apply(x.movedim(1, -1).contiguous(), False).movedim(-1, 1)


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, planes: bool) -> Tensor:
        from snn.ops.cpu import images

        ctx.shape, ctx.planes, ctx.axes = x.shape, planes, (2, 3) if planes else (1, 2)
        pooled = allocate(x, [max(size // 2, 1) if axis in ctx.axes else size for axis, size in enumerate(x.shape)])
        ctx.save_for_backward(chosen := torch.empty_like(pooled, dtype=torch.uint8))
        images.max_pool(x, pooled, chosen, planes, backward=False)
        return pooled

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        from snn.ops.cpu import images

        (chosen,), (height, width) = ctx.saved_tensors, (ctx.shape[axis] for axis in ctx.axes)
        below, beside = height % 2 if height > 1 else -1, width % 2  # A line has no lower corners.
        if needs_plain_gradient(grad):
            grad, chosen = (tensor if ctx.planes else tensor.movedim(-1, 1) for tensor in (grad, chosen))
            corners = torch.stack([grad.where(chosen == place, 0) for place in range(4)], 2)
            spread = functional.pixel_shuffle(corners.reshape(len(grad), -1, *grad.shape[2:]), 2)
            spread = functional.pad(spread, (0, beside, 0, below))
            return spread if ctx.planes else spread.movedim(1, -1), None
        spread = allocate(grad, ctx.shape)
        images.max_pool(spread.zero_() if below > 0 or beside else spread, grad.contiguous(), chosen, ctx.planes, True)
        return spread, None
