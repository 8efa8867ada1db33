"""How a Triton kernel's work is cut into tiles and programs, and its launch."""

import math
from array import array
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Shape = tuple[int, int]

_TILE = 512  # elements: 4 a thread, which leaves backward room in the registers
_CHANNELS = 64  # at most, in a tile
_THREADS = 128
_PROGRAMS = 1024  # for a kernel that sums; fixed, so that the order of a sum does not depend on the card


def tiling(x: Tensor, *, sums: bool = False, recurrent: bool = False) -> tuple[Shape, Shape]:
    """The grid and the tile for ``[T, N, C]``.

    Under recurrence a tile has all channels, and as few rows as fill its threads, since its steps take long.
    """
    _, rows, channels = x.shape
    width = 1 << (channels - 1).bit_length()
    width = width if recurrent else min(width, _CHANNELS)
    height = max(1, _THREADS // width) if recurrent else _TILE // width
    down, across = -(-rows // height), -(-channels // width)
    return (min(down, max(1, _PROGRAMS // across)) if sums else down, across), (height, width)


def flat_tiling(size: int) -> tuple[tuple[int], Shape]:
    return (-(-size // _TILE),), (_TILE, 1)


def sizes(x: Tensor, steps: int) -> tuple[int, ...]:
    """The kernels' ``x_step, step, T, N, C``."""
    stored, rows, channels = x.shape
    return rows * channels if stored > 1 else 0, rows * channels, steps, rows, channels


def in_two_parts(numbers: Sequence[float]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The kernels' ``heads, tails``."""
    heads = tuple(array("f", numbers))
    return heads, tuple([n - head if math.isfinite(head) else 0.0 for n, head in zip(numbers, heads, strict=True)])


def launch(kernel: Any, grid: tuple[int, ...], tile: Shape, *args: Any) -> None:
    """On the device of the first argument. ``torch.cuda.device`` would take five more calls."""
    # Left to guess a limit, NVIDIA's assembler spills a register or two to reach a round number.
    options = {} if torch.version.hip else {"maxnreg": 255}
    previous = torch.cuda._exchange_device(args[0].get_device())
    try:
        # Without fused multiply-adds the charge is the reference's, and backward recomputes the same spikes.
        kernel[grid](*args, *tile, num_warps=8 if tile[1] > 512 else 4, enable_fp_fusion=False, **options)
    finally:
        torch.cuda._maybe_exchange_device(previous)
