# mypy: allow-untyped-defs, disable-error-code="assignment"
# ruff: noqa: RUF005
"""The neurons' Triton kernels. They take their types from the arguments, so only constants are annotated.

Activations are ``[T, N, C]``; ``x_step`` is 0 where one slice serves all steps of a static input. A program holds a
tile of ``BN`` rows and ``BC`` channels. Programs that sum walk over many tiles, and each adds to a row of its own, so
sums are the same in every run. Offsets are 64-bit. A program keeps its ``S`` state variables in registers.

``specialize`` adds a neuron's ``hold``, ``read``, ``advance`` and ``retreat``, as ``source`` writes them.
"""

import triton
import triton.language as tl

inlined = triton.jit


@inlined
def divide(a, b):
    """Rounded as in PyTorch. In float32, Triton's ``/`` is approximate, and could cross a surrogate's edge."""
    a, b = tl.broadcast(a, b)
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b


@inlined
def root(x):
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@inlined
def tile_count(N, BN):
    return (N - 1) // BN + 1  # tl.cdiv overflows just under 2^31.


@inlined
def own_channels(C, BC: tl.constexpr):
    channel = tl.program_id(1) * BC + tl.arange(0, BC)
    return channel, channel < C


@inlined
def tile(index, channel, N, C, BN: tl.constexpr):
    row = tl.cast(index, tl.int64) * BN + tl.arange(0, BN)
    if channel.shape[0] == 1:  # Triton would not see that the rows are neighbours, and load each by itself.
        offsets, mask = row[:, None], (row < N)[:, None]
    else:
        offsets, mask = row[:, None] * C + channel[None, :], (row < N)[:, None] & (channel < C)[None, :]
    return offsets, mask


@inlined
def load_row(table, t, channel, C):
    """Row ``t`` of a ``[T, C]`` table, shaped to broadcast over a tile."""
    return tl.load(table + tl.cast(t, tl.int64) * C + channel, channel < C, other=1.0)[None, :]


@inlined
def load_slice(tensor, t, step, offsets, mask, dtype: tl.constexpr):
    return tl.load(tensor + tl.cast(t, tl.int64) * step + offsets, mask, other=None if mask is None else 0.0).to(dtype)


@inlined
def as_numbers(heads, tails, dtype: tl.constexpr):
    numbers = ()
    for i in tl.static_range(len(heads)):  # Arguments are float32, so a float64 comes in parts.
        tail = tl.full((1, 1), tails[i], dtype) + tl.full((1, 1), tails[len(heads) + i], dtype)
        numbers = numbers + (tl.full((1, 1), heads[i], dtype) + tail,)
    return numbers


hold = read = advance = retreat = inlined


@inlined
def _columns(BC: tl.constexpr, RUN: tl.constexpr):
    """Triton gives a thread as many neighbours as it knows of. With few, the rest of its share lies in other rows,
    and a pool or a sum over those needs no other thread."""
    run: tl.constexpr = RUN if RUN < BC else BC  # In Triton 3.5, min gives no constant.
    return tl.max_contiguous(tl.multiple_of(tl.arange(0, BC), run), run)


@inlined
def _stirred(bits, SHIFT: tl.constexpr, FACTOR: tl.constexpr):
    return (bits ^ (bits >> SHIFT)) * tl.full((1, 1), FACTOR, tl.uint32)


@inlined
def _fused(a, b, c):
    shape: tl.constexpr = (a + b + c).shape
    return tl.fma(tl.broadcast_to(a, shape), tl.broadcast_to(b, shape), tl.broadcast_to(c, shape))


