"""Launch the Triton kernels on contiguous tensors of shape ``[T, N, C]``. ``snn.ops.scan`` describes the arguments."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from snn.ops.codegen.program import parse
from snn.ops.codegen.segments import segments
from snn.ops.codegen.specialize import specialize
from snn.ops.triton.printing import source, summed

Shape = tuple[int, int]

_TILE = 512  # elements: 4 a thread, which leaves backward room in the registers
_CHANNELS = 64  # at most, in a tile
_THREADS = 128
_PROGRAMS = 1024  # for a kernel that sums; fixed, so that the order of a sum does not depend on the card


def moments(x: Tensor, centre: Tensor) -> tuple[Tensor, Tensor]:
    tile = _tile_shape(x)
    grid = (*_summing_grid(x, tile), len(x))
    sums, squares = centre.new_empty(2, grid[0], *centre.shape)
    _launch("moments", grid, tile, x, centre, sums, squares, x[0].numel(), *x.shape[1:])
    return sums.sum(0), squares.sum(0)


def moments_backward(grad: Tensor, x: Tensor, mean: Tensor, offset: Tensor, slope: Tensor) -> None:
    tile = _tile_shape(x)
    _launch("moments_backward", _grid(x, tile), tile, grad, x, mean, offset, slope, *_sizes(x, len(grad)))


def scan(text: str, numbers: list[float], width: int, inputs: Sequence[Tensor], outputs: Tensor, final: Tensor) -> None:
    program, (x, initial, *_) = parse(text), inputs
    tile = _tile_shape(x, program.recurrent)
    grid = _grid(x, tile)
    scratch = final.new_empty(grid[0] * program.recurrent, *tile)
    constants = (len(program.next_state), width > 0, program.recurrent, len(initial) > 0, len(final) > 0)
    args = (*_inputs(inputs, numbers), outputs, final, scratch, *_sizes(x, len(outputs)), width, *constants)
    _launch("scan", grid, tile, *args, functions=source(text))


def scan_backward(
    text: str,
    numbers: list[float],
    width: int,
    inputs: Sequence[Tensor],
    grads: Sequence[Tensor],
    wanted: tuple[bool, ...],
) -> tuple[Tensor, dict[int, Tensor]]:
    program, (x, initial, matrix, *_), steps = parse(text), inputs, len(grads[0])
    tile, variables, channels = _tile_shape(x, program.recurrent), len(program.next_state), x.shape[2]
    grid, (fixed, timed), (segment, slots) = _summing_grid(x, tile), summed(program, wanted), segments(steps)
    sums = matrix.new_empty(grid[0], len(fixed), channels), matrix.new_zeros(grid[0], len(timed), steps, channels)
    scratch = matrix.new_empty(*grid, slots * variables + 1, *tile)
    # The matrix's gradient is one product after the loop, of each step's last spikes and its feedback's gradient.
    previous, grad_feedback = matrix.new_empty(2, (steps + 1) * program.recurrent, *x.shape[1:])
    flags = (width > 0, program.recurrent, len(initial) > 0, len(grads[1]) > 0, len(grads[2]) < steps)
    args = (*_inputs(inputs, numbers), *grads, matrix, previous, grad_feedback, *sums, scratch, slots, segment)
    args += (*_sizes(x, steps), width, variables, *flags, len(fixed))
    _launch("scan_backward", grid, tile, *args, functions=source(text, wanted))
    totals = {
        number: partial[:, index].sum(0 if "C" in program.axes[number] else (0, -1))
        for partial, numbers in zip(sums, (fixed, timed), strict=True)
        for index, number in enumerate(numbers)
    }
    if not program.recurrent:
        return torch.empty_like(matrix), totals
    with torch.autocast(x.device.type, enabled=False):
        return grad_feedback[:-1].flatten(0, 1).T @ previous[:-1].flatten(0, 1), totals


def pack(planes: Tensor, window: int, low: int, bits: int) -> Tensor:
    packed = planes.new_empty(planes.shape[1], dtype=torch.uint8)
    _launch("pack", (triton.cdiv(len(packed), _TILE),), (_TILE, 1), planes, packed, len(packed), low, window, bits)
    return packed


def unpack(packed: Tensor, window: int, low: int, bits: int, dtype: torch.dtype) -> Tensor:
    planes = packed.new_empty(8 // bits, len(packed), dtype=dtype)
    _launch("unpack", (triton.cdiv(len(packed), _TILE),), (_TILE, 1), planes, packed, len(packed), low, window, bits)
    return planes


def _inputs(inputs: Sequence[Tensor], numbers: list[float]) -> tuple[Any, ...]:
    x, initial, matrix, *values = inputs
    with np.errstate(over="ignore"):
        heads = tuple(float(np.float32(number)) for number in numbers)
    tails = tuple(number - head if math.isfinite(head) else 0.0 for number, head in zip(numbers, heads, strict=True))
    return x, initial, matrix.T.contiguous(), tuple(values), heads, tails


def _tile_shape(x: Tensor, recurrent: bool = False) -> Shape:
    """Under recurrence a tile has all channels, and as few rows as fill its threads, since its steps take long."""
    channels = triton.next_power_of_2(x.shape[2])
    if recurrent:
        return max(1, _THREADS // channels), channels
    return _TILE // min(_CHANNELS, channels), min(_CHANNELS, channels)


def _grid(x: Tensor, tile: Shape) -> Shape:
    return triton.cdiv(x.shape[1], tile[0]), triton.cdiv(x.shape[2], tile[1])


def _summing_grid(x: Tensor, tile: Shape) -> Shape:
    rows, columns = _grid(x, tile)
    return min(rows, max(1, _PROGRAMS // columns)), columns


def _sizes(x: Tensor, steps: int) -> tuple[int, ...]:
    step = x.shape[1] * x.shape[2]
    return step if len(x) > 1 else 0, step, steps, *x.shape[1:]


def _launch(name: str, grid: tuple[int, ...], tile: Shape, *args: Any, functions: str = "") -> None:
    kernel = getattr(specialize("triton", functions), name)
    # Left to guess a limit, NVIDIA's assembler spills a register or two to reach a round number.
    options = {} if torch.version.hip else {"maxnreg": 255}
    with torch.cuda.device_of(args[0]):
        # Without fused multiply-adds the charge is the reference's, and backward recomputes the same spikes.
        kernel[grid](*args, *tile, num_warps=8 if tile[1] > 512 else 4, enable_fp_fusion=False, **options)
