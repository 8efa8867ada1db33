# mypy: allow-untyped-defs
"""The Numba kernels. Numba takes their types from the arguments, so they have no annotations.

Activations are ``[T, M]``, where ``M`` runs over positions and then channels; one row serves all steps of a static
input. Per-channel values are repeated to a tile of ``L`` elements, so that the inner loops are long and flat whatever
the channel count. Each of ``parts`` workers takes a run of tiles through all steps, and has its own row of every sum.
Nothing uses ``fastmath``: the charge is the reference's to the last bit, and backward recomputes the same spikes.
"""

import math

import numpy as np
from llvmlite import ir
from numba import njit, prange, types
from numba.extending import intrinsic, overload

inlined = njit(error_model="numpy", forceinline=True)
serial = njit(error_model="numpy", nogil=True, cache=True)
parallel = njit(error_model="numpy", nogil=True, cache=True, parallel=True)

log, sqrt, sin, cos, erf, absolute = math.log, math.sqrt, math.sin, math.cos, math.erf, abs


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


def _at(leak, i):
    """``leak[i]``, or the one number that a layer has for all channels, which then stays in a register."""


@overload(_at, jit_options={"forceinline": True})
def _at_by_type(leak, i):
    return (lambda leak, i: leak[i]) if isinstance(leak, types.Array) else (lambda leak, i: leak)


def exp(x):
    """``math.exp``, as a polynomial in float32: a call into libm would keep the loop from being vectorised."""


@overload(exp, jit_options={"forceinline": True})
def _exp(x):
    def polynomial(x):
        f = np.float32
        bounded = f(-87) if x < f(-87) else (x if x < f(88) else f(88))
        k = np.floor(bounded * f(1.442695041) + f(0.5))
        r = bounded - k * f(0.693359375) + k * f(2.12194440e-4)  # ln 2 in two parts, the first exact in float32
        series = f(1 / 24) + r * (f(1 / 120) + r * (f(1 / 720) + r * f(1 / 5040)))
        series = f(1) + r * (f(1) + r * (f(1 / 2) + r * (f(1 / 6) + r * series)))
        result = series * _from_bits(np.uint32((np.int32(k) + 127) << 23))
        return f(0) if x < f(-87) else (result if x < f(88) else x * f(np.inf))

    return polynomial if x == types.float32 else lambda x: math.exp(x)


@inlined
def where(condition, a, b):
    return a if condition else b


@inlined
def derivative(x, n):
    """The straight-through surrogate. ``specialize`` puts any other in its place."""
    return n[1]


