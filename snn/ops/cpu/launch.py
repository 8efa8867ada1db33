"""Launch the CPU's kernels on contiguous tensors of shape ``[T, N, C]``. ``snn.ops.scan`` describes the arguments."""

from collections.abc import Sequence

import torch
from torch import Tensor

from snn.hardware import allocate
from snn.ops.codegen.program import Program, parse, segments
from snn.ops.cpu import passes, scan_kernels
from snn.ops.cpu.emitter import vector_lanes
from snn.ops.cpu.native import count_parts
from snn.surrogate import working_dtype

_TILE = 2048  # neurons: enough for the prefetcher, and few enough for the cache
_SUM_TILE = 1024  # elements of a norm's tables
_WIDTH = 256  # channels at most, where there are rows to fill a tile
_PART = 1 << 15  # neuron steps that are worth a thread
_PADDING = 16  # between planes, which would otherwise compete for the same lines of the cache

Arguments = dict[str, Tensor | int]


def scan(text: str, numbers: list[float], width: int, inputs: Sequence[Tensor], outputs: Tensor, final: Tensor) -> None:
    kernel, planes = scan_kernels.forward(text, final.dtype, outputs.dtype, width > 0)
    parts, arguments = _arguments(parse(text), numbers, width, inputs, len(outputs), planes)
    kernel(parts, arguments | {"outputs": outputs} | _state("final", final))


def scan_backward(
    text: str,
    numbers: list[float],
    width: int,
    inputs: Sequence[Tensor],
    grads: Sequence[Tensor],
    wanted: Sequence[bool],
) -> tuple[Tensor, dict[int, Tensor]]:
    program, matrix, (grad_outputs, grad_final, grad_x, grad_initial) = parse(text), inputs[2], grads
    steps, channels = len(grad_outputs), grad_x.shape[2]
    kernel, planes = scan_kernels.backward(text, matrix.dtype, grad_x.dtype, width > 0, len(grad_x) < steps, wanted)
    segment, slots = segments(steps)
    planes += slots * (len(program.next_state) + program.recurrent)
    parts, arguments = _arguments(program, numbers, width, inputs, steps, planes)
    totals = {
        number: matrix.new_zeros(
            parts, steps if "T" in axes else 1, channels if "C" in axes else vector_lanes(matrix.dtype)
        )
        for number, axes in enumerate(program.axes)
        if wanted[number]
    }
    grad_outgoing = matrix.new_zeros(parts, *matrix.shape)
    arguments |= {"grad_outputs": grad_outputs, "grad_x": grad_x, "segment": segment}
    arguments |= {"incoming": matrix, "grad_outgoing": grad_outgoing}
    arguments |= _state("grad_final", grad_final) | _state("grad_initial", grad_initial)
    kernel(parts, arguments | {f"totals{number}": total for number, total in totals.items()})
    sums = {n: total.sum(0 if "C" in program.axes[n] else (0, 2)) for n, total in totals.items()}
    return grad_outgoing.sum(0).T, sums


def _arguments(
    program: Program, numbers: list[float], width: int, inputs: Sequence[Tensor], steps: int, planes: int
) -> tuple[int, Arguments]:
    """The number of threads, and the arguments that both kernels take."""
    x, initial, matrix, *values = inputs
    rows, channels = x.shape[1:]
    parts = count_parts(steps * rows * channels, _PART)
    if not (width or program.recurrent or any("C" in axes for axes in program.axes)):
        rows, channels = 1, rows * channels  # One long row fills the vectors.
    group = 4 if width else 1
    tile_width = channels if program.recurrent else min(channels, _WIDTH if rows > 4 else _TILE)
    tile_height = min(max(_TILE // (group * tile_width), 4 if program.recurrent else 1), -(-rows // (group * parts)))
    plane = -(-group * tile_height * tile_width // _PADDING) * _PADDING + _PADDING
    arguments: Arguments = {"steps": steps, "rows": rows, "channels": channels, "image_width": width}
    arguments |= {"tile_height": tile_height, "tile_width": tile_width, "plane": plane, "planes": planes}
    arguments |= {
        "x": x,
        "x_step": rows * channels if len(x) > 1 else 0,
        "scratch": matrix.new_empty(parts, planes, plane),
    }
    arguments |= {"numbers": matrix.new_tensor(numbers)} | {f"value{n}": value for n, value in enumerate(values)}
    if program.recurrent:
        arguments |= {"outgoing": matrix.T.contiguous(), "active": matrix.new_empty(parts, channels, dtype=torch.int32)}
    return parts, arguments | _state("initial", initial)


def _state(name: str, state: Tensor) -> Arguments:
    return {name: state, f"{name}_variables": len(state)}


def moments(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A centre for each step and channel, the sum of the distances from it, and that of their squares.

    Distances from a value near the mean lose no digits when the mean is large.
    """
    centre = x[:, :: max(1, x.shape[1] // 13)].to(working_dtype(x)).mean(1)
    parts, tiled = _parts(x), _tiled(centre.double(), x)
    sums, squares = tiled.new_zeros(2, parts, *tiled.shape)
    passes.moments(x.dtype)(parts, {"x": x, "centre": tiled, "sums": sums, "squares": squares} | _sizes(x, tiled))
    return centre, _total(sums, x), _total(squares, x)


def moments_backward(grad: Tensor, x: Tensor, mean: Tensor, offset: Tensor, slope: Tensor) -> None:
    dtype, named = working_dtype(x), {"mean": mean, "offset": offset, "slope": slope}
    tables = {name: _tiled(table.to(dtype), x) for name, table in named.items()}
    arguments: Arguments = {"grad": grad, "x": x, "x_step": x[0].numel() if len(x) > 1 else 0, **tables}
    passes.moments_backward(dtype, x.dtype, grad.dtype)(_parts(grad), arguments | _sizes(grad, tables["mean"]))


def pack(planes: Tensor, window: int, low: int, bits: int) -> Tensor:
    packed = planes.new_empty(planes.shape[1], dtype=torch.uint8)
    passes.pack(planes.dtype, window, low, bits)(_parts(planes), _planes(planes, packed))
    return packed


def unpack(packed: Tensor, window: int, low: int, bits: int, dtype: torch.dtype) -> Tensor:
    planes = allocate(packed.new_empty(0, dtype=dtype), (8 // bits, len(packed)))
    passes.unpack(dtype, window, low, bits)(_parts(planes), _planes(planes, packed))
    return planes


def _planes(planes: Tensor, packed: Tensor) -> Arguments:
    return {"planes": planes, "packed": packed, "size": len(packed)}


def _sizes(x: Tensor, tiled: Tensor) -> Arguments:
    return {"steps": len(x), "size": x[0].numel(), "tile": tiled.shape[1]}


def _tiled(table: Tensor, x: Tensor) -> Tensor:
    _, rows, channels = x.shape
    return table.tile(max(1, min(rows // 8, _SUM_TILE // channels))).contiguous()


def _total(partial: Tensor, x: Tensor) -> Tensor:
    """Sum over the parts, and over the repeats in a tile."""
    return partial.unflatten(-1, (-1, x.shape[2])).sum((0, -2))


def _parts(x: Tensor) -> int:
    return count_parts(x.numel(), _PART)
