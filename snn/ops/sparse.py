"""Linear synapses that skip the zeros of their input on the CPU, forward and for the weights' gradient."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from snn.hardware import allocate
from snn.ops.backend import is_eager, needs_plain_operations
from snn.ops.images import has_kernels, rescale
from snn.ops.rows import needs_plain_gradient
from snn.private import function_modes

_LEAST = 1 << 25  # products of one tap, from which a look at the input costs next to nothing
_NARROWEST = 64  # outputs. The kernel computes them in groups of up to so many.
_SAMPLES = 1024


def skipping_wins(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """It goes by shapes and a fixed sample of the values, never by a timing, so that a seed still fixes a run."""
    if not is_eager(x) or not x.is_cpu or min(x.dim(), weight.dim()) < 2:
        return False
    if x.numel() * weight.shape[-2] < _LEAST or weight.shape[-2] < _NARROWEST or function_modes():
        return False
    if torch.is_autocast_enabled("cpu") or x.dtype not in (torch.float32, torch.float64):
        return False
    (outputs, inputs), own = weight.shape[-2:], [x, weight] if bias is None else [x, weight, bias]
    if not all(type(t) in (Tensor, nn.Parameter) and t.layout == torch.strided and t.is_cpu for t in own):
        return False
    if any(t.dtype != x.dtype for t in own) or x.shape[-1] != inputs or (bias is not None and bias.shape != (outputs,)):
        return False
    # As shares of the dense product's time: passes over the input and output, what one thread does alone (arranging
    # the weights, and the calls), and adding every row.
    alone = (128 * inputs + _LEAST / 2 / outputs) / x.numel()
    fixed = 0.05 + 24 / outputs + 16 / inputs + alone * torch.get_num_threads()
    full = 4 * math.ceil(outputs / _NARROWEST) * _NARROWEST / outputs
    most = 1.3 if torch.backends.cpu.get_cpu_capability() == "AVX2" else 0.9  # The shares are those under AVX-512.
    if fixed >= most or not x.is_contiguous() or not has_kernels(flat := x.detach().view(1, 1, 1, -1)):
        return False
    stride = max(1, x.numel() // _SAMPLES)
    while math.gcd(stride, x.numel()) > 1:  # It must not keep to some of the channels or samples.
        stride += 1
    sample = flat[..., ::stride]
    return fixed + full * int(sample.count_nonzero()) / sample.numel() < most


def sparse_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``linear``, or a channels-last convolution of 1 x 1, where ``skipping_wins``."""
    if weight.dim() == 4:
        return sparse_linear(x.movedim(1, -1), weight.flatten(1), bias).movedim(-1, 1)
    return _Product.apply(x, weight[None], bias)


def sparse_causal(x: Tensor, kernel: Tensor) -> Tensor:
    """``convolve_causal``, where ``skipping_wins`` and ``x`` needs no gradient."""
    return _Product.apply(x, kernel, None)


def _delayed(x: Tensor, taps: int) -> list[Tensor]:
    """The rows that each tap weighs."""
    return [x[taps - 1 - tap : len(x) - tap].view(-1, x.shape[-1]) for tap in range(taps)]


def _transposed(matrices: Tensor) -> Tensor:
    """A contiguous ``.mT``, several times as fast as PyTorch's."""
    return rescale(matrices.contiguous()[..., None], None, None, planes=False)[..., 0].mT.contiguous()


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
        from snn.ops.cpu.sparse import multiply

        (taps, outputs, _), needs = kernel.shape, ctx.needs_input_grad
        ctx.save_for_backward(x if needs[1] else None, kernel if needs[0] else None)  # as PyTorch's own
        ctx.taps, y = taps, allocate(x, (len(x) - taps + 1, *x.shape[1:-1], outputs))
        start, out = x.new_zeros(outputs) if bias is None else bias.contiguous(), y.view(-1, outputs)
        for tap, (rows, weight) in enumerate(zip(_delayed(x, taps), _transposed(kernel), strict=True)):
            multiply(rows, weight, out if tap else start, out, transposed=False)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        from snn.ops.cpu.sparse import multiply

        (x, kernel), taps, grad_x, grad_kernel = ctx.saved_tensors, ctx.taps, None, None
        rows = grad.reshape(-1, grad.shape[-1]).contiguous()
        if x is not None and (needs_plain_gradient(grad) or needs_plain_operations(grad)):
            grad_kernel = torch.stack([rows.T @ delayed for delayed in _delayed(x, taps)])
        elif x is not None:
            sums, zeros = x.new_empty(taps, x.shape[-1], rows.shape[1]), x.new_zeros(rows.shape[1])
            for delayed, out in zip(_delayed(x, taps), sums, strict=True):
                multiply(delayed, rows, zeros, out, transposed=True)
            grad_kernel = _transposed(sums)
        del x  # If it was unpacked for this, it is gone before its gradient takes as much again.
        if kernel is not None:
            grad_x = (rows @ kernel[0]).view(*grad.shape[:-1], -1)
        return grad_x, grad_kernel, rows.sum(0) if ctx.needs_input_grad[2] else None