@inlined
def _tiles(size, tile, part, parts):
    count = (size + tile - 1) // tile
    return range(count * part // parts * tile, count * (part + 1) // parts * tile, tile)


@inlined
def _reset(charge, threshold, soft, hard):
    """The membrane after a step."""
    if charge > threshold and (soft or hard):
        return charge - (threshold if soft else charge)
    return charge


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


@inlined
def _begin(target, source, start):
    """Fill a tile from ``source``, or with zeros when that is empty."""
    row = source[start : start + len(target)]
    for i in range(len(row)):
        target[i] = row[i]
    for i in range(len(row), len(target)):
        target[i] = 0


@inlined
def _end(target, source, start):
    row = target[start : start + len(source)]
    for i in range(len(row)):
        row[i] = source[i]


@inlined
def _tile_range(size, tile, line, part, parts):
    """The numbers of a part's tiles. Under a pool they come in pairs, one above the other in an image."""
    group = 2 if line else 1
    count = (size + group * tile - 1) // (group * tile)
    return range(count * part // parts * group, count * (part + 1) // parts * group)


@inlined
def _place(number, tile, line):
    """Where a tile starts, and where its pooled pixels do. ``line`` is the elements in an image's row, or 0."""
    if not line:
        return number * tile, 0
    along = number // 2 * tile
    return along + (along // line + number % 2) * line, along // 2


@inlined
def _pool(pooled, spikes, channels, add, quarter):
    for at in range(0, len(pooled), channels):
        out, left, right = pooled[at : at + channels], spikes[2 * at :], spikes[2 * at + channels :]
        for c in range(len(out)):
            share = quarter * (load(left, c) + load(right, c))
            store(out, c, load(out, c) + share if add else share)


@inlined
def _spread(grad, pooled, channels, quarter):
    for at in range(0, len(pooled), channels):
        source, left, right = pooled[at : at + channels], grad[2 * at :], grad[2 * at + channels :]
        for c in range(len(source)):
            store(left, c, quarter * load(source, c))
            right[c] = left[c]


@serial
def lif(part, parts, args):
    x, scale, shift, threshold, leak, initial, soft, hard, line, channels, spikes, final = args
    tile = len(threshold)
    membrane, unpooled = np.empty_like(threshold), np.empty(tile, spikes.dtype)
    zero, one, nan = threshold.dtype.type(0), threshold.dtype.type(1), threshold.dtype.type(np.nan)
    for number in _tile_range(x.shape[1], tile, line, part, parts):
        start, pooled = _place(number, tile, line)
        _begin(membrane, initial, start)
        for t in range(len(spikes)):
            row, a, b = x[t % len(x), start : start + tile], scale[t], shift[t]
            out = unpooled if line else spikes[t, start : start + tile]
            for i in range(len(row)):
                charge = _at(leak, i) * membrane[i] + (load(row, i) * a[i] + b[i])
                store(out, i, one if charge > threshold[i] else (zero if charge <= threshold[i] else nan))
                membrane[i] = _reset(charge, threshold[i], soft, hard)
            if line:
                _pool(spikes[t, pooled : pooled + tile // 2], out, channels, number % 2, np.float32(0.25))
        _end(final, membrane, start)


@serial
def lif_backward(part, parts, args):
    x, scale, shift, threshold, leak, initial, soft, hard, line, channels, detach, relative = args[:12]
    grad_spikes, grad_final, grad_x, grad_initial, grad_scale, grad_shift, grad_threshold, grad_leak = args[12:20]
    numbers = args[20:]  # A parallel kernel cannot take them as a tuple inside the tuple.
    steps, tile = scale.shape
    zero, one = threshold.dtype.type(0), threshold.dtype.type(1)
    before = np.empty_like(scale)  # the membrane that each step starts from
    carried = np.empty_like(threshold)  # the gradient of the membrane that a step leaves
    inverse = np.empty_like(threshold)  # of the unit in which the surrogate measures
    for i in range(tile):
        inverse[i] = one / threshold[i] if relative else one
    sum_threshold, sum_leak = grad_threshold[part], grad_leak[part]
    unpooled, single, mean = np.empty(tile, x.dtype), np.empty(tile, x.dtype), np.zeros_like(threshold)
    static = len(grad_x) < steps  # Then only the mean of the steps' gradients is wanted.
    for number in _tile_range(x.shape[1], tile, line, part, parts):
        start, pooled = _place(number, tile, line)
        stop = start + tile
        _begin(before[0], initial, start)
        for t in range(steps - 1):
            row, a, b, now, after = x[t % len(x), start:stop], scale[t], shift[t], before[t], before[t + 1]
            for i in range(len(row)):
                after[i] = _reset(_at(leak, i) * now[i] + (load(row, i) * a[i] + b[i]), threshold[i], soft, hard)

        _begin(carried, grad_final, start)
        for t in range(steps - 1, -1, -1):
            row, a, b, now = x[t % len(x), start:stop], scale[t], shift[t], before[t]
            if line:
                _spread(unpooled, grad_spikes[t, pooled : pooled + tile // 2], channels, np.float32(0.25))
            incoming = unpooled if line else grad_spikes[t, start:stop]
            out = single if static else grad_x[t, start:stop]
            sum_scale, sum_shift = grad_scale[part, t], grad_shift[part, t]
            for i in range(len(row)):
                value, theta, later = load(row, i), threshold[i], carried[i]
                charge = _at(leak, i) * now[i] + (value * a[i] + b[i])
                unit = inverse[i]
                drop = zero if detach else (theta if soft else (charge if hard else zero))
                # A true division: times the inverse, a silent neuron could land just inside a surrogate's edge at -1.
                distance = (charge - theta) / (theta if relative else one)
                through = (load(incoming, i) - later * drop) * derivative(distance, numbers) * unit
                fired = charge > theta
                grad = through + (zero if fired and hard else later)
                sum_threshold[i] -= through * (charge * unit if relative else one) + (later if fired and soft else zero)
                sum_leak[i] += grad * now[i]
                sum_scale[i] += grad * value
                sum_shift[i] += grad
                carried[i] = _at(leak, i) * grad
                store(out, i, grad * a[i])
            if static:
                for i in range(len(row)):
                    mean[i] += load(single, i)
        if static:
            out, share = grad_x[0, start:stop], one / threshold.dtype.type(steps)
            for i in range(len(out)):
                store(out, i, mean[i] * share)
                mean[i] = zero
        _end(grad_initial, carried, start)


@serial
def pack(part, parts, args):
    """Byte ``i`` takes element ``i`` of every plane, each a whole number of ``1 / window``."""
    planes, packed, window, bits = args
    for start in _tiles(len(packed), 4096, part, parts):
        out = packed[start : start + 4096]
        out[:] = 0
        for plane in range(len(planes)):
            row, factor = planes[plane, start : start + 4096], np.float32(window << plane * bits)
            for i in range(len(row)):
                value = np.float32(load(row, i))
                out[i] |= np.uint8(np.int32(value * factor if value == value else np.float32(0)))


@serial
def unpack(part, parts, args):
    planes, packed, window, bits = args
    for start in _tiles(len(packed), 4096, part, parts):
        row = packed[start : start + 4096]
        for plane in range(len(planes)):
            out, mask = planes[plane, start : start + 4096], np.uint8((1 << bits) - 1 << plane * bits)
            factor = np.float32(1 / (window << plane * bits))
            for i in range(len(row)):
                store(out, i, np.float32(row[i] & mask) * factor)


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
def lif_parallel(parts, args):
    for part in prange(parts):
        lif(np.int64(part), parts, args)


@parallel
def lif_backward_parallel(parts, args):
    for part in prange(parts):
        lif_backward(np.int64(part), parts, args)


@parallel
def pack_parallel(parts, args):
    for part in prange(parts):
        pack(np.int64(part), parts, args)


@parallel
def unpack_parallel(parts, args):
    for part in prange(parts):
        unpack(np.int64(part), parts, args)
