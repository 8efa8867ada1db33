# mypy: allow-untyped-defs, disable-error-code="assignment"
"""The Triton kernels. Triton takes their types from the arguments, so only compile-time constants are annotated.

Activations are ``[T, N, C]``; ``x_step`` is 0 where one slice serves all steps of a static input. A program holds a
tile of ``BN`` rows and ``BC`` channels, with its membranes in registers. Programs that sum walk over many tiles, and
each adds to a row of its own, so sums are the same in every run. Offsets are 64-bit. With ``LEAKS``, each channel has
a leak of its own.
"""

import triton
import triton.language as tl

inlined = triton.jit


@inlined
def where(condition, a, b):
    return tl.where(condition, a, b)


@inlined
def absolute(x):
    return tl.abs(x)


@inlined
def exp(x):
    return tl.exp(x)


@inlined
def log(x):
    return tl.log(x)


@inlined
def sqrt(x):
    return tl.sqrt(x)


@inlined
def sin(x):
    return tl.sin(x)


@inlined
def cos(x):
    return tl.cos(x)


@inlined
def erf(x):
    return tl.erf(x)


@inlined
def derivative(x, n):
    """The straight-through surrogate. ``specialize`` puts any other in its place."""
    return n[1]


@inlined
def _divide(a, b):
    """Rounded as in PyTorch. In float32, Triton's ``/`` is approximate, and could cross a surrogate's edge."""
    a, b = tl.broadcast(a, b)
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b


@inlined
def _tile_count(N, BN: tl.constexpr):
    return (N - 1) // BN + 1  # tl.cdiv overflows just under 2^31.


@inlined
def _channels(C, BC: tl.constexpr):
    channel = tl.program_id(1) * BC + tl.arange(0, BC)
    return channel, channel < C


@inlined
def _tile(index, channel, N, C, BN: tl.constexpr):
    row = tl.cast(index, tl.int64) * BN + tl.arange(0, BN)
    return row[:, None] * C + channel[None, :], (row < N)[:, None] & (channel < C)[None, :]


