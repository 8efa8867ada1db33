# mypy: allow-untyped-defs, disable-error-code="assignment"
# ruff: noqa: RUF005
"""What the Triton kernels share. They take their types from the arguments, so only constants are annotated.

Activations are ``[T, N, C]``; ``x_step`` is 0 where one slice serves all steps of a static input. A program holds a
tile of ``BN`` rows and ``BC`` channels. Programs that sum walk over many tiles, and each adds to a row of its own, so
sums are the same in every run. Offsets are 64-bit.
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
    return row[:, None] * C + channel[None, :], (row < N)[:, None] & (channel < C)[None, :]


@inlined
def load_row(table, t, channel, C):
    """Row ``t`` of a ``[T, C]`` table, shaped to broadcast over a tile."""
    return tl.load(table + tl.cast(t, tl.int64) * C + channel, channel < C, other=1.0)[None, :]


@inlined
def load_slice(tensor, t, step, offsets, mask, dtype: tl.constexpr):
    return tl.load(tensor + tl.cast(t, tl.int64) * step + offsets, mask, other=0.0).to(dtype)


@inlined
def as_numbers(heads, tails, dtype: tl.constexpr):
    numbers = ()
    for i in tl.static_range(len(heads)):  # Arguments are float32, so a float64 comes in two parts.
        numbers = numbers + (tl.full((1, 1), heads[i], dtype) + tl.full((1, 1), tails[i], dtype),)
    return numbers
