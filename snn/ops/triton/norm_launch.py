"""Launch a batch norm's Triton kernels, on contiguous tensors. Activations have the shape ``[T, N, C]``."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from snn.ops.batch_norm import BatchNormTerms
from snn.ops.bounds import Bounds
from snn.ops.triton import norm_kernels
from snn.ops.triton.grids import in_two_parts, launch, sizes, tiling
from snn.surrogate import working_dtype

_TABLE_TILE = (64, 32)  # partial sums and channels: tall, since a program goes through all the sums of its channels


class Statistics(NamedTuple):
    """Each has the shape of the norm's weight."""

    mean: Tensor
    inverse: Tensor
    scale: Tensor
    shift: Tensor


class Value(NamedTuple):
    """One of the neuron's, within its bounds."""

    tensor: Tensor
    axes: str
    bounds: Bounds


def moments(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A centre for each step and channel, the sum of the distances from it, and that of their squares."""
    sums = _partial_moments(x)
    distances, squares = sums[1:].unflatten(0, (-1, 2)).sum(0)
    return sums[0], distances, squares


def moments_backward(grad: Tensor, x: Tensor, mean: Tensor, offset: Tensor, slope: Tensor) -> None:
    """Add ``offset + slope * (x - mean)``. Those three are ``[T, C]``, or ``[C]`` for all steps."""
    args = (grad, x, mean, offset, slope, mean.dim() - 1, *sizes(x, grad.shape[0]))
    launch(norm_kernels.moments_backward, *tiling(x), *args)


def normalize(
    x: Tensor, steps: int, norm: BatchNormTerms, values: Sequence[Tensor], bounds: Sequence[float]
) -> tuple[Statistics, list[Tensor]]:
    """The batch's statistics, which the running ones follow, and copies of ``values`` within their pairs of bounds."""
    weight, channels = norm.affine[0], x.shape[2]
    rows = steps if weight.dim() == 2 else 1
    samples = x.shape[1] * steps // rows
    x = x if weight.dim() == 2 else x.view(1, -1, channels)
    sums = _partial_moments(x)
    tables = sums.new_empty(4, *weight.shape).unbind()
    copies = [sums.new_empty(value.shape) for value in values]
    numbers = in_two_parts((x.shape[1], samples / (samples - 1), norm.eps, norm.momentum, *bounds))
    args = (sums, norm.affine, norm.running, tables, tuple(values), tuple(copies), tuple(map(Tensor.numel, values)))
    grid = (rows, -(-channels // _TABLE_TILE[1]))
    launch(norm_kernels.normalize, grid, _TABLE_TILE, *args, *numbers, sums.shape[0] // 2, x.shape[0], channels)
    return Statistics(*tables), copies


def totals(
    partials: Sequence[Tensor], values: Sequence[Value], statistics: Statistics, affine: Sequence[Tensor], samples: int
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...], Tensor]:
    """The gradients of ``values`` and of ``affine``, and the offset and the slope for ``moments_backward``.

    ``partials`` are those of the values, the scale and the shift. Each row of the statistics has ``samples`` behind it.
    """
    mean = statistics.mean
    rows, channels = mean.numel() // mean.shape[-1], mean.shape[-1]
    tensors = tuple([value.tensor for value in values])
    grads, grad_affine = tuple(map(torch.empty_like, tensors)), tuple(map(torch.empty_like, affine))
    slopes = mean.new_empty(2, *mean.shape)
    steps = tuple([value.tensor.shape[0] if "T" in value.axes else 1 for value in values])
    widths = tuple([channels if "C" in value.axes else 1 for value in values])
    numbers = in_two_parts([samples, *[bound for value in values for bound in value.bounds]])
    strides, grid = (
        tuple([partial.stride(0) for partial in partials]),
        (max((rows, *steps)), -(-channels // _TABLE_TILE[1])),
    )
    args = (
        mean,
        tuple(partials),
        strides,
        statistics[1:3],
        grad_affine,
        slopes.unbind(),
        tensors,
        grads,
        steps,
        widths,
    )
    launch(norm_kernels.totals, grid, _TABLE_TILE, *args, *numbers, partials[0].shape[0], rows, channels)
    return grads, grad_affine, slopes


def _partial_moments(x: Tensor) -> Tensor:
    (grid, tile), (steps, rows, channels) = tiling(x, sums=True), x.shape
    sums = x.new_empty(1 + 2 * grid[0], steps, channels, dtype=working_dtype(x))
    launch(norm_kernels.moments, (*grid, steps), tile, x, sums, rows * channels, rows, channels)
    return sums
