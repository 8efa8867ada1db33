# mypy: allow-untyped-defs
"""The Numba kernels that need no program. Numba takes their types from the arguments, so they have no annotations.

Activations are ``[T, M]``, where ``M`` runs over positions and then channels; one row serves all steps of a static
input. Per-channel values are repeated to a tile of ``L`` elements, so that the inner loops are long and flat whatever
the channel count. Each of ``parts`` workers takes a run of tiles through all steps, and has its own row of every sum.
"""

import numpy as np
from llvmlite import ir
from numba import njit, prange, types
from numba.extending import intrinsic, overload

inlined = njit(error_model="numpy", forceinline=True)
serial = njit(error_model="numpy", nogil=True, cache=True)
parallel = njit(error_model="numpy", nogil=True, cache=True, parallel=True)


@intrinsic
def _from_bits(_, bits):
    return types.float32(types.uint32), lambda _, builder, __, args: builder.bitcast(args[0], ir.FloatType())


@intrinsic
def _to_bits(_, value):
    return types.uint32(types.float32), lambda _, builder, __, args: builder.bitcast(args[0], ir.IntType(32))


def load(array, i):
    """``array[i]``, where a uint16 array holds bfloat16."""


@overload(load, jit_options={"forceinline": True})
def _load(array, i):
    if array.dtype == types.uint16:
        return lambda array, i: _from_bits(np.uint32(np.uint32(array[i]) << 16))
    return lambda array, i: array[i]


def store(array, i, value):
    """``array[i] = value``, rounded to the nearest even bfloat16 for a uint16 array."""


@overload(store, jit_options={"forceinline": True})
def _store(array, i, value):
    def rounded(array, i, value):
        bits = _to_bits(value)
        array[i] = np.uint16(np.uint32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16) if value == value else 0x7FC0

    def plain(array, i, value):
        array[i] = value

    return rounded if array.dtype == types.uint16 else plain


@intrinsic
def _call(_, address, part, parts, arguments):
    def emit(_, builder, __, args):
        kind = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 3)
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])

    return types.void(types.int64, types.int64, types.int64, types.int64), emit


@inlined
def _tiles(size, tile, part, parts):
    count = (size + tile - 1) // tile
    return range(count * part // parts * tile, count * (part + 1) // parts * tile, tile)


@serial
def moments(part, parts, args):
    x, centre, sums, squares = args
    tile = centre.shape[1]
    for t in range(len(x)):
        offset, total, square = centre[t], sums[part, t], squares[part, t]
        for start in _tiles(x.shape[1], tile, part, parts):
            row = x[t, start : start + tile]
            for i in range(len(row)):
                value = np.float64(load(row, i)) - offset[i]
                total[i] += value
                square[i] += value * value


@serial
def moments_backward(part, parts, args):
    grad, x, mean, offset, slope = args
    tile = mean.shape[1]
    for t in range(len(grad)):
        centre, a, b = mean[t], offset[t], slope[t]
        for start in _tiles(x.shape[1], tile, part, parts):
            row, out = x[t % len(x), start : start + tile], grad[t, start : start + tile]
            for i in range(len(row)):
                store(out, i, load(out, i) + (a[i] + b[i] * (load(row, i) - centre[i])))


@serial
def generated(part, parts, args):
    """Run a kernel from ``emitter``, given its address and that of its arguments."""
    _call(args[0], part, parts, args[1])


@serial
def pack(part, parts, args):
    """Byte ``i`` takes element ``i`` of every plane, each a whole number of ``1 / window`` from ``low`` on."""
    planes, packed, window, low, bits = args
    for start in _tiles(len(packed), 4096, part, parts):
        out = packed[start : start + 4096]
        out[:] = 0
        for plane in range(len(planes)):
            row, factor = planes[plane, start : start + 4096], np.float32(window << plane * bits)
            for i in range(len(row)):
                value = np.float32(load(row, i)) - np.float32(low)
                out[i] |= np.uint8(np.int32(value * factor if value == value else np.float32(0)))


@serial
def unpack(part, parts, args):
    planes, packed, window, low, bits = args
    for start in _tiles(len(packed), 4096, part, parts):
        row = packed[start : start + 4096]
        for plane in range(len(planes)):
            out, mask = planes[plane, start : start + 4096], np.uint8((1 << bits) - 1 << plane * bits)
            factor = np.float32(1 / (window << plane * bits))
            for i in range(len(row)):
                store(out, i, np.float32(row[i] & mask) * factor + np.float32(low))


# Numba cannot cache a kernel that takes another as an argument, so each has a parallel twin of its own.


@parallel
def moments_parallel(parts, args):
    for part in prange(parts):
        moments(np.int64(part), parts, args)


@parallel
def moments_backward_parallel(parts, args):
    for part in prange(parts):
        moments_backward(np.int64(part), parts, args)


@parallel
def generated_parallel(parts, args):
    for part in prange(parts):
        generated(np.int64(part), parts, args)


@parallel
def pack_parallel(parts, args):
    for part in prange(parts):
        pack(np.int64(part), parts, args)


@parallel
def unpack_parallel(parts, args):
    for part in prange(parts):
        unpack(np.int64(part), parts, args)
