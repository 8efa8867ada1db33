"""What the kernels' operators share: the plan of a call, activations in rows ``[T, N, C]``, and a norm's statistics.

What the compiler traces outside Dynamo, as it does a gradient, must not call ``len`` on a tensor, which fixes its
length.
"""

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from snn.ops import reference
from snn.ops.codegen.tracing import Traced
from snn.ops.reference import Affine, BatchNormTerms, batch_coefficients, fold_statistics, replayed
from snn.private import is_batched, never_compiled
from snn.surrogate import working_dtype

_LEAST_PIXELS = 9


class Plan(NamedTuple):
    backend: str = "reference"
    traced: Traced = Traced()
    pool: str = ""
    """The pool of the spikes, with a size and a stride of 2: a name such as ``max_pool2d`` or ``avg_pool1d``."""
    static: bool = False
    """The input is one step, expanded. Give every step the mean of their gradients, as their sum is all that counts."""
    unpooled: list[Callable[[], Tensor]] | None = None
    """If given, the call adds a function that computes its spikes again without the pool, for a hook to count."""
    detached: bool = False
    """Whether the feedback passes a gradient only to its weights, and none to the spikes."""

    @property
    def window(self) -> int:
        """The number of spikes of which each value of the output is the mean."""
        return {"avg_pool2d": 4, "avg_pool1d": 2}.get(self.pool, 1)

    def pooled(self, shape: Sequence[int]) -> tuple[list[int], Sequence[int]]:
        """For an input of this shape, the kernels' ``pool`` and the shape of the output."""
        if not self.pool:
            return [], shape
        pool = [int(self.pool.startswith("max")), shape[3] if len(shape) == 5 else 1, shape[-1]]
        return pool, (*shape[:3], *[size // 2 for size in shape[3:]])

    def apply_pool(self, spikes: Tensor) -> Tensor:
        """To one step, in plain PyTorch."""
        return getattr(functional, self.pool)(spikes, 2) if self.pool else spikes


class Windows(NamedTuple):
    """A ``pool`` of the kernels: whether it takes the largest, and the height (1 for a line) and width of an image.

    The windows cover the images. Those that hang over an odd edge have neurons, but give no output.
    """

    largest: int = 0
    height: int = 1
    width: int = 1

    @property
    def group(self) -> int:
        """The rows in each."""
        return (2 if self.height > 1 else 1) * (2 if self.width > 1 else 1)

    def count(self, rows: int) -> int:
        return rows // (self.height * self.width) * ((self.height + 1) // 2) * ((self.width + 1) // 2)

    def outputs(self, rows: int) -> int:
        down, across = self.height // 2 if self.height > 1 else 1, self.width // 2 if self.width > 1 else 1
        return rows // (self.height * self.width) * down * across


def operator(name: str, mutates: Sequence[str] = ()) -> Callable[[Callable[..., Any]], Any]:
    """As ``torch.library.custom_op``, whose operators import Dynamo at their first call."""

    def define(function: Callable[..., Any]) -> Any:
        schema = torch.library.infer_schema(function, mutates_args=mutates)
        torch.library.define(f"snn::{name}", schema, tags=[torch.Tag.pt2_compliant_tag])
        torch.library.impl(f"snn::{name}", "default", never_compiled(function))
        return getattr(torch.ops.snn, name).default

    return define


@functools.cache
def kernels(backend: str) -> ModuleType:
    """Imported on first use: LLVM and Triton are slow to load, and a machine may have only one."""
    return importlib.import_module(f"snn.ops.{backend}.launch")


def is_planar(x: Tensor, backend: str) -> bool:
    """Whether the kernels take contiguous images or lines as they lie. Few pixels would not fill the CPU's vectors."""
    if backend != "cpu" or x.dim() < 4 or x.shape[2] == 1 or x.stride(-1) != 1:
        return False
    return math.prod(x.shape[3:]) >= _LEAST_PIXELS and x[0].is_contiguous()


def to_rows(x: Tensor, channels: int, backend: str, planar: bool = False) -> Tensor:
    """``[T, N, C]``, or if ``planar`` ``[T, B, C, P]``."""
    if x.dtype == torch.float16 and backend == "cpu":  # The CPU's kernels have no float16.
        x = x.float()
    rows = x.flatten(3) if planar else (x if channels == 1 else x.movedim(2, -1)).reshape(x.shape[0], -1, channels)
    return rows if rows.stride(0) == 0 else rows.contiguous()


def from_rows(rows: Tensor, shape: Sequence[int]) -> Tensor:
    if rows.shape[2] == 1 or rows.dim() == 4:
        return rows.view(shape)
    return rows.view(*shape[:2], *shape[3:], -1).movedim(-1, 2)


def stored(x: Tensor) -> Tensor:
    """What the kernels read: of an input that is the same at every step, one slice."""
    return (x[:1] if x.stride(0) == 0 else x).contiguous()


def needs_plain_gradient(*grads: Tensor) -> bool:
    """In backward: whether it is to be differentiated in turn, or runs on a batch of gradients. No kernel can."""
    if torch.compiler.is_compiling():
        return False
    return any(map(is_batched, grads)) or torch.is_grad_enabled()


def moments(x: Tensor, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    """The ``x`` to go on with, and its mean and biased variance for each step and channel.

    Only a neuron may use the returned ``x``: the statistics' gradient is added in place to the one that it sends back.
    """
    if backend == "reference":
        x = x.to(working_dtype(x))
        return x, *reference.moments(x)
    rows = to_rows(x, x.shape[2], backend, is_planar(x, backend))
    if torch.compiler.is_compiling():  # The compiler fuses that addition by itself.
        mean, var = _moments(rows, backend)
    else:
        rows, mean, var = _MomentsInPlace.apply(rows, backend)
    return from_rows(rows, x.shape), mean, var


def _count(rows: Tensor) -> int:
    """The values of one step and channel."""
    return rows.shape[1] * rows.shape[3] if rows.dim() == 4 else rows.shape[1]


def _mean_and_variance(rows: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    """Of each step that is stored, with no gradient."""
    (centre, sums, squares), dtype, count = kernels(backend).moments(stored(rows)), working_dtype(rows), _count(rows)
    var = squares.addcmul(sums, sums, value=-1 / count).clamp_min_(0) / count
    return centre.add(sums, alpha=1 / count).to(dtype), var.to(dtype)


@operator("moments")
def _moments(x: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    mean, var = (table.expand(len(x), -1).contiguous() for table in _mean_and_variance(x, backend))
    return mean, var


@torch.library.register_fake(_moments)
def _(x: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    mean = x.new_empty(x.shape[0], x.shape[2], dtype=working_dtype(x))
    return mean, torch.empty_like(mean)


def _save_moments(ctx: Any, inputs: tuple[Tensor, str], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], output[0])


def _moments_gradient(ctx: Any, grad_mean: Tensor, grad_var: Tensor) -> tuple[Tensor, None]:
    x, mean = ctx.saved_tensors
    mean, grad_mean, grad_var = (
        t[:, None, :, None] if x.dim() == 4 else t[:, None] for t in (mean, grad_mean, grad_var)
    )
    return ((grad_mean + 2 * grad_var * (x - mean)) / _count(x)).to(x.dtype), None


torch.library.register_autograd(_moments, _moments_gradient, setup_context=_save_moments)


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
        return add_moments_gradient(grad, x, mean, grad_mean / _count(x), grad_var * (2 / _count(x)), ctx.backend), None


def add_moments_gradient(grad: Tensor, x: Tensor, mean: Tensor, offset: Tensor, slope: Tensor, backend: str) -> Tensor:
    """``grad + offset + slope * (x - mean)``, in the place of ``grad``."""
    if grad.stride(0) == x.stride(0) == 0:  # the fusion for a static input
        grad, (mean, offset, slope) = grad[:1], (t.mean(0) if t.dim() == 2 else t for t in (mean, offset, slope))
    grad = grad.contiguous()
    _add_moments_gradient(grad, x, mean, offset, slope, backend)
    return grad.expand(x.shape)


def standardized(x: Tensor, norm: BatchNormTerms, backend: str, repeats: int = 1) -> tuple[Tensor, Affine]:
    """As ``moments``, but with a batch norm's scale and shift, in one node. ``x`` stands for ``repeats`` of itself."""
    rows = to_rows(x, x.shape[2], backend, is_planar(x, backend))
    rows, scale, shift = _Standardized.apply(norm, backend, repeats, rows, *norm.affine)
    return from_rows(rows, x.shape), (scale, shift)


class _Standardized(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, norm: BatchNormTerms, backend: str, repeats: int, rows: Tensor, *affine: Tensor) -> Any:
        shape, steps, samples = affine[0].shape, rows.shape[0], rows.numel() * repeats // affine[0].numel()
        x = rows if len(shape) == 2 else stored(rows).view(1, -1, *rows.shape[2:])
        mean, var = (t.expand(shape) if len(shape) == 2 else t.view(shape) for t in _mean_and_variance(x, backend))
        inverse = var.add(norm.eps).rsqrt_()
        scale, shift = fold_statistics(affine, mean, inverse)
        batch = mean if norm.offset is None else mean + norm.offset, var * (samples / (samples - 1))
        for running, new in zip(norm.running, batch, strict=True):
            old = running.data[: shape[0]]  # PyTorch's own update leaves their versions too, which its backward checks.
            old.lerp_(new, norm.momentum) if old.dtype == new.dtype else old.copy_(old.to(new).lerp(new, norm.momentum))
        ctx.save_for_backward(rows, *affine)
        ctx.eps, ctx.backend, ctx.tables = norm.eps, backend, (mean, inverse, scale)
        return rows.view_as(rows), scale.expand(steps, -1), shift.expand(steps, -1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (rows, *affine), needs, (mean, inverse, scale) = ctx.saved_tensors, ctx.needs_input_grad[3:], ctx.tables
        if needs_plain_gradient(*grads):
            plain = replayed(lambda x, *own: (x, *batch_coefficients(x, own, ctx.eps)), (rows, *affine), needs, grads)
            return None, None, None, *plain
        grad, grad_scale, grad_bias = grads if mean.dim() == 2 else (grads[0], grads[1].sum(0), grads[2].sum(0))
        grad_weight = grad_scale.addcmul(mean, grad_bias, value=-1) * inverse
        if needs[0]:
            share = scale * (-mean.numel() / rows.numel())
            grad = add_moments_gradient(grad, rows, mean, share * grad_bias, share * inverse * grad_weight, ctx.backend)
        return None, None, None, grad, *(grad_weight, grad_bias)[: len(affine)]


@operator("add_moments_gradient", mutates=["grad"])
def _add_moments_gradient(grad: Tensor, x: Tensor, mean: Tensor, offset: Tensor, slope: Tensor, backend: str) -> None:
    kernels(backend).moments_backward(grad, stored(x), mean.contiguous(), offset.contiguous(), slope.contiguous())


torch.library.register_fake(_add_moments_gradient, lambda *_: None)
