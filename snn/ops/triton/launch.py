"""Launch the Triton kernels on contiguous tensors of shape ``[T, N, C]``. ``snn.ops.scan`` describes the arguments."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from snn.ops.codegen.program import parse
from snn.ops.codegen.segments import segments
from snn.ops.codegen.specialize import specialize
from snn.ops.triton.grids import flat_tiling, in_two_parts, launch, sizes, tiling
from snn.ops.triton.norm_launch import moments, moments_backward
from snn.ops.triton.printing import source, summed

__all__ = ["moments", "moments_backward", "pack", "scan", "scan_backward", "unpack"]


def scan(text: str, numbers: list[float], width: int, inputs: Sequence[Tensor], outputs: Tensor, final: Tensor) -> None:
    program, (x, initial, *_) = parse(text), inputs
    grid, tile = tiling(x, recurrent=program.recurrent)
    scratch = final.new_empty(grid[0], *tile) if program.recurrent else final
    constants = (len(program.next_state), width > 0, program.recurrent, len(initial), len(final))
    args = (*_inputs(inputs, numbers), outputs, final, scratch, *sizes(x, outputs.shape[0]), width, *constants)
    launch(specialize("triton", source(text)).scan, grid, tile, *args)


def scan_backward(
    text: str,
    numbers: list[float],
    width: int,
    inputs: Sequence[Tensor],
    grads: Sequence[Tensor],
    wanted: tuple[bool, ...],
) -> tuple[Tensor, dict[int, Tensor]]:
    partials, (previous, grad_feedback) = scan_backward_in_parts(text, numbers, width, inputs, grads, wanted)
    program = parse(text)
    totals = {n: partial.sum(0 if "C" in program.axes[n] else (0, -1)) for n, partial in partials.items()}
    if not program.recurrent:
        return torch.empty_like(inputs[2]), totals
    with torch.autocast(previous.device.type, enabled=False):
        return grad_feedback[:-1].flatten(0, 1).T @ previous[:-1].flatten(0, 1), totals


def scan_backward_in_parts(
    text: str,
    numbers: list[float],
    width: int,
    inputs: Sequence[Tensor],
    grads: Sequence[Tensor],
    wanted: tuple[bool, ...],
) -> tuple[dict[int, Tensor], Sequence[Tensor]]:
    """Each wanted value's partial sums, ``[parts, C]`` or ``[parts, T, C]``, and the factors of the matrix's gradient.

    Those are each step's last spikes, and its feedback's gradient.
    """
    program, (x, initial, matrix, *_), steps = parse(text), inputs, grads[0].shape[0]
    (grid, tile), variables = tiling(x, sums=True, recurrent=program.recurrent), len(program.next_state)
    (fixed, timed), (segment, slots), channels = summed(text, wanted), segments(steps), x.shape[2]
    sums = matrix.new_empty(grid[0], len(fixed), channels), matrix.new_zeros(grid[0], len(timed), steps, channels)
    scratch = matrix.new_empty(*grid, slots * variables + 1, *tile)
    factors = matrix.new_empty(2, steps + 1, *x.shape[1:]).unbind() if program.recurrent else (matrix, matrix)
    flags = (width > 0, program.recurrent, len(initial), len(grads[1]), len(grads[2]) < steps, len(grads[3]))
    args = (*_inputs(inputs, numbers), *grads, matrix, *factors, *sums, scratch, slots, segment)
    args += (*sizes(x, steps), width, variables, *flags, len(fixed))
    launch(specialize("triton", source(text, wanted)).scan_backward, grid, tile, *args)
    return dict(zip(fixed + timed, sums[0].unbind(1) + sums[1].unbind(1), strict=True)), factors


def pack(planes: Tensor, window: int, low: int, bits: int) -> Tensor:
    size = planes.shape[1]
    packed = planes.new_empty(size, dtype=torch.uint8)
    launch(specialize("triton").pack, *flat_tiling(size), planes, packed, size, low, window, bits)
    return packed


def unpack(packed: Tensor, window: int, low: int, bits: int, dtype: torch.dtype) -> Tensor:
    size = packed.shape[0]
    planes = packed.new_empty(8 // bits, size, dtype=dtype)
    launch(specialize("triton").unpack, *flat_tiling(size), planes, packed, size, low, window, bits)
    return planes


def _inputs(inputs: Sequence[Tensor], numbers: list[float]) -> tuple[Any, ...]:
    x, initial, matrix, *values = inputs
    return x, initial, matrix.T.contiguous() if matrix.numel() else matrix, tuple(values), *in_two_parts(numbers)
