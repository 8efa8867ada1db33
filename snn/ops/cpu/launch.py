"""Launch the Numba kernels on contiguous tensors of shape ``[T, N, C]``. ``fused`` describes the arguments."""

from typing import Any

import torch
from torch import Tensor

from snn.ops.codegen.specialize import specialize
from snn.ops.cpu.threads import as_array, count_parts, launch
from snn.ops.memory import allocate

# Elements in a tile: enough for the prefetcher, and few enough for the cache. The neuron jumps from step to step.
_TILE, _NEURON_TILE = 1024, 4096
_PART = 1 << 15  # elements that are worth a thread


def moments(x: Tensor, centre: Tensor) -> tuple[Tensor, Tensor]:
    parts, centre = _parts(x), _tiled(centre.double(), x)
    sums, squares = centre.new_zeros(2, parts, *centre.shape)
    _launch("moments", parts, x.flatten(1), centre, sums, squares)
    return _total(sums, x), _total(squares, x)


def moments_backward(grad: Tensor, x: Tensor, mean: Tensor, offset: Tensor, slope: Tensor) -> None:
    tables = (_tiled(table, x) for table in (mean, offset, slope))
    _launch("moments_backward", _parts(grad), grad.flatten(1), x.flatten(1), *tables)


def lif(inputs: tuple[Tensor, ...], reset: str, width: int, spikes: Tensor, final: Tensor) -> None:
    _launch("lif", _parts(spikes), *_neuron(inputs, reset, width), spikes.flatten(1), final.flatten())


def lif_backward(
    inputs: tuple[Tensor, ...],
    reset: str,
    width: int,
    detach_reset: bool,
    relative: bool,
    derivative: str,
    numbers: list[float],
    grads: tuple[Tensor, ...],
) -> list[Tensor]:
    grad_spikes, grad_final, grad_x, grad_initial = grads
    neuron, parts = _neuron(inputs, reset, width), _parts(grad_spikes)
    scale = neuron[1]
    sums = [*scale.new_zeros(2, parts, *scale.shape), *scale.new_zeros(2, parts, scale.shape[1])]
    arrays = (grad_spikes.flatten(1), grad_final.flatten(), grad_x.flatten(1), grad_initial.flatten())
    args = (*neuron, detach_reset, relative, *arrays, *sums, *map(as_array(scale).dtype.type, numbers))
    _launch("lif_backward", parts, *args, derivative=derivative)
    return [_total(partial, grad_x) for partial in sums]


def pack(planes: Tensor, window: int, bits: int) -> Tensor:
    packed = planes.new_empty(planes.shape[1], dtype=torch.uint8)
    _launch("pack", _parts(planes), planes, packed, window, bits)
    return packed


def unpack(packed: Tensor, window: int, bits: int, dtype: torch.dtype) -> Tensor:
    planes = allocate(packed.new_empty(0, dtype=dtype), (8 // bits, len(packed)))
    _launch("unpack", _parts(planes), planes, packed, window, bits)
    return planes


def _neuron(inputs: tuple[Tensor, ...], reset: str, width: int) -> tuple[Any, ...]:
    x, scale, shift, threshold, leak, initial = inputs
    tables = (_tiled(table, x, _NEURON_TILE, width) for table in (scale, shift, threshold))
    rule = (reset == "soft", reset == "hard", width * x.shape[2], x.shape[2])
    decay = _tiled(leak, x, _NEURON_TILE, width) if leak.dim() else as_array(leak)[()]
    return x.flatten(1), *tables, decay, initial.flatten(), *rule


def _tiled(table: Tensor, x: Tensor, tile: int = _TILE, width: int = 0) -> Tensor:
    _, rows, channels = x.shape
    pixels = max(1, min(rows // 8, tile // channels))
    if width:  # A tile holds whole pairs of pixels, and tiles fill an image's row.
        pixels = max(count for count in range(2, max(2, min(pixels, width)) + 1, 2) if width % count == 0)
    return table.tile(pixels).contiguous()


def _total(partial: Tensor, x: Tensor) -> Tensor:
    """Sum over the parts, and over the repeats in a tile."""
    return partial.unflatten(-1, (-1, x.shape[2])).sum((0, -2))


def _parts(x: Tensor) -> int:
    return count_parts(x.numel(), _PART)


def _launch(name: str, parts: int, *args: Any, derivative: str = "") -> None:
    launch(specialize("cpu", derivative), name, parts, *args)
