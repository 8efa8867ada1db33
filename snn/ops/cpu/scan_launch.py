"""Cut a layer into tiles, and launch a program's kernels on them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from snn.ops.codegen.program import Program, parse
from snn.ops.codegen.segments import segments
from snn.ops.codegen.specialize import specialize
from snn.ops.cpu import scan_kernels
from snn.ops.cpu.emitter import Kernel, vector_lanes
from snn.ops.cpu.threads import count_parts, launch

_TILE = 2048  # neurons: enough for the prefetcher, and few enough for the cache
_WIDTH = 256  # channels at most, where there are rows to fill a tile
_PART = 1 << 15  # neuron steps that are worth a thread
_PADDING = 16  # between planes, which would otherwise compete for the same lines of the cache

Arguments = dict[str, Tensor | int]


def scan(text: str, numbers: list[float], width: int, inputs: Sequence[Tensor], outputs: Tensor, final: Tensor) -> None:
    kernel, planes = scan_kernels.forward(text, final.dtype, outputs.dtype, width > 0)
    parts, arguments = _arguments(parse(text), numbers, width, inputs, len(outputs), planes)
    _launch(kernel, parts, arguments | {"outputs": outputs} | _state("final", final))


def scan_backward(
    text: str,
    numbers: list[float],
    width: int,
    inputs: Sequence[Tensor],
    grads: Sequence[Tensor],
    wanted: Sequence[bool],
) -> tuple[Tensor, dict[int, Tensor]]:
    program, matrix, (grad_outputs, grad_final, grad_x, grad_initial) = parse(text), inputs[2], grads
    steps, channels = len(grad_outputs), grad_x.shape[2]
    kernel, planes = scan_kernels.backward(text, matrix.dtype, grad_x.dtype, width > 0, len(grad_x) < steps, wanted)
    segment, slots = segments(steps)
    planes += slots * (len(program.next_state) + program.recurrent)
    parts, arguments = _arguments(program, numbers, width, inputs, steps, planes)
    totals = {
        number: matrix.new_zeros(
            parts, steps if "T" in axes else 1, channels if "C" in axes else vector_lanes(matrix.dtype)
        )
        for number, axes in enumerate(program.axes)
        if wanted[number]
    }
    grad_outgoing = matrix.new_zeros(parts, *matrix.shape)
    arguments |= {"grad_outputs": grad_outputs, "grad_x": grad_x, "segment": segment}
    arguments |= {"incoming": matrix, "grad_outgoing": grad_outgoing}
    arguments |= _state("grad_final", grad_final) | _state("grad_initial", grad_initial)
    _launch(kernel, parts, arguments | {f"totals{number}": total for number, total in totals.items()})
    sums = {n: total.sum(0 if "C" in program.axes[n] else (0, 2)) for n, total in totals.items()}
    return grad_outgoing.sum(0).T, sums


def _arguments(
    program: Program, numbers: list[float], width: int, inputs: Sequence[Tensor], steps: int, planes: int
) -> tuple[int, Arguments]:
    """The number of threads, and the arguments that both kernels take."""
    x, initial, matrix, *values = inputs
    rows, channels = x.shape[1:]
    parts = count_parts(steps * rows * channels, _PART)
    if not (width or program.recurrent or any("C" in axes for axes in program.axes)):
        rows, channels = 1, rows * channels  # One long row fills the vectors.
    group = 4 if width else 1
    tile_width = channels if program.recurrent else min(channels, _WIDTH if rows > 4 else _TILE)
    tile_height = min(max(_TILE // (group * tile_width), 4 if program.recurrent else 1), -(-rows // (group * parts)))
    plane = -(-group * tile_height * tile_width // _PADDING) * _PADDING + _PADDING
    arguments: Arguments = {"steps": steps, "rows": rows, "channels": channels, "image_width": width}
    arguments |= {"tile_height": tile_height, "tile_width": tile_width, "plane": plane, "planes": planes}
    arguments |= {
        "x": x,
        "x_step": rows * channels if len(x) > 1 else 0,
        "scratch": matrix.new_empty(parts, planes, plane),
    }
    arguments |= {"numbers": matrix.new_tensor(numbers)} | {f"value{n}": value for n, value in enumerate(values)}
    if program.recurrent:
        arguments |= {"outgoing": matrix.T.contiguous(), "active": matrix.new_empty(parts, channels, dtype=torch.int32)}
    return parts, arguments | _state("initial", initial)


def _state(name: str, state: Tensor) -> Arguments:
    return {name: state, f"{name}_variables": len(state)}


def _launch(kernel: Kernel, parts: int, arguments: Arguments) -> None:
    given = (arguments[name] for name in kernel.arguments)
    block = np.array([value.data_ptr() if isinstance(value, Tensor) else value for value in given], np.int64)
    launch(specialize("cpu"), "generated", parts, kernel.address, block.ctypes.data)
