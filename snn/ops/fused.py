"""The fused norm and neuron, as ``torch.library`` operators with their gradients.

The operators take activations as rows ``[T, N, C]``, and the rest in the working type: ``scale`` and ``shift``
``[T, C]``, ``threshold`` ``[C]``, ``leak`` ``[]`` or ``[C]``, and a membrane ``[N, C]``, or ``[0, C]`` to start from
rest and return none. A ``width`` other than 0 is that of the images in the rows, and asks for their 2 x 2 pool.
Backward keeps only these inputs, and recomputes the membranes.

No operator takes or returns a list of tensors, since PyTorch could then not loop it over batched gradients. What the
compiler traces outside Dynamo, as it does a gradient, must not call ``len`` on a tensor, which fixes its length.
"""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from snn.errors import InputError
from snn.ops.memory import allocate
from snn.ops.rule import Fusion, Rule
from snn.surrogate import working_dtype


def moments(x: Tensor, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    """``x`` again, with the mean and variance of ``reference.moments``.

    Only ``lif`` may use the returned ``x``: the statistics' gradient is added in place to the one that it sends back.
    """
    rows = _to_rows(x, x.shape[2], backend)
    if torch.compiler.is_compiling():  # The compiler fuses that addition by itself.
        mean, var = _moments(rows, backend)
    else:
        rows, mean, var = _MomentsInPlace.apply(rows, backend)
    return _from_rows(rows, x.shape), mean, var


def lif(
    x: Tensor,
    affine: tuple[Tensor, Tensor] | None,
    threshold: Tensor,
    leak: Tensor,
    membrane: Tensor | None,
    rule: Rule,
    backend: str,
    fusion: Fusion,
) -> tuple[Tensor, Tensor | None]:
    """As ``reference.lif``: the spikes, and the last membrane if a first one was given."""
    if leak.dim() > 1:
        raise InputError(
            f"leak has the shape {list(leak.shape)}, but the kernels take one value, or a vector along the channels. "
            "Give one of those, or use backend=reference."
        )
    alike = affine is None and threshold.dim() == leak.dim() == 0  # Then a contiguous input need not go channels-last.
    channels = 1 if x.dim() == 2 or (alike and x[0].is_contiguous()) else x.shape[2]
    rows = _to_rows(x, channels, backend)
    scale, shift = affine or (leak.new_ones(len(x), channels), leak.new_zeros(len(x), channels))
    initial = leak.new_empty(0, channels) if membrane is None else _to_rows(membrane[None], channels, backend)[0]
    leak = leak.expand(channels) if leak.dim() else leak
    width, shape = (x.shape[4], (*x.shape[:3], x.shape[3] // 2, x.shape[4] // 2)) if fusion.pool else (0, x.shape)
    spikes, final = _lif(
        rows, scale, shift, threshold.expand(channels), leak, initial, backend, fusion.static, rule.reset, width,
        rule.detach_reset, rule.relative, rule.derivative.source, list(rule.derivative.numbers),
    )  # fmt: skip
    return _from_rows(spikes, shape), None if membrane is None else _from_rows(final[None], (1, *membrane.shape))[0]


def _to_rows(x: Tensor, channels: int, backend: str) -> Tensor:
    if x.dtype == torch.float16 and backend == "cpu":  # Numba has no float16.
        x = x.float()
    rows = (x if channels == 1 else x.movedim(2, -1)).reshape(len(x), -1, channels)
    return rows if rows.stride(0) == 0 else rows.contiguous()


def _from_rows(rows: Tensor, shape: Sequence[int]) -> Tensor:
    if rows.shape[2] == 1:
        return rows.view(shape)
    return rows.view(*shape[:2], *shape[3:], -1).movedim(-1, 2)


def _stored(x: Tensor) -> Tensor:
    """What the kernels read: of an input that is the same at every step, one slice."""
    return (x[:1] if x.stride(0) == 0 else x).contiguous()


def kernels(backend: str) -> ModuleType:
    """Imported on first use: Numba and Triton are slow to load, and a machine may have only one."""
    if backend == "cpu":
        from snn.ops.cpu import launch as cpu

        return cpu
    from snn.ops.triton import launch as triton

    return triton


@custom_op("snn::moments", mutates_args=())
def _moments(x: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    stored, dtype = _stored(x), working_dtype(x)
    # Sums of distances from a value near the mean lose no digits when the mean is large.
    centre = stored[:, :: max(1, x.shape[1] // 13)].to(dtype).mean(1)
    sums, squares = kernels(backend).moments(stored, centre)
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
        if any(map(_is_batched, (grad, grad_mean, grad_var))):  # PyTorch cannot loop an operator that works in place.
            return grad + _moments_gradient(ctx, grad_mean, grad_var)[0], None
        x, mean = ctx.saved_tensors
        offset, slope = grad_mean / x.shape[1], grad_var * (2 / x.shape[1])
        if grad.stride(0) == x.stride(0) == 0:  # the fusion for a static input
            grad, mean, offset, slope = grad[:1], mean[:1], offset.mean(0, True), slope.mean(0, True)
        grad = grad.contiguous()
        _add_moments_gradient(grad, x, mean, offset, slope, ctx.backend)
        return grad.expand(x.shape), None


def _is_batched(grad: Tensor) -> bool:
    """By ``is_grads_batched=True`` or by ``torch.func.vmap``, which each have a kind of tensor of their own."""
    return torch._C._functorch.is_legacy_batchedtensor(grad) or torch._C._functorch.is_batchedtensor(grad)


@custom_op("snn::add_moments_gradient", mutates_args=["grad"])
def _add_moments_gradient(grad: Tensor, x: Tensor, mean: Tensor, offset: Tensor, slope: Tensor, backend: str) -> None:
    kernels(backend).moments_backward(grad, _stored(x), mean, offset.contiguous(), slope.contiguous())


def _dense(x: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
    return _stored(x), *(tensor.contiguous() for tensor in others)


def _spikes_shape(x: Tensor, width: int) -> tuple[int, int, int]:
    return x.shape[0], x.shape[1] // 4 if width else x.shape[1], x.shape[2]


@custom_op("snn::lif", mutates_args=())
def _lif(
    x: Tensor, scale: Tensor, shift: Tensor, threshold: Tensor, leak: Tensor, initial: Tensor,
    backend: str, static: bool, reset: str, width: int,
    detach_reset: bool, relative: bool, derivative: str, numbers: list[float],
) -> tuple[Tensor, Tensor]:  # fmt: skip
    spikes, final = allocate(x, _spikes_shape(x, width)), initial.new_empty(initial.shape)
    kernels(backend).lif(_dense(x, scale, shift, threshold, leak, initial), reset, width, spikes, final)
    return spikes, final


@_lif.register_fake
def _(x: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    initial, width = args[4], args[8]
    return x.new_empty(_spikes_shape(x, width)), initial.new_empty(initial.shape)


@custom_op("snn::lif_backward", mutates_args=())
def _lif_backward(
    grad_spikes: Tensor, grad_final: Tensor,
    x: Tensor, scale: Tensor, shift: Tensor, threshold: Tensor, leak: Tensor, initial: Tensor,
    backend: str, static: bool, reset: str, width: int,
    detach_reset: bool, relative: bool, derivative: str, numbers: list[float],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    inputs = _dense(x, scale, shift, threshold, leak, initial)
    grad_x, grad_initial = allocate(x, (x[:1] if static else x).shape), grad_final.new_empty(grad_final.shape)
    grads = (grad_spikes.contiguous(), grad_final.contiguous(), grad_x, grad_initial)
    settings = (reset, width, detach_reset, relative, derivative, numbers)
    grad_scale, grad_shift, grad_threshold, grad_leak = kernels(backend).lif_backward(inputs, *settings, grads)
    return grad_x, grad_scale, grad_shift, grad_threshold, grad_leak if leak.dim() else grad_leak.sum(), grad_initial


@_lif_backward.register_fake
def _(grad_spikes: Tensor, grad_final: Tensor, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    others, static = args[:5], args[6]
    return tuple(tensor.new_empty(tensor.shape) for tensor in (x[:1] if static else x, *others))


def _second_gradient(ctx: Any, *grads: Any) -> None:
    raise InputError("The fused kernels give no gradient of a gradient. Use backend=reference.")


_lif_backward.register_autograd(_second_gradient)


def _save_lif(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:6])
    ctx.settings = inputs[6:]


def _lif_gradient(ctx: Any, grad_spikes: Tensor, grad_final: Tensor) -> tuple[Tensor | None, ...]:
    grad_x, *grads = _lif_backward(grad_spikes, grad_final, *ctx.saved_tensors, *ctx.settings)
    return grad_x.expand(grad_spikes.shape[0], -1, -1), *grads, *(None for _ in ctx.settings)


_lif.register_autograd(_lif_gradient, setup_context=_save_lif)
