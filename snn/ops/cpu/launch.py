"""Launch the CPU's kernels on contiguous tensors of shape ``[T, N, C]``. ``snn.ops.scan`` describes the arguments."""

from typing import Any

import torch
from torch import Tensor

from snn.ops.codegen.specialize import specialize
from snn.ops.cpu.scan_launch import scan, scan_backward
from snn.ops.cpu.threads import count_parts, launch
from snn.ops.memory import allocate
from snn.surrogate import working_dtype

__all__ = ["moments", "moments_backward", "pack", "scan", "scan_backward", "unpack"]

_TILE = 1024  # elements: enough for the prefetcher, and few enough for the cache
_PART = 1 << 15  # elements that are worth a thread


def moments(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A centre for each step and channel, the sum of the distances from it, and that of their squares.

    Distances from a value near the mean lose no digits when the mean is large.
    """
    centre = x[:, :: max(1, x.shape[1] // 13)].to(working_dtype(x)).mean(1)
    parts, tiled = _parts(x), _tiled(centre.double(), x)
    sums, squares = tiled.new_zeros(2, parts, *tiled.shape)
    _launch("moments", parts, x.flatten(1), tiled, sums, squares)
    return centre, _total(sums, x), _total(squares, x)


def moments_backward(grad: Tensor, x: Tensor, mean: Tensor, offset: Tensor, slope: Tensor) -> None:
    tables = (_tiled(table, x) for table in (mean, offset, slope))
    _launch("moments_backward", _parts(grad), grad.flatten(1), x.flatten(1), *tables)


def pack(planes: Tensor, window: int, low: int, bits: int) -> Tensor:
    packed = planes.new_empty(planes.shape[1], dtype=torch.uint8)
    _launch("pack", _parts(planes), planes, packed, window, low, bits)
    return packed


def unpack(packed: Tensor, window: int, low: int, bits: int, dtype: torch.dtype) -> Tensor:
    planes = allocate(packed.new_empty(0, dtype=dtype), (8 // bits, len(packed)))
    _launch("unpack", _parts(planes), planes, packed, window, low, bits)
    return planes


def _tiled(table: Tensor, x: Tensor) -> Tensor:
    _, rows, channels = x.shape
    return table.tile(max(1, min(rows // 8, _TILE // channels))).contiguous()


def _total(partial: Tensor, x: Tensor) -> Tensor:
    """Sum over the parts, and over the repeats in a tile."""
    return partial.unflatten(-1, (-1, x.shape[2])).sum((0, -2))


def _parts(x: Tensor) -> int:
    return count_parts(x.numel(), _PART)


def _launch(name: str, parts: int, *args: Any) -> None:
    launch(specialize("cpu"), name, parts, *args)
