"""Launch the Triton kernels on contiguous tensors of shape ``[T, N, C]``. ``fused`` describes the arguments."""

import math
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from snn.ops.codegen.specialize import specialize

_TILE = 512  # elements: 4 a thread, which leaves backward room in the registers
_CHANNELS = 64  # at most, in a tile
_PROGRAMS = 1024  # for a kernel that sums; fixed, so that the order of a sum does not depend on the card


def moments(x: Tensor, centre: Tensor) -> tuple[Tensor, Tensor]:
    grid = (*_summing_grid(x), len(x))
    sums, squares = centre.new_empty(2, grid[0], *centre.shape)
    _launch("moments", grid, x, centre, sums, squares, x[0].numel(), *x.shape[1:])
    return sums.sum(0), squares.sum(0)


def moments_backward(grad: Tensor, x: Tensor, mean: Tensor, offset: Tensor, slope: Tensor) -> None:
    _launch("moments_backward", _grid(x), grad, x, mean, offset, slope, *_sizes(x, len(grad)))


def lif(inputs: tuple[Tensor, ...], reset: str, width: int, spikes: Tensor, final: Tensor) -> None:
    x, *_, leak, _initial = inputs
    constants = (width > 0, final.numel() > 0, reset, leak.dim() > 0)
    _launch("lif", _grid(x), *inputs, spikes, final, *_sizes(x, len(spikes)), width, *constants)


def lif_backward(
    inputs: tuple[Tensor, ...],
    reset: str,
    width: int,
    detach_reset: bool,
    relative: bool,
    derivative: str,
    numbers: list[float],
    grads: tuple[Tensor, ...],
) -> list[Tensor]:
    x, scale, *_, leak, initial = inputs
    grid = _summing_grid(x)
    sums = [*scale.new_zeros(2, grid[0], *scale.shape), *scale.new_empty(2, grid[0], scale.shape[1])]
    scratch = scale.new_empty(*grid, len(scale), _TILE)
    heads = tuple(float(np.float32(number)) for number in numbers)
    tails = tuple(number - head if math.isfinite(head) else 0.0 for number, head in zip(numbers, heads, strict=True))
    static = len(grads[2]) < len(scale)
    constants = (width > 0, initial.numel() > 0, reset, detach_reset, relative, static, leak.dim() > 0)
    args = (*inputs, *grads, *sums, scratch, heads, tails, *_sizes(x, len(scale)), width, *constants)
    _launch("lif_backward", grid, *args, derivative=derivative)
    return [partial.sum(0) for partial in sums]


def pack(planes: Tensor, window: int, bits: int) -> Tensor:
    packed = planes.new_empty(planes.shape[1], dtype=torch.uint8)
    _launch("pack", (triton.cdiv(len(packed), _TILE),), planes[..., None], packed, len(packed), window, bits)
    return packed


def unpack(packed: Tensor, window: int, bits: int, dtype: torch.dtype) -> Tensor:
    planes = packed.new_empty(8 // bits, len(packed), dtype=dtype)
    _launch("unpack", (triton.cdiv(len(packed), _TILE),), planes[..., None], packed, len(packed), window, bits)
    return planes


def _tile_shape(x: Tensor) -> tuple[int, int]:
    channels = min(_CHANNELS, triton.next_power_of_2(x.shape[2]))
    return _TILE // channels, channels


def _grid(x: Tensor) -> tuple[int, int]:
    rows, channels = _tile_shape(x)
    return triton.cdiv(x.shape[1], rows), triton.cdiv(x.shape[2], channels)


def _summing_grid(x: Tensor) -> tuple[int, int]:
    rows, columns = _grid(x)
    return min(rows, max(1, _PROGRAMS // columns)), columns


def _sizes(x: Tensor, steps: int) -> tuple[int, ...]:
    step = x[0].numel()
    return step if len(x) > 1 else 0, step, steps, *x.shape[1:]


def _launch(name: str, grid: tuple[int, ...], *args: Any, derivative: str = "") -> None:
    kernel = getattr(specialize("triton", derivative), name)
    # Left to guess a limit, NVIDIA's assembler spills a register or two to reach a round number.
    options = {} if torch.version.hip else {"maxnreg": 255}
    with torch.cuda.device_of(args[0]):
        # Without fused multiply-adds the charge is the reference's, and backward recomputes the same spikes.
        kernel[grid](*args, *_tile_shape(args[0]), num_warps=4, enable_fp_fusion=False, **options)
