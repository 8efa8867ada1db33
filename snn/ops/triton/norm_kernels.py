# mypy: allow-untyped-defs, disable-error-code="assignment"
"""The Triton kernels of a batch norm, in the terms of ``kernels``.

``normalize`` and ``totals`` do all the small work before and after a neuron's kernels, for the norm and for the
neuron's values. Their first axis of programs is the row of a table: the step, or only 0 for what all steps share.
"""

import triton
import triton.language as tl

from snn.ops.triton.kernels import as_numbers, divide, load_row, load_slice, own_channels, root, tile, tile_count


@triton.jit
def moments(x, sums, x_step, N, C, BN: tl.constexpr, BC: tl.constexpr):
    """``sums`` gets a centre, and then from each program the sum of the distances from it and that of their squares.

    Distances from a value near the mean lose no digits when the mean is large.
    """
    dtype: tl.constexpr = sums.dtype.element_ty
    part, t = tl.program_id(0).to(tl.int64), tl.program_id(2)
    channel, real = own_channels(C, BC)
    spread = tl.arange(0, BN).to(tl.int64)[:, None] * tl.maximum((N - 1) // BN, 1)
    sample = load_slice(x, t, x_step, spread * C + channel[None, :], (spread < N) & real[None, :], dtype)
    centre = tl.sum(sample, 0) / tl.minimum(N, BN)
    total = tl.zeros((BN, BC), dtype)
    square = tl.zeros((BN, BC), dtype)
    for index in tl.range(tl.program_id(0), tile_count(N, BN), tl.num_programs(0), loop_unroll_factor=4):
        offsets, mask = tile(index, channel, N, C, BN)
        value = tl.where(mask, load_slice(x, t, x_step, offsets, mask, dtype) - centre[None, :], 0.0)
        total += value
        square += value * value
    own, table = sums + t.to(tl.int64) * C + channel, tl.num_programs(2).to(tl.int64) * C
    tl.store(own, centre, real & (part == 0))
    tl.store(own + (2 * part + 1) * table, tl.sum(total, 0), real)
    tl.store(own + (2 * part + 2) * table, tl.sum(square, 0), real)


@triton.jit
def moments_backward(
    grad, x, mean, offset, slope, by_step, x_step, step, T, N, C,
    SO_FAR: tl.constexpr, BN: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    """With ``SO_FAR``, a step has a share in the statistics of every later one too."""
    dtype: tl.constexpr = mean.dtype.element_ty
    channel, _ = own_channels(C, BC)
    offsets, mask = tile(tl.program_id(0), channel, N, C, BN)
    centre, level, steepness = tl.zeros((1, BC), dtype), tl.zeros((1, BC), dtype), tl.zeros((1, BC), dtype)
    for back in range(T):
        t = T - 1 - back
        row = t * by_step
        own = load_row(mean, row, channel, C), load_row(offset, row, channel, C), load_row(slope, row, channel, C)
        if SO_FAR:
            share = tl.full((1, 1), 1, dtype) / (t + 1)
            own = own[0], level + steepness * (own[0] - centre) + own[1] * share, steepness + own[2] * share
        centre, level, steepness = own
        extra = level + steepness * (load_slice(x, t, x_step, offsets, mask, dtype) - centre)
        before = load_slice(grad, t, step, offsets, mask, dtype)
        tl.store(grad + tl.cast(t, tl.int64) * step + offsets, before + extra, mask)


@triton.jit
def normalize(
    sums, affine, running, tables, values, copies, sizes, heads, tails, parts, X, R, C,
    SO_FAR: tl.constexpr, BN: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    """From the ``sums`` of ``X`` slices to the ``tables`` of mean, inverse deviation, scale and shift.

    ``affine`` is the weight, and the bias if there is one. The ``values`` go to their ``copies``, within their bounds.
    The first ``R`` rows are tracked. With ``SO_FAR``, a row's statistics cover the earlier slices too.
    """
    dtype: tl.constexpr = sums.dtype.element_ty
    numbers = as_numbers(heads, tails, dtype)
    count, samples, eps, momentum = numbers[0], numbers[1], numbers[2], numbers[3]
    row, channel = tl.program_id(0), own_channels(C, BC)[0]
    own, mask = row.to(tl.int64) * C + channel[None, :], (channel < C)[None, :]
    first, last, table = 0 if SO_FAR else row % X, row % X, tl.cast(X, tl.int64) * C
    centre, offset, square = load_row(sums, first, channel, C), tl.zeros((1, BC), dtype), tl.zeros((1, BC), dtype)
    for t in range(first, last + 1):
        source, apart = sums + tl.cast(t, tl.int64) * C, load_row(sums, t, channel, C) - centre
        distance = divide(_total(source + table, 2 * table, parts, channel, C, BN), count)
        square += divide(_total(source + 2 * table, 2 * table, parts, channel, C, BN), count)
        offset, square = offset + distance + apart, square + apart * (2 * distance + apart)
    if SO_FAR:
        offset, square, samples = offset / (last + 1), square / (last + 1), samples * (row + 1)
    var = square - offset * offset
    mean, var = centre + offset, tl.where(var < 0, 0.0, var)
    inverse = divide(tl.full((1, 1), 1, dtype), root(var + eps))
    scale = tl.load(affine[0] + own, mask).to(dtype) * inverse
    shift = -mean * scale
    if len(affine) > 1:
        shift += tl.load(affine[1] + own, mask).to(dtype)
    results = (mean, inverse, scale, shift)
    for i in tl.static_range(4):
        tl.store(tables[i] + own, results[i], mask)
    _track(running[0] + own, mask & (row < R), mean, momentum)
    _track(running[1] + own, mask & (row < R), var * divide(samples, samples - 1), momentum)

    program, programs = row * tl.num_programs(1) + tl.program_id(1), tl.num_programs(0) * tl.num_programs(1)
    for i in tl.static_range(len(values)):
        low, high = numbers[4 + 2 * i], numbers[5 + 2 * i]
        for index in range(program, tile_count(sizes[i], BC), programs):
            at = index * BC + tl.arange(0, BC)[None, :]
            value = tl.load(values[i] + at, at < sizes[i]).to(dtype)
            tl.store(copies[i] + at, tl.where(value < low, low, tl.where(value > high, high, value)), at < sizes[i])


@triton.jit
def totals(
    means, partials, strides, tables, grad_affine, slopes, values, grads, steps, widths, heads, tails, parts, R, C,
    BN: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    """From the ``partials`` of the ``values``, the scale and the shift to the parameters' gradients.

    The norm has ``R`` rows. Its ``tables`` are the deviation's inverse and the scale, and its ``slopes`` are the offset
    and the slope that ``moments_backward`` takes.
    """
    dtype: tl.constexpr = means.dtype.element_ty
    numbers = as_numbers(heads, tails, dtype)
    row, channel = tl.program_id(0), own_channels(C, BC)[0]
    start = row.to(tl.int64) * C
    own, mask = start + channel[None, :], (channel < C)[None, :]
    for i in tl.static_range(len(values)):
        low, high = numbers[1 + 2 * i], numbers[2 + 2 * i]
        if (row < steps[i]) & (widths[i] == C):
            total = _total(partials[i] + start, strides[i], parts, channel, C, BN)
            _store_gated(grads[i] + own, total, tl.load(values[i] + own, mask), low, high, mask)
        elif (row < steps[i]) & (tl.program_id(1) == 0):
            total = tl.zeros((1, BC), dtype)
            for first in range(0, C, BC):
                total += _total(partials[i] + start, strides[i], parts, first + tl.arange(0, BC), C, BN)
            at = row + tl.zeros((1, 1), tl.int32)
            _store_gated(grads[i] + at, tl.sum(total, 1)[:, None], tl.load(values[i] + at), low, high, at >= 0)
    if row < R:
        mean, inverse = load_row(means, row, channel, C), load_row(tables[0], row, channel, C)
        scale = load_row(tables[1], row, channel, C)
        grad_shift = _total(partials[len(values) + 1] + start, strides[len(values) + 1], parts, channel, C, BN)
        grad_scale = _total(partials[len(values)] + start, strides[len(values)], parts, channel, C, BN)
        grad_weight = (grad_scale - mean * grad_shift) * inverse
        tl.store(grad_affine[0] + own, grad_weight, mask)
        if len(grad_affine) > 1:
            tl.store(grad_affine[1] + own, grad_shift, mask)
        tl.store(slopes[0] + own, divide(-scale * grad_shift, numbers[0]), mask)
        tl.store(slopes[1] + own, divide(-scale * inverse * grad_weight, numbers[0]), mask)


@triton.jit
def _total(partial, stride, parts, channel, C, BN: tl.constexpr):
    """The sum of ``parts`` rows that lie ``stride`` apart."""
    total = tl.zeros((BN, channel.shape[0]), partial.dtype.element_ty)
    for first in tl.range(0, parts, BN, loop_unroll_factor=4):
        part = (first + tl.arange(0, BN)).to(tl.int64)[:, None]
        total += tl.load(partial + part * stride + channel[None, :], (part < parts) & (channel < C)[None, :], other=0.0)
    return tl.sum(total, 0)[None, :]


@triton.jit
def _track(running, mask, batch, momentum):
    """As ``torch.lerp``, which is exact at both ends."""
    old = tl.load(running, mask).to(batch.dtype)
    new = tl.where(momentum < 0.5, old + momentum * (batch - old), batch - (batch - old) * (1 - momentum))
    tl.debug_barrier()  # Several threads read each value.
    tl.store(running, new, mask)


@triton.jit
def _store_gated(target, grad, value, low, high, mask):
    """The gradient of ``bounded``."""
    tl.store(target, tl.where(tl.where(grad > 0, value <= low, value >= high), 0.0, grad), mask)
