# mypy: allow-untyped-defs
"""3 x 3 convolutions by Winograd's F(4 x 4, 3 x 3), with a quarter of the multiplications (Lavin and Gray, 2016).

An image is cut into tiles of 4 x 4 outputs. Each is transformed to 36 planes, in which the convolution is a matrix
product over the channels. A worker takes ``BLOCK`` tiles at a time through all of that, so the planes stay in its
cache. Images are flat and channels-last, and ``shape`` is ``(images, height, width)``.
"""

import numpy as np
from numba import njit, prange
from numba.core.codegen import get_host_cpu_features
from numba.core.config import CPU_FEATURES

from snn.ops.winograd.vectors import fma, item, prefetch, read, write, zeros

inlined = njit(error_model="numpy", forceinline=True)
serial = njit(error_model="numpy", nogil=True, cache=True)
parallel = njit(error_model="numpy", nogil=True, cache=True, parallel=True)

LANES = 16 if "+avx512f" in (get_host_cpu_features() if CPU_FEATURES is None else CPU_FEATURES) else 8
ROWS, PANEL = 8 if LANES == 16 else 6, 2 * LANES  # the part of a product whose sums fit the registers
BLOCK = 48
PACE = -(-ROWS * PANEL // BLOCK)  # to prefetch a whole panel in the products that use the one before
GAP = 16  # after each plane, so that the 36 do not compete for one set of the cache

# The points are 0, ±A, ±B and infinity. These lose a third as much to rounding as the usual ±1 and ±2.
A, B = 0.625, 1.5


@inlined
def _to_planes(d0, d1, d2, d3, d4, d5):
    even_a, odd_a = fma(-B * B, d2, d4), fma(-B * B, d1, d3)
    even_b, odd_b = fma(-A * A, d2, d4), fma(-A * A, d1, d3)
    first, last = fma(-A * A, fma(-B * B, d0, d2), even_a), fma(-A * A, odd_a, fma(-B * B, d3, d5))
    return first, fma(A, odd_a, even_a), fma(-A, odd_a, even_a), fma(B, odd_b, even_b), fma(-B, odd_b, even_b), last


@inlined
def _from_planes(m0, m1, m2, m3, m4, m5):
    even_a, odd_a, even_b, odd_b = m1 + m2, m1 - m2, m3 + m4, m3 - m4
    last = fma(A * A * A, odd_a, fma(B * B * B, odd_b, m5))
    return m0 + even_a + even_b, fma(A, odd_a, B * odd_b), fma(A * A, even_a, B * B * even_b), last


@inlined
def _from_planes_backward(g0, g1, g2, g3):
    even_a, odd_a, even_b, odd_b = fma(A * A, g2, g0), fma(A * A, g3, g1), fma(B * B, g2, g0), fma(B * B, g3, g1)
    return g0, fma(A, odd_a, even_a), fma(-A, odd_a, even_a), fma(B, odd_b, even_b), fma(-B, odd_b, even_b), g3


@inlined
def _read4(array, at, step):
    first, second = read(array, at, LANES), read(array, at + step, LANES)
    return first, second, read(array, at + 2 * step, LANES), read(array, at + 3 * step, LANES)


@inlined
def _read6(array, at, step):
    return _read4(array, at, step) + (read(array, at + 4 * step, LANES), read(array, at + 5 * step, LANES))  # noqa: RUF005


@inlined
def _write(array, at, step, vectors):
    for index, vector in enumerate(vectors):
        write(array, at + index * step, vector)


@inlined
def _corner(tile, shape):
    """The image, row and column of a tile's first output."""
    rows, columns = (shape[1] + 3) // 4, (shape[2] + 3) // 4
    return tile // (rows * columns), tile // columns % rows * 4, tile % columns * 4


@inlined
def _cut(patch, side, x, channels, pitch, shape, tile):
    """Copy a tile of 4 x 4 pixels, or with its border of 6 x 6, padded with zeros. Pixels lie ``pitch`` apart."""
    image, top, left = _corner(tile, shape)
    for i in range(side):
        for j in range(side):
            row, column, to = top + i - (side - 4) // 2, left + j - (side - 4) // 2, (i * 6 + j) * channels
            inside = image < shape[0] and 0 <= row < shape[1] and 0 <= column < shape[2]
            at = ((image * shape[1] + row) * shape[2] + column) * pitch
            for c in range(0, channels, LANES):
                write(patch, to + c, read(x, at + c, LANES) if inside else zeros(LANES))


@serial
def _transform_input(planes, patch, x, channels, shape, first):
    plane = BLOCK * channels + GAP
    for tile in range(BLOCK):
        _cut(patch, 6, x, channels, channels, shape, first + tile)
        for at in range(0, 6 * channels, LANES):
            _write(patch, at, 6 * channels, _to_planes(*_read6(patch, at, 6 * channels)))
        for i in range(6):
            for c in range(0, channels, LANES):
                row = _to_planes(*_read6(patch, 6 * i * channels + c, channels))
                _write(planes, 6 * i * plane + tile * channels + c, plane, row)


@serial
def _transform_gradient(planes, patch, grad, channels, pitch, shape, first):
    plane = BLOCK * channels + GAP
    for tile in range(BLOCK):
        _cut(patch, 4, grad, channels, pitch, shape, first + tile)
        for at in range(0, 4 * channels, LANES):
            _write(patch, at, 6 * channels, _from_planes_backward(*_read4(patch, at, 6 * channels)))
        for i in range(6):
            for c in range(0, channels, LANES):
                row = _from_planes_backward(*_read4(patch, 6 * i * channels + c, channels))
                _write(planes, 6 * i * plane + tile * channels + c, plane, row)


@serial
def _transform_output(planes, patch, out, channels, shape, first):
    plane = BLOCK * channels + GAP
    for tile in range(BLOCK):
        image, top, left = _corner(first + tile, shape)
        if image >= shape[0]:
            return
        for j in range(6):
            for c in range(0, channels, LANES):
                column = _from_planes(*_read6(planes, j * plane + tile * channels + c, 6 * plane))
                _write(patch, j * channels + c, 6 * channels, column)
        for i in range(min(4, shape[1] - top)):
            at = ((image * shape[1] + top + i) * shape[2] + left) * channels
            for c in range(0, channels, LANES):
                for j, pixel in enumerate(_from_planes(*_read6(patch, 6 * i * channels + c, channels))):
                    if left + j < shape[2]:
                        write(out, at + j * channels + c, pixel)


@inlined
def _multiply(out, to, out_row, rows, add, a, at, a_row, a_step, b, bt, b_step, depth, ahead):
    """``ROWS`` by ``PANEL`` of a matrix product, of which the first ``rows`` are written to ``out`` or added to it.

    The weights or their sums exceed the cache, so it meanwhile fetches those from ``ahead`` on.
    """
    s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = zeros(PANEL)
    for _ in range(depth):
        panel = read(b, bt, PANEL)
        prefetch(out if add else b, ahead)
        s0, s1 = fma(item(a, at), panel, s0), fma(item(a, at + a_row), panel, s1)
        s2, s3 = fma(item(a, at + 2 * a_row), panel, s2), fma(item(a, at + 3 * a_row), panel, s3)
        s4, s5 = fma(item(a, at + 4 * a_row), panel, s4), fma(item(a, at + 5 * a_row), panel, s5)
        if ROWS == 8:
            s6, s7 = fma(item(a, at + 6 * a_row), panel, s6), fma(item(a, at + 7 * a_row), panel, s7)
        at, bt, ahead = at + a_step, bt + b_step, ahead + PACE
    for row, total in enumerate((s0, s1, s2, s3, s4, s5, s6, s7)):
        if row < rows:
            write(out, to + row * out_row, read(out, to + row * out_row, PANEL) + total if add else total)


@inlined
def _blocks(shape, part, parts):
    count = (shape[0] * ((shape[1] + 3) // 4) * ((shape[2] + 3) // 4) + BLOCK - 1) // BLOCK
    return range(count * part // parts * BLOCK, count * (part + 1) // parts * BLOCK, BLOCK)


@serial
def convolve(part, parts, args):
    """``weights`` is ``[36, outputs / PANEL, inputs, PANEL]``."""
    x, weights, out, before, after, patch, images, height, width, inputs, outputs = args
    shape, before, after, patch = (images, height, width), before[part], after[part], patch[part]
    for first in _blocks(shape, part, parts):
        _transform_input(before, patch, x, inputs, shape, first)
        for plane in range(36):
            source, target = plane * (BLOCK * inputs + GAP), plane * (BLOCK * outputs + GAP)
            for k in range(0, outputs, PANEL):
                panel = (plane * outputs + k) * inputs
                for tile in range(0, BLOCK, ROWS):
                    to, at = target + tile * outputs + k, source + tile * inputs
                    ahead = panel + (PANEL + tile // ROWS * PACE) * inputs
                    _multiply(
                        after, to, outputs, ROWS, False, before, at, inputs, 1, weights, panel, PANEL, inputs, ahead
                    )
        _transform_output(after, patch, out, outputs, shape, first)


@serial
def weight_gradient(part, parts, args):
    """Adds to this part's ``sums``, laid out as ``convolve``'s weights, for one of ``groups`` of ``outputs``."""
    x, grad, sums, groups, before, after, patch, images, height, width, inputs, outputs = args
    shape, before, after, patch, sums = (images, height, width), before[part], after[part], patch[part], sums[part]
    for first in _blocks(shape, part // groups, parts // groups):
        _transform_input(before, patch, x, inputs, shape, first)
        _transform_gradient(after, patch, grad[part % groups * outputs :], outputs, groups * outputs, shape, first)
        for plane in range(36):
            source, target = plane * (BLOCK * inputs + GAP), plane * (BLOCK * outputs + GAP)
            for k in range(0, outputs, PANEL):
                for c in range(0, inputs, ROWS):
                    to, at, bt = (plane * outputs + k) * inputs + c * PANEL, source + c, target + k
                    rows, ahead = min(ROWS, inputs - c), to + 16 * PANEL  # The rest read at most into the GAP.
                    _multiply(sums, to, PANEL, rows, True, before, at, 1, inputs, after, bt, outputs, BLOCK, ahead)


@parallel
def convolve_parallel(parts, args):
    for part in prange(parts):
        convolve(np.int64(part), parts, args)


@parallel
def weight_gradient_parallel(parts, args):
    for part in prange(parts):
        weight_gradient(np.int64(part), parts, args)