@inlined
def _windows(index, channel, N, C, W, BN: tl.constexpr):
    """As ``_tile``, but each four rows are the pixels of one window of a pool. Also gives that window's offsets."""
    row = tl.cast(index, tl.int64) * BN + tl.arange(0, BN)
    window = row // 4
    pixel = (window + window // (W // 2) * (W // 2)) * 2 + row // 2 % 2 * W + row % 2
    mask = (row < N)[:, None] & (channel < C)[None, :]
    return pixel[:, None] * C + channel[None, :], mask, window[:, None] * C + channel[None, :]


@inlined
def _row(table, t, channel, C):
    """Row ``t`` of a ``[T, C]`` table, shaped to broadcast over a tile."""
    return tl.load(table + t * C + channel, channel < C, other=1.0)[None, :]


@inlined
def _slice(tensor, t, step, offsets, mask, dtype: tl.constexpr):
    return tl.load(tensor + tl.cast(t, tl.int64) * step + offsets, mask, other=0.0).to(dtype)


@inlined
def _reset(charge, theta, RESET: tl.constexpr):
    if RESET == "soft":
        charge = tl.where(charge > theta, charge - theta, charge)
    if RESET == "hard":
        charge = tl.where(charge > theta, charge - charge, charge)
    return charge


@triton.jit
def moments(x, centre, sums, squares, x_step, N, C, BN: tl.constexpr, BC: tl.constexpr):
    dtype: tl.constexpr = centre.dtype.element_ty
    t = tl.program_id(2)
    channel, real = _channels(C, BC)
    offset = _row(centre, t, channel, C)
    total = tl.zeros((BN, BC), dtype)
    square = tl.zeros((BN, BC), dtype)
    for index in range(tl.program_id(0), _tile_count(N, BN), tl.num_programs(0)):
        offsets, mask = _tile(index, channel, N, C, BN)
        value = tl.where(mask, _slice(x, t, x_step, offsets, mask, dtype) - offset, 0.0)
        total += value
        square += value * value
    own = (tl.program_id(0).to(tl.int64) * tl.num_programs(2) + t) * C + channel
    tl.store(sums + own, tl.sum(total, 0), real)
    tl.store(squares + own, tl.sum(square, 0), real)


@triton.jit
def moments_backward(grad, x, mean, offset, slope, x_step, step, T, N, C, BN: tl.constexpr, BC: tl.constexpr):
    dtype: tl.constexpr = mean.dtype.element_ty
    channel, _ = _channels(C, BC)
    offsets, mask = _tile(tl.program_id(0), channel, N, C, BN)
    for t in range(T):
        centred = _slice(x, t, x_step, offsets, mask, dtype) - _row(mean, t, channel, C)
        extra = _row(offset, t, channel, C) + _row(slope, t, channel, C) * centred
        tl.store(
            grad + tl.cast(t, tl.int64) * step + offsets, _slice(grad, t, step, offsets, mask, dtype) + extra, mask
        )


@triton.jit
def lif(
    x, scale, shift, threshold, leak, initial, spikes, final, x_step, step, T, N, C, W,
    POOL: tl.constexpr, STATE: tl.constexpr, RESET: tl.constexpr, LEAKS: tl.constexpr,
    BN: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = scale.dtype.element_ty
    channel, _real = _channels(C, BC)
    if POOL:
        offsets, mask, _pooled = _windows(tl.program_id(0), channel, N, C, W, BN)
        out, out_mask = _tile(tl.program_id(0), channel, N // 4, C, BN // 4)
    else:
        offsets, mask = _tile(tl.program_id(0), channel, N, C, BN)
        out, out_mask = offsets, mask
    theta = _row(threshold, 0, channel, C)
    decay = _row(leak, 0, channel, C) if LEAKS else tl.load(leak)
    membrane = tl.load(initial + offsets, mask, other=0.0) if STATE else tl.zeros((BN, BC), dtype)
    for t in range(T):
        value = _slice(x, t, x_step, offsets, mask, dtype)
        charge = decay * membrane + (value * _row(scale, t, channel, C) + _row(shift, t, channel, C))
        fired = tl.where(charge > theta, 1.0, tl.where(charge <= theta, 0.0, charge + theta))  # else that sum is NaN
        if POOL:
            pooled = tl.sum(tl.reshape(fired, (BN // 4, 4, BC)), 1) * 0.25
            tl.store(spikes + tl.cast(t, tl.int64) * (step // 4) + out, pooled, out_mask)
        else:
            tl.store(spikes + tl.cast(t, tl.int64) * step + out, fired, out_mask)
        membrane = _reset(charge, theta, RESET)
    if STATE:
        tl.store(final + offsets, membrane, mask)


@triton.jit
def lif_backward(
    x, scale, shift, threshold, leak, initial, grad_spikes, grad_final, grad_x, grad_initial,
    grad_scale, grad_shift, grad_threshold, grad_leak, scratch, heads, tails, x_step, step, T, N, C, W,
    POOL: tl.constexpr, STATE: tl.constexpr, RESET: tl.constexpr, DETACH: tl.constexpr, RELATIVE: tl.constexpr,
    STATIC: tl.constexpr, LEAKS: tl.constexpr, BN: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = scale.dtype.element_ty
    channel, real = _channels(C, BC)
    theta = _row(threshold, 0, channel, C)
    decay = _row(leak, 0, channel, C) if LEAKS else tl.load(leak)
    numbers = ()
    for i in tl.static_range(len(heads)):  # Arguments are float32, so a float64 comes in two parts.
        numbers = numbers + (tl.full((1, 1), heads[i], dtype) + tl.full((1, 1), tails[i], dtype),)  # noqa: RUF005

    # The membrane that each step starts from goes to this program's own scratch, so that T costs no registers.
    part = tl.program_id(0).to(tl.int64)
    before = scratch + (part * tl.num_programs(1) + tl.program_id(1)) * T * BN * BC
    before += tl.arange(0, BN)[:, None] * BC + tl.arange(0, BC)[None, :]
    sum_threshold = tl.zeros((BN, BC), dtype)
    sum_leak = tl.zeros((BN, BC), dtype)
    for index in range(tl.program_id(0), _tile_count(N, BN), tl.num_programs(0)):
        if POOL:
            offsets, mask, pooled = _windows(index, channel, N, C, W, BN)
        else:
            offsets, mask = _tile(index, channel, N, C, BN)
        membrane = tl.load(initial + offsets, mask, other=0.0) if STATE else tl.zeros((BN, BC), dtype)
        for t in range(T):
            tl.store(before + t * BN * BC, membrane)
            value = _slice(x, t, x_step, offsets, mask, dtype)
            charge = decay * membrane + (value * _row(scale, t, channel, C) + _row(shift, t, channel, C))
            membrane = _reset(charge, theta, RESET)
        tl.debug_barrier()

        later = tl.load(grad_final + offsets, mask, other=0.0) if STATE else tl.zeros((BN, BC), dtype)
        sum_x = tl.zeros((BN, BC), dtype)
        for back in range(T):
            t = T - 1 - back
            membrane, gain = tl.load(before + t * BN * BC), _row(scale, t, channel, C)
            value = _slice(x, t, x_step, offsets, mask, dtype)
            charge = decay * membrane + (value * gain + _row(shift, t, channel, C))
            if POOL:
                through = _slice(grad_spikes, t, step // 4, pooled, mask, dtype) * 0.25
            else:
                through = _slice(grad_spikes, t, step, offsets, mask, dtype)
            if not DETACH and RESET != "none":
                through -= later * (theta if RESET == "soft" else charge)
            if RELATIVE:
                through = tl.where(mask, through * derivative(_divide(charge - theta, theta), numbers) / theta, 0.0)
                sum_threshold -= through * (charge / theta)
            else:
                through = tl.where(mask, through * derivative(charge - theta, numbers), 0.0)
                sum_threshold -= through
            if RESET == "soft":
                sum_threshold -= tl.where(charge > theta, later, 0.0)
            if RESET == "hard":
                later = tl.where(charge > theta, 0.0, later)
            grad = through + later
            sum_leak += grad * membrane
            later = decay * grad
            if STATIC:
                sum_x += grad * gain
            else:
                tl.store(grad_x + tl.cast(t, tl.int64) * step + offsets, grad * gain, mask)
            own = (part * T + t) * C + channel
            # Several threads hold each sum. A load and a store would race; an atomic is done by one of them.
            tl.atomic_add(grad_scale + own, tl.sum(grad * value, 0), real, sem="relaxed")
            tl.atomic_add(grad_shift + own, tl.sum(grad, 0), real, sem="relaxed")
        if STATIC:
            tl.store(grad_x + offsets, sum_x / T, mask)
        if STATE:
            tl.store(grad_initial + offsets, later, mask)
        tl.debug_barrier()  # The next tile reuses the scratch, and adds to the sums after this one.
    tl.store(grad_threshold + part * C + channel, tl.sum(sum_threshold, 0), real)
    tl.store(grad_leak + part * C + channel, tl.sum(sum_leak, 0), real)


@triton.jit
def pack(planes, packed, size, WINDOW: tl.constexpr, BITS: tl.constexpr, BN: tl.constexpr, BC: tl.constexpr):
    """Byte ``i`` takes element ``i`` of every plane, each a whole number of ``1 / WINDOW``."""
    offsets = tl.program_id(0).to(tl.int64) * (BN * BC) + tl.arange(0, BN * BC)
    byte = tl.zeros((BN * BC,), tl.int32)
    for plane in tl.static_range(8 // BITS):
        value = _slice(planes, plane, size, offsets, offsets < size, tl.float32)
        byte |= tl.where(value == value, value * WINDOW, 0.0).to(tl.int32) << (plane * BITS)
    tl.store(packed + offsets, byte.to(tl.uint8), offsets < size)


@triton.jit
def unpack(planes, packed, size, WINDOW: tl.constexpr, BITS: tl.constexpr, BN: tl.constexpr, BC: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * (BN * BC) + tl.arange(0, BN * BC)
    byte = tl.load(packed + offsets, offsets < size, other=0).to(tl.int32)
    for plane in tl.static_range(8 // BITS):
        count = (byte >> (plane * BITS)) & ((1 << BITS) - 1)
        tl.store(
            planes + tl.cast(plane, tl.int64) * size + offsets, count.to(tl.float32) * (1 / WINDOW), offsets < size
        )
