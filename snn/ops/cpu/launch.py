"""Launch the CPU's kernels on contiguous tensors of shape ``[T, N, C]``. ``snn.ops.scan`` describes the arguments.

A planar input is ``[T, B, C, P]``, with P pixels.

Those that need no program are written here too: a norm's statistics and their gradient, and spikes as bits. Each
worker takes a run of rows through all steps, and has its own row of every sum.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from llvmlite import ir
from torch import Tensor

from snn.hardware import allocate
from snn.ops.codegen.program import Program, parse, segments
from snn.ops.cpu import local_feedback, scan_kernels
from snn.ops.cpu.emitter import I32, Array, Emitter, Index, Vector, vector_lanes
from snn.ops.cpu.native import Arguments, Kernel, Prepared, count_parts
from snn.ops.cpu.tile import Layout
from snn.ops.reference import Tensors
from snn.ops.rows import Windows

_TILE = 2048  # neurons: enough for the prefetcher, and few enough for the cache
_WIDTH = 256  # channels at most, where there are rows to fill a tile
_NOISY_STEPS = 512  # up to which backward keeps all of a tile's states, since noise is dear to compute twice
_PART = 1 << 15  # neuron steps that are worth a thread
_PADDING = 16  # between planes, which would otherwise compete for the same lines of the cache
_PIXELS = 16  # of a row that a norm's kernels take at once
_RUN = 4096  # bytes of packed spikes, by which the workers share them out

Run = Callable[[Kernel, int, Arguments], None]


def scan(
    text: str,
    numbers: list[float],
    pool: list[int],
    inputs: Tensors,
    outputs: Tensor,
    final: Tensor,
    run: Run = Kernel.__call__,
) -> None:
    kernel, planes = scan_kernels.forward(text, final.dtype, outputs.dtype, _layout(outputs, pool))
    parts, arguments = _arguments(parse(text), numbers, pool, inputs, len(outputs), planes)
    run(kernel, parts, arguments | {"outputs": outputs} | _state("final", final))


def scan_backward(
    text: str,
    numbers: list[float],
    pool: list[int],
    inputs: Tensors,
    grads: Tensors,
    wanted: tuple[bool, ...],
    run: Run = Kernel.__call__,
) -> tuple[Tensor, dict[int, Tensor]]:
    program, matrix, (grad_outputs, grad_final, grad_x, grad_initial) = parse(text), inputs[2], grads
    steps, channels = len(grad_outputs), grad_x.shape[2]
    kernel, planes, each = scan_kernels.backward(
        text, matrix.dtype, grad_x.dtype, _layout(grad_x, pool), len(grad_x) < steps, wanted
    )
    whole = each > len(program.next_state) + program.recurrent and steps <= _NOISY_STEPS
    segment, slots = (steps, steps + 1) if whole else segments(steps)
    planes += slots * each
    parts, arguments = _arguments(program, numbers, pool, inputs, steps, planes)
    totals, lanes = {}, vector_lanes(matrix.dtype)
    by_channel = (channels, lanes) if grad_x.dim() == 4 else (channels,)
    for number, axes in enumerate(program.axes):
        if wanted[number]:
            totals[number] = matrix.new_zeros(
                parts, steps if "T" in axes else 1, *(by_channel if "C" in axes else (lanes,))
            )
    grad_outgoing = matrix.new_zeros(parts, *matrix.shape)
    arguments |= {"grad_outputs": grad_outputs, "grad_x": grad_x, "segment": segment, "grad_outgoing": grad_outgoing}
    arguments |= _state("grad_final", grad_final) | _state("grad_initial", grad_initial)
    run(kernel, parts, arguments | {f"totals{number}": total for number, total in totals.items()})
    sums = {n: total.sum(0 if "C" in program.axes[n] and total.dim() == 3 else (0, -1)) for n, total in totals.items()}
    return (local_feedback.weight_gradient if program.filters else Tensor.t)(grad_outgoing.sum(0)), sums


def prepared(function: Callable[..., object], arguments: Sequence[object], names: Sequence[str]) -> Prepared:
    """What ``scan`` or ``scan_backward`` would launch with the threads that there are now."""
    launches = []
    function(*arguments, run=lambda kernel, parts, given: launches.append(Prepared(kernel, parts, given, names)))
    return launches[0]


def _arguments(
    program: Program, numbers: list[float], pool: list[int], inputs: Tensors, steps: int, planes: int
) -> tuple[int, Arguments]:
    """The number of threads, and the arguments that both kernels take."""
    x, initial, matrix, *values = inputs
    rows, columns, channels = x.shape[1:-1].numel(), x.shape[-1], x.shape[2]
    parts = count_parts(steps * rows * columns, _PART)
    if x.dim() == 3 and not (pool or program.recurrent or any("C" in axes for axes in program.axes)):
        rows, columns = 1, rows * columns  # One long row fills the vectors.
    windows = Windows(*pool)
    group, groups = windows.group, windows.count(rows)
    tile = _TILE // 4 if ("place", 0) in program.entries else _TILE  # Noise takes more planes.
    tile_width = columns if program.recurrent else min(columns, _WIDTH if rows > 4 and x.dim() == 3 else tile)
    pitch = -(-tile_width // _PADDING) * _PADDING  # whole vectors
    tile_height = min(max(tile // (group * pitch), 4 if program.recurrent else 1), -(-groups // parts))
    if program.filters:
        tile_height = int(numbers[-2] * numbers[-1])
    plane = group * tile_height * pitch + _PADDING
    arguments: Arguments = {"steps": steps, "rows": rows, "columns": columns, "channels": channels, "groups": groups}
    arguments |= {"image_height": windows.height, "image_width": windows.width, "output_rows": windows.outputs(rows)}
    arguments |= {"tile_height": tile_height, "tile_width": tile_width, "plane": plane, "planes": planes}
    arguments |= {"x": x, "x_step": rows * columns if len(x) > 1 else 0, "numbers": matrix.new_tensor(numbers)}
    arguments |= {f"value{number}": value for number, value in enumerate(values)}
    arguments["scratch"] = matrix.new_empty(parts, planes, plane)
    if program.recurrent:
        arguments["active"] = matrix.new_empty(parts, channels, dtype=torch.int32)
    if program.filters:
        arguments |= local_feedback.arguments(matrix, int(numbers[-2]), int(numbers[-1]), parts)
    elif program.recurrent:
        arguments |= {"outgoing": matrix.T.contiguous(), "incoming": matrix}
    return parts, arguments | _state("initial", initial)


def _layout(x: Tensor, pool: list[int]) -> Layout:
    return Layout(Windows(*pool).group, bool(Windows(*pool).largest), x.dim() == 4)


def _state(name: str, state: Tensor) -> Arguments:
    return {name: state, f"{name}_variables": len(state)}


def moments(x: Tensor) -> tuple[Tensor, ...]:
    """Each step's and channel's first value, the sum of the distances from it, and that of their squares.

    Distances from one of the values lose no digits when the mean is large.
    """
    parts, planar = _parts(x), x.dim() == 4
    sums = x.new_zeros(parts, 2, x.shape[0], x.shape[2], _PIXELS if planar else 1, dtype=torch.float64)
    _moments(x.dtype, planar)(parts, {"x": x, "sums": sums, **_sizes(x)})
    return x[:, 0, :, 0] if planar else x.select(1, 0), *sums.sum((0, -1)).unbind()


@functools.cache
def _moments(storage: torch.dtype, planar: bool) -> Kernel:
    code = Emitter(torch.float64)
    builder, x, width = code.builder, code.array("x", storage), _PIXELS if planar else 1
    steps, size, channels, pixels = map(code.integer, ("steps", "size", "channels", "pixels"))
    sums = code.array("sums") + code.part * 2 * steps * channels * width
    for step, place, channel, lanes in _places(code, planar):
        first, own = x + step * size, sums + (step * channels + channel) * width
        value, centre = (first + place).load(lanes), _by_channel(first + channel * pixels, lanes, planar)
        distance = builder.fsub(_real(code, value), _real(code, centre))
        own.add(distance)
        (own + steps * channels * width).add(builder.fmul(distance, distance))
    return code.compile()


def moments_backward(grad: Tensor, x: Tensor, mean: Tensor, offset: Tensor, slope: Tensor) -> None:
    """Add ``offset + slope * (x - mean)``. Those three are ``[T, C]``, or ``[C]`` for all steps."""
    sizes, tables = _sizes(grad), {"mean": mean, "offset": offset, "slope": slope, "by_step": mean.dim() - 1}
    arguments = {"grad": grad, "x": x, "x_step": sizes["size"] * (x.shape[0] > 1), **tables, **sizes}
    _moments_backward(mean.dtype, x.dtype, grad.dtype, x.dim() == 4)(_parts(grad), arguments)


@functools.cache
def _moments_backward(dtype: torch.dtype, storage: torch.dtype, grad_storage: torch.dtype, planar: bool) -> Kernel:
    code = Emitter(dtype)
    builder, x, grad = code.builder, code.array("x", storage), code.array("grad", grad_storage)
    size, channels, x_step, by_step = map(code.integer, ("size", "channels", "x_step", "by_step"))
    tables = [code.array(name) for name in ("mean", "offset", "slope")]
    for step, place, channel, lanes in _places(code, planar):
        mean, offset, slope = (_by_channel(t + step * by_step * channels + channel, lanes, planar) for t in tables)
        centred = builder.fsub((x + step * x_step + place).load(lanes), mean)
        (grad + step * size + place).add(builder.fadd(offset, builder.fmul(slope, centred)))
    return code.compile()


def pack(planes: Tensor, window: int, low: int, bits: int) -> Tensor:
    packed = planes.new_empty(planes.shape[1], dtype=torch.uint8)
    _pack(planes.dtype, window, low, bits)(_parts(planes), {"planes": planes, "packed": packed, "size": len(packed)})
    return packed


@functools.cache
def _pack(storage: torch.dtype, window: int, low: int, bits: int) -> Kernel:
    """Byte ``i`` takes element ``i`` of every plane, each a whole number of ``1 / window`` from ``low`` on."""
    code = Emitter(torch.float32)
    builder, size = code.builder, code.integer("size")
    planes, packed = code.array("planes", storage), code.array("packed", torch.uint8)
    for place, lanes in _elements(code, size):
        word = code.constant(0, lanes, I32)
        for plane in range(8 // bits):
            value = builder.fsub(_real(code, (planes + size * plane + place).load(lanes)), code.constant(low, lanes))
            value = builder.fmul(value, code.constant(window << plane * bits, lanes))
            value = builder.select(builder.fcmp_ordered("ord", value, value), value, code.constant(0.0, lanes))
            word = builder.or_(word, builder.fptosi(value, word.type))
        (packed + place).store(builder.trunc(word, ir.VectorType(packed.kind, lanes)))
    return code.compile()


def unpack(packed: Tensor, window: int, low: int, bits: int, dtype: torch.dtype) -> Tensor:
    planes = allocate(packed.new_empty(0, dtype=dtype), (8 // bits, len(packed)))
    _unpack(dtype, window, low, bits)(_parts(planes), {"planes": planes, "packed": packed, "size": len(packed)})
    return planes


@functools.cache
def _unpack(storage: torch.dtype, window: int, low: int, bits: int) -> Kernel:
    code = Emitter(torch.promote_types(storage, torch.float32))
    builder, size = code.builder, code.integer("size")
    planes, packed = code.array("planes", storage), code.array("packed", torch.uint8)
    for place, lanes in _elements(code, size):
        word = builder.zext((packed + place).load(lanes), ir.VectorType(I32, lanes))
        for plane in range(8 // bits):
            count = builder.and_(word, code.constant((1 << bits) - 1 << plane * bits, lanes, I32))
            value = builder.sitofp(count, ir.VectorType(code.real, lanes))
            value = builder.fmul(value, code.constant(1 / (window << plane * bits), lanes))
            (planes + size * plane + place).store(builder.fadd(value, code.constant(low, lanes)))
    return code.compile()


def _sizes(x: Tensor) -> dict[str, Any]:
    return {"steps": x.shape[0], "size": x.shape[1:].numel(), "channels": x.shape[2], "pixels": x.shape[3:].numel()}


def _parts(x: Tensor) -> int:
    return count_parts(x.numel(), _PART)


def _elements(code: Emitter, size: Index) -> Iterator[tuple[Index, int]]:
    """Loop over this worker's runs of ``size`` elements: the place, and the lanes there."""
    count = size.in_blocks_of(run := code.index(_RUN))
    with code.loop(count * code.part // code.parts, count * (code.part + 1) // code.parts) as number:
        for index, lanes in code.spans(run.at_most(size - number * run)):
            yield number * run + index, lanes


def _places(code: Emitter, planar: bool) -> Iterator[tuple[Index, Index, Index, int]]:
    """Loop over this worker's rows: the step, the place in it, the channel, and the lanes there."""
    steps, size, channels, width = map(code.integer, ("steps", "size", "channels", "pixels" if planar else "channels"))
    first, last = (size // width * (code.part + number) // code.parts for number in (0, 1))
    with code.loop(0, steps) as step, code.loop(first, last) as row:
        channel = row % channels
        for index, lanes in code.spans(width, (_PIXELS, 4, 1)):
            yield step, row * width + index, channel if planar else index, lanes


def _by_channel(table: Array, lanes: int, planar: bool) -> Vector:
    return table.code.spread(table.load(1), lanes) if planar else table.load(lanes)


def _real(code: Emitter, value: Vector) -> Vector:
    """In the kernel's type. To its own type, llvmlite converts nothing."""
    convert = code.builder.fpext if code.dtype == torch.float64 else code.builder.fptrunc
    return convert(value, ir.VectorType(code.real, value.type.count))
