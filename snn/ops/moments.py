"""A norm's statistics on each back end, with their gradient.

What the compiler traces outside Dynamo, as it does a gradient, must not call ``len`` on a tensor, which fixes its
length.
"""

from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from snn.ops import reference
from snn.ops.rows import from_rows, kernels, needs_plain_gradient, stored, to_rows
from snn.surrogate import working_dtype


def moments(x: Tensor, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    """The ``x`` to go on with, and its mean and biased variance for each step and channel.

    Only a neuron may use the returned ``x``: the statistics' gradient is added in place to the one that it sends back.
    """
    if backend == "reference":
        x = x.to(working_dtype(x))
        return x, *reference.moments(x)
    rows = to_rows(x, x.shape[2], backend)
    if torch.compiler.is_compiling():  # The compiler fuses that addition by itself.
        mean, var = _moments(rows, backend)
    else:
        rows, mean, var = _MomentsInPlace.apply(rows, backend)
    return from_rows(rows, x.shape), mean, var


@custom_op("snn::moments", mutates_args=())
def _moments(x: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    dtype, (centre, sums, squares) = working_dtype(x), kernels(backend).moments(stored(x))
    offset = sums / x.shape[1]
    mean, var = centre + offset, (squares / x.shape[1] - offset * offset).clamp_min(0)
    return mean.to(dtype).expand(len(x), -1).contiguous(), var.to(dtype).expand(len(x), -1).contiguous()


@_moments.register_fake
def _(x: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    mean = x.new_empty(x.shape[0], x.shape[2], dtype=working_dtype(x))
    return mean, torch.empty_like(mean)


def _save_moments(ctx: Any, inputs: tuple[Tensor, str], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], output[0])


def _moments_gradient(ctx: Any, grad_mean: Tensor, grad_var: Tensor) -> tuple[Tensor, None]:
    x, mean = ctx.saved_tensors
    return ((grad_mean[:, None] + 2 * grad_var[:, None] * (x - mean[:, None])) / x.shape[1]).to(x.dtype), None


_moments.register_autograd(_moments_gradient, setup_context=_save_moments)


class _MomentsInPlace(torch.autograd.Function):
    """Hands ``x`` through, so that both of its gradients meet here in one pass and one buffer."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, backend: str) -> tuple[Tensor, Tensor, Tensor]:
        mean, var = _moments(x, backend)
        ctx.save_for_backward(x, mean)
        ctx.backend = backend
        return x.view_as(x), mean, var

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_mean: Tensor, grad_var: Tensor) -> tuple[Tensor, None]:
        if needs_plain_gradient(grad, grad_mean, grad_var):
            return grad + _moments_gradient(ctx, grad_mean, grad_var)[0], None
        x, mean = ctx.saved_tensors
        offset, slope = grad_mean / x.shape[1], grad_var * (2 / x.shape[1])
        if grad.stride(0) == x.stride(0) == 0:  # the fusion for a static input
            grad, mean, offset, slope = grad[:1], mean[:1], offset.mean(0, True), slope.mean(0, True)
        grad = grad.contiguous()
        _add_moments_gradient(grad, x, mean, offset, slope, ctx.backend)
        return grad.expand(x.shape), None


@custom_op("snn::add_moments_gradient", mutates_args=["grad"])
def _add_moments_gradient(grad: Tensor, x: Tensor, mean: Tensor, offset: Tensor, slope: Tensor, backend: str) -> None:
    kernels(backend).moments_backward(grad, stored(x), mean, offset.contiguous(), slope.contiguous())