@inlined
def _windows(index, channel, M, C, H, W, GROUP: tl.constexpr, COUNT: tl.constexpr, PIXELS: tl.constexpr):
    """Offsets and a mask in a pool's input, and in its output, for tile ``index`` of ``M`` rows in all. It has the
    first pixel of ``COUNT`` windows, then the second, up to ``PIXELS``."""
    row, across, down = tl.arange(0, PIXELS * COUNT), (W + 1) // 2, (H + 1) // 2
    window, place = tl.cast(index, tl.int64) * COUNT + row % COUNT, row // COUNT
    image, y, x = window // across // down, window // across % down, window % across
    pixel_y, pixel_x, tall = 2 * y + place // 2, 2 * x + place % 2, H // (GROUP // 2)
    pixel, pooled = (image * H + pixel_y) * W + pixel_x, (image * tall + y) * (W // 2) + x
    inside, whole = (pixel_y < H) & (pixel_x < W), (y < tall) & (x < W // 2)
    real = (window < M // GROUP)[:, None] & (channel < C)[None, :]
    offsets, out = pixel[:, None] * C + channel[None, :], pooled[:, None] * C + channel[None, :]
    return offsets, inside[:, None] & real, out, whole[:, None] & real


@inlined
def _first_of_largest(fired, GROUP: tl.constexpr):
    """Whether each is the one of its window that PyTorch's pool takes: the first of equals, or else the last NaN."""
    windows = tl.reshape(fired, (GROUP, fired.shape[0] // GROUP, fired.shape[1]))
    place = tl.arange(0, GROUP)[:, None, None]
    rank = tl.where(windows == tl.max(windows, 0, keep_dims=True), GROUP - place, 0)
    rank = tl.where(windows == windows, rank, GROUP + 1 + place)
    return tl.reshape(rank == tl.max(rank, 0, keep_dims=True), fired.shape)


@inlined
def _one(table, t, channel, C):
    return tl.load(table + t + tl.zeros((1, 1), tl.int32))


@inlined
def _state(source, step, offsets, mask, S: tl.constexpr, GIVEN: tl.constexpr):
    """``S`` variables: the first ``GIVEN`` lie ``step`` apart, and the others are zeros."""
    dtype: tl.constexpr = source.dtype.element_ty
    state = ()
    for i in tl.static_range(S):
        state = state + (
            load_slice(source, i, step, offsets, mask, dtype) if i < GIVEN else tl.zeros(offsets.shape, dtype),
        )
    return state


@inlined
def _keep(state, target, step, offsets, mask, COUNT: tl.constexpr):
    for i in tl.static_range(COUNT):
        tl.store(target + tl.cast(i, tl.int64) * step + offsets, state[i], mask)


@inlined
def _mixed(state, matrix, exchange, channel, C, BN: tl.constexpr, BC: tl.constexpr):
    """``state`` with its last variable times ``matrix``. The sum's order is fixed, so backward finds the same."""
    rows = exchange + tl.arange(0, BN)[:, None] * BC
    tl.store(rows + channel[None, :], state[len(state) - 1])
    tl.debug_barrier()
    total = tl.zeros((BN, BC), exchange.dtype.element_ty)
    spikes = exchange if BN == 1 else rows  # As a tensor, one spike would send a wide row through shared memory.
    weights = matrix + channel[None, :]
    for source in tl.range(0, C, loop_unroll_factor=8):
        total += tl.load(spikes + source) * tl.load(weights + source * C, (channel < C)[None, :], other=0.0)
    tl.debug_barrier()
    mixed = ()
    for i in tl.static_range(len(state) - 1):
        mixed = mixed + (state[i],)
    return mixed + (total,)


@triton.jit
def scan(
    x, initial, outgoing, tables, heads, tails, outputs, final, scratch, x_step, step, T, N, C, M, H, W, out_step,
    GROUP: tl.constexpr, LARGEST: tl.constexpr,
    S: tl.constexpr, RECURRENT: tl.constexpr, INITIAL: tl.constexpr, FINAL: tl.constexpr,
    RUN: tl.constexpr, STAGES: tl.constexpr, BN: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = initial.dtype.element_ty
    channel = tl.program_id(1) * BC + _columns(BC, RUN if GROUP > 1 else BC)
    if GROUP > 1:
        offsets, mask, _out, _out_mask = _windows(tl.program_id(0), channel, M, C, H, W, GROUP, BN // GROUP, GROUP)
        _in, _in_mask, out, out_mask = _windows(tl.program_id(0), channel, M, C, H, W, GROUP, BN // GROUP, 1)
    else:
        offsets, mask = tile(tl.program_id(0), channel, N, C, BN)
        out, out_mask = offsets, mask
    numbers, held = as_numbers(heads, tails, dtype), hold(tables, channel, C)
    state = _state(initial, step, offsets, mask, S, INITIAL)
    for t in tl.range(T, num_stages=STAGES):
        value = load_slice(x, t, x_step, offsets, mask, dtype)
        if RECURRENT:
            state = _mixed(state, outgoing, scratch + tl.program_id(0).to(tl.int64) * (BN * BC), channel, C, BN, BC)
        fired, state = advance(value, offsets, state, read(tables, held, t, channel, C), numbers)
        if GROUP > 1:
            windows = tl.reshape(fired, (GROUP, BN // GROUP, BC))
            if LARGEST:  # tl.max passes over a NaN.
                fired = tl.max(windows, 0) + tl.sum(tl.where(windows == windows, 0.0, windows), 0)
            else:
                fired = tl.sum(windows, 0) * (1 / GROUP)
        tl.store(outputs + tl.cast(t, tl.int64) * out_step + out, fired, out_mask)
    _keep(state, final, step, offsets, mask, FINAL)


@triton.jit
def scan_backward(
    x, initial, outgoing, tables, heads, tails, grad_outputs, grad_final, grad_x, grad_initial,
    incoming, previous, grad_feedback, fixed_sums, timed_sums, scratch, slots, segment, x_step, step, T, N, C,
    M, H, W, out_step, GROUP: tl.constexpr, LARGEST: tl.constexpr,
    S: tl.constexpr, RECURRENT: tl.constexpr, INITIAL: tl.constexpr, FINAL: tl.constexpr,
    STATIC: tl.constexpr, TO_INITIAL: tl.constexpr, DETACHED: tl.constexpr, FIXED: tl.constexpr, TIMED: tl.constexpr,
    RUN: tl.constexpr, STAGES: tl.constexpr, BN: tl.constexpr, BC: tl.constexpr,
):  # fmt: skip
    """Earlier states go to this program's own slots, as ``segments`` describes, so that T costs no registers."""
    dtype: tl.constexpr = initial.dtype.element_ty
    channel = tl.program_id(1) * BC + _columns(BC, RUN)
    numbers, held, real = as_numbers(heads, tails, dtype), hold(tables, channel, C), channel < C
    part = tl.program_id(0).to(tl.int64)
    timed_sums += part * TIMED * T * C + channel
    for row in range(TIMED * T):
        tl.store(timed_sums + tl.cast(row, tl.int64) * C, 0.0, real)
    exchange = scratch + (part * tl.num_programs(1) + tl.program_id(1)) * (slots * S + 1) * (BN * BC)
    own = BN * BC + tl.arange(0, BN)[:, None] * BC + _columns(BC, RUN)[None, :]
    count = tile_count(T, segment)
    totals = _state(initial, 0, own, None, FIXED, 0)
    for index in range(tl.program_id(0), tile_count(M, BN), tl.num_programs(0)):
        if GROUP > 1:
            offsets, mask, out, out_mask = _windows(index, channel, M, C, H, W, GROUP, BN // GROUP, GROUP)
        else:
            offsets, mask = tile(index, channel, N, C, BN)
            out, out_mask = offsets, mask
        state = _state(initial, step, offsets, mask, S, INITIAL)
        if RECURRENT:
            tl.store(previous + offsets, state[S - 1], mask)
            state = _mixed(state, outgoing, exchange, channel, C, BN, BC)
        later = _state(grad_final, step, offsets, mask, S, FINAL)
        sum_x = tl.zeros((BN, BC), dtype)
        for done in range(count):
            number = count - 1 - done
            start = number * segment
            stop = tl.minimum(start + segment, T)
            if done > 0:
                state = _state(exchange + number * (S * BN * BC), BN * BC, own, None, S, S)
            for piece in range(number * (done > 0), number + 1):
                for k in tl.range(tl.minimum(segment, T - piece * segment), num_stages=STAGES):
                    t = piece * segment + k
                    if (piece == number) | (k == 0):
                        _keep(state, exchange + (piece + k) * (S * BN * BC), BN * BC, own, None, S)
                    value = load_slice(x, t, x_step, offsets, mask, dtype)
                    _fired, state = advance(value, offsets, state, read(tables, held, t, channel, C), numbers)
                    if RECURRENT:
                        tl.store(previous + tl.cast(t + 1, tl.int64) * step + offsets, state[S - 1], mask)
                        state = _mixed(state, outgoing, exchange, channel, C, BN, BC)
            tl.debug_barrier()

            for back in tl.range(stop - start, num_stages=STAGES):
                t = stop - 1 - back
                before = _state(exchange + (number + t - start) * (S * BN * BC), BN * BC, own, None, S, S)
                value = load_slice(x, t, x_step, offsets, mask, dtype)
                upstream = load_slice(grad_outputs, t, out_step, out, out_mask, dtype)
                values = read(tables, held, t, channel, C)
                if LARGEST:
                    fired, _after = advance(value, offsets, before, values, numbers)
                    upstream = tl.where(_first_of_largest(fired, GROUP), upstream, 0.0)
                elif GROUP > 1:
                    upstream *= 1 / GROUP
                grad, later, fixed, timed = retreat(value, offsets, before, values, numbers, upstream, later)
                if STATIC:
                    sum_x += grad
                else:
                    tl.store(grad_x + tl.cast(t, tl.int64) * step + offsets, grad, mask)
                if RECURRENT:
                    tl.store(grad_feedback + tl.cast(t, tl.int64) * step + offsets, later[S - 1], mask)
                    if not DETACHED:
                        later = _mixed(later, incoming, exchange, channel, C, BN, BC)
                totals = _added(totals, fixed, mask)
                for i in tl.static_range(TIMED):
                    # Several threads may hold a sum. A load and a store would race; an atomic is done by one of them.
                    total = tl.sum(tl.where(mask, timed[i], 0.0), 0)
                    tl.atomic_add(timed_sums + tl.cast(i * T + t, tl.int64) * C, total, real, sem="relaxed")
            tl.debug_barrier()  # What follows reuses the slots, and adds to the sums after this.
        if STATIC:
            tl.store(grad_x + offsets, sum_x / T, mask)
        _keep(later, grad_initial, step, offsets, mask, TO_INITIAL)
    for i in tl.static_range(FIXED):
        tl.store(fixed_sums + (part * FIXED + i) * C + channel, tl.sum(totals[i], 0), real)


@inlined
def _added(totals, terms, mask):
    sums = ()
    for i in tl.static_range(len(terms)):
        sums = sums + (totals[i] + tl.where(mask, terms[i], 0.0),)
    return sums


@triton.jit
def pack(planes, packed, size, low, WINDOW: tl.constexpr, BITS: tl.constexpr, BN: tl.constexpr, BC: tl.constexpr):
    """Byte ``i`` takes element ``i`` of every plane, each a whole number of ``1 / WINDOW`` from ``low`` on."""
    offsets = tl.program_id(0).to(tl.int64) * (BN * BC) + tl.arange(0, BN * BC)
    byte = tl.zeros((BN * BC,), tl.int32)
    for plane in tl.static_range(8 // BITS):
        value = load_slice(planes, plane, size, offsets, offsets < size, tl.float32)
        byte |= tl.where(value == value, (value - low) * WINDOW, 0.0).to(tl.int32) << (plane * BITS)
    tl.store(packed + offsets, byte.to(tl.uint8), offsets < size)


@triton.jit
def unpack(planes, packed, size, low, WINDOW: tl.constexpr, BITS: tl.constexpr, BN: tl.constexpr, BC: tl.constexpr):
    offsets = tl.program_id(0).to(tl.int64) * (BN * BC) + tl.arange(0, BN * BC)
    byte = tl.load(packed + offsets, offsets < size, other=0).to(tl.int32)
    for plane in tl.static_range(8 // BITS):
        count = (byte >> (plane * BITS)) & ((1 << BITS) - 1)
        value = count.to(tl.float32) * (1 / WINDOW) + low
        tl.store(planes + tl.cast(plane, tl.int64) * size + offsets, value, offsets < size)
