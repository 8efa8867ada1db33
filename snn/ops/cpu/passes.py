"""The CPU's kernels that need no program: a norm's statistics and their gradient, and spikes as bits.

A norm's values for each channel are repeated to a tile, so that the inner loops are long and flat whatever the number
of channels. Each worker takes a run of tiles through all steps, and has its own row of every sum.
"""

import functools
from collections.abc import Iterator

import torch
from llvmlite import ir

from snn.ops.cpu.emitter import I32, Emitter, Index, Vector
from snn.ops.cpu.native import Kernel

_RUN = 4096  # bytes of packed spikes, by which the workers share them out


@functools.cache
def moments(storage: torch.dtype) -> Kernel:
    code = Emitter(torch.float64)
    builder, x, centre = code.builder, code.array("x", storage), code.array("centre")
    steps, size, tile = map(code.integer, ("steps", "size", "tile"))
    sums, squares = (code.array(name) + code.part * steps * tile for name in ("sums", "squares"))
    with code.loop(0, steps) as step:
        for start, index, lanes in _elements(code, size, tile):
            own = step * tile + index
            value = builder.fsub(_real(code, (x + step * size + start + index).load(lanes)), (centre + own).load(lanes))
            (sums + own).add(value)
            (squares + own).add(builder.fmul(value, value))
    return code.compile()


@functools.cache
def moments_backward(dtype: torch.dtype, storage: torch.dtype, grad_storage: torch.dtype) -> Kernel:
    code = Emitter(dtype)
    builder, x, grad = code.builder, code.array("x", storage), code.array("grad", grad_storage)
    steps, size, tile, x_step = map(code.integer, ("steps", "size", "tile", "x_step"))
    tables = [code.array(name) for name in ("mean", "offset", "slope")]
    with code.loop(0, steps) as step:
        for start, index, lanes in _elements(code, size, tile):
            mean, offset, slope = ((table + step * tile + index).load(lanes) for table in tables)
            centred = builder.fsub((x + step * x_step + start + index).load(lanes), mean)
            (grad + step * size + start + index).add(builder.fadd(offset, builder.fmul(slope, centred)))
    return code.compile()


@functools.cache
def pack(storage: torch.dtype, window: int, low: int, bits: int) -> Kernel:
    """Byte ``i`` takes element ``i`` of every plane, each a whole number of ``1 / window`` from ``low`` on."""
    code = Emitter(torch.float32)
    builder, size = code.builder, code.integer("size")
    planes, packed = code.array("planes", storage), code.array("packed", torch.uint8)
    for start, index, lanes in _elements(code, size, code.index(_RUN)):
        word = code.constant(0, lanes, I32)
        for plane in range(8 // bits):
            value = _real(code, (planes + size * plane + start + index).load(lanes))
            value = builder.fsub(value, code.constant(low, lanes))
            value = builder.fmul(value, code.constant(window << plane * bits, lanes))
            value = builder.select(builder.fcmp_ordered("ord", value, value), value, code.constant(0.0, lanes))
            word = builder.or_(word, builder.fptosi(value, word.type))
        (packed + start + index).store(builder.trunc(word, ir.VectorType(packed.kind, lanes)))
    return code.compile()


@functools.cache
def unpack(storage: torch.dtype, window: int, low: int, bits: int) -> Kernel:
    code = Emitter(torch.promote_types(storage, torch.float32))
    builder, size = code.builder, code.integer("size")
    planes, packed = code.array("planes", storage), code.array("packed", torch.uint8)
    for start, index, lanes in _elements(code, size, code.index(_RUN)):
        word = builder.zext((packed + start + index).load(lanes), ir.VectorType(I32, lanes))
        for plane in range(8 // bits):
            count = builder.and_(word, code.constant((1 << bits) - 1 << plane * bits, lanes, I32))
            value = builder.sitofp(count, ir.VectorType(code.real, lanes))
            value = builder.fmul(value, code.constant(1 / (window << plane * bits), lanes))
            (planes + size * plane + start + index).store(builder.fadd(value, code.constant(low, lanes)))
    return code.compile()


def _elements(code: Emitter, size: Index, tile: Index) -> Iterator[tuple[Index, Index, int]]:
    """Loop over this worker's tiles of ``size`` elements: the tile's start, the place in it, and the lanes there."""
    count = size.in_blocks_of(tile)
    with code.loop(count * code.part // code.parts, count * (code.part + 1) // code.parts) as number:
        start = number * tile
        for index, lanes in code.spans(tile.at_most(size - start)):
            yield start, index, lanes


def _real(code: Emitter, value: Vector) -> Vector:
    """In the kernel's type. To its own type, llvmlite converts nothing."""
    convert = code.builder.fpext if code.dtype == torch.float64 else code.builder.fptrunc
    return convert(value, ir.VectorType(code.real, value.type.count))
