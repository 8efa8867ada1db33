"""Launch the Triton kernels on contiguous tensors of shape ``[T, N, C]``. ``snn.ops.scan`` describes the arguments."""

import functools
import hashlib
import linecache
import math
from array import array
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.errors import TritonError

from snn.errors import InputError
from snn.ops.codegen.noise import BITS, ROUNDS
from snn.ops.codegen.program import Program, evaluate, parse, segments
from snn.ops.reference import BatchNormTerms, Table, Tensors
from snn.ops.rows import Windows
from snn.ops.triton import kernels, norm_kernels
from snn.private import on_card
from snn.surrogate import working_dtype

Shape = tuple[int, int]


class Tuning(NamedTuple):
    """What only a card can decide. ``make check-cuda`` times other values; the sizes are powers of two."""

    tile: int = 1024  # elements
    channels: int = 64  # at most, in a tile
    warps: int = 4
    backward_warps: int = 1  # with their share of the tile; one warp sums without shared memory or barriers
    run: int = 2  # channels of a thread that pools or sums, so that a warp spans the tile's width
    stages: int = 1  # steps whose inputs are on their way at once
    registers: int | None = None  # at most; given any limit, the assembler takes more than it needs
    programs: int = 2048  # of one warp, in a kernel that sums; fixed, so that a sum's order is the same on any card


TUNING = Tuning()


@functools.lru_cache(1024)
def tiling(
    shape: torch.Size, steps: int, tuning: Tuning, *pool: int, sums: int = 0, recurrent: bool = False
) -> tuple[Shape, Shape, tuple[int, ...]]:
    """For a stored input: the grid, the tile, and ``x_step, step, T, N, C, M, H, W, out_step, GROUP, LARGEST``.

    Under recurrence a tile has all channels, and as few rows as fill its threads, since its steps take long.
    A kernel that sums has few programs, which so many independent ``sums`` share.
    """
    (stored, rows, channels), windows = shape, Windows(*pool)
    covered, width = windows.count(rows) * windows.group, 1 << (channels - 1).bit_length()
    width = width if recurrent else min(width, tuning.channels)
    height = max(windows.group, (32 * tuning.warps if recurrent else tuning.tile) // width)
    down, across = -(-covered // height), -(-channels // width)
    down = min(down, max(1, tuning.programs // tuning.warps // across // sums)) if sums else down
    sizes = rows * channels if stored > 1 else 0, rows * channels, steps, rows, channels
    pooled = covered, windows.height, windows.width, windows.outputs(rows) * channels
    return (down, across), (height, width), (*sizes, *pooled, windows.group, bool(windows.largest))


@functools.cache
def _fitted(tuning: Tuning, recurrent: bool, backward: bool) -> Tuning:
    if recurrent:  # Few programs wait for many loads, which the assembler starts together only with registers to spare.
        return tuning._replace(registers=tuning.registers or 255, stages=1)
    warps = tuning.backward_warps if backward else tuning.warps
    return tuning._replace(tile=tuning.tile * warps // tuning.warps, warps=warps)


@functools.lru_cache(1024)
def in_parts(*numbers: float) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The kernels' ``heads, tails``. Each number has two tails, since two float32 lack the digits of a float64."""
    heads = tuple(array("f", numbers))
    rests = [n - head if math.isfinite(head) else 0.0 for n, head in zip(numbers, heads, strict=True)]
    tails = array("f", rests)
    return heads, (*tails, *(rest - tail for rest, tail in zip(rests, tails, strict=True)))


def launch(kernel: Any, grid: tuple[int, ...], tile: Shape, *args: Any, tuning: Tuning = TUNING) -> None:
    """On the device of the first argument."""
    options: dict[str, Any] = {} if torch.version.hip else {"maxnreg": tuning.registers}
    # Without fused multiply-adds the charge is the reference's, and backward recomputes the same spikes.
    options |= {"enable_fp_fusion": False, "num_warps": max(tuning.warps, tile[1] // 128)}
    try:
        on_card(args[0].get_device(), kernel.run, *args, *tile, grid=grid, warmup=False, **options)
    except (TritonError, RuntimeError) as error:  # The first-use check knows neither a user's step nor these sizes.
        cause = f"Triton cannot run the kernel {kernel.__name__} on {args[0].device} ({type(error).__name__}: {error})"
        raise InputError(f"{cause}. Use backend=reference.") from error


def scan(
    text: str, numbers: list[float], pool: list[int], inputs: Tensors, outputs: Tensor, final: Tensor,
    tuning: Tuning | None = None,
) -> None:  # fmt: skip
    program, (x, initial, *_) = parse(text), inputs
    tuning = _fitted(tuning or TUNING, program.recurrent, backward=False)
    grid, tile, sizes = tiling(x.shape, outputs.shape[0], tuning, *pool, recurrent=program.recurrent)
    scratch = final.new_empty(grid[0], *tile) if program.recurrent else final
    constants = (len(program.next_state), program.recurrent, initial.shape[0], final.shape[0])
    args = (*_inputs(inputs, numbers), outputs, final, scratch, *sizes, *constants, tuning.run, tuning.stages)
    launch(specialize(source(text)).scan, grid, tile, *args, tuning=tuning)


def scan_backward(
    text: str, numbers: list[float], pool: list[int], inputs: Tensors, grads: Tensors, wanted: tuple[bool, ...]
) -> tuple[Tensor, dict[int, Tensor]]:
    partials, (previous, grad_feedback) = scan_backward_in_parts(text, numbers, pool, inputs, grads, wanted)
    program = parse(text)
    totals = {n: partial.sum(0 if "C" in program.axes[n] else (0, -1)) for n, partial in partials.items()}
    if not program.recurrent:
        return torch.empty_like(inputs[2]), totals
    with torch.autocast(previous.device.type, enabled=False):
        return grad_feedback[:-1].flatten(0, 1).T @ previous[:-1].flatten(0, 1), totals


def scan_backward_in_parts(
    text: str, numbers: list[float], pool: list[int], inputs: Tensors, grads: Tensors, wanted: tuple[bool, ...],
    tuning: Tuning | None = None,
) -> tuple[dict[int, Tensor], Tensors]:  # fmt: skip
    """Each wanted value's partial sums, ``[parts, C]`` or ``[parts, T, C]``, and the factors of the matrix's gradient.

    Those are each step's last spikes, and its feedback's gradient.
    """
    program, (x, initial, matrix, *_), steps = parse(text), inputs, grads[0].shape[0]
    tuning, variables = _fitted(tuning or TUNING, program.recurrent, backward=True), len(program.next_state)
    grid, tile, sizes = tiling(x.shape, steps, tuning, *pool, sums=1, recurrent=program.recurrent)
    (fixed, timed), (segment, slots), channels = summed(text, wanted), segments(steps), x.shape[2]
    sums = matrix.new_empty(grid[0], len(fixed), channels), matrix.new_empty(grid[0], len(timed), steps, channels)
    scratch = matrix.new_empty(*grid, slots * variables + 1, *tile)
    factors = matrix.new_empty(2, steps + 1, *x.shape[1:]).unbind() if program.recurrent else (matrix, matrix)
    flags = (program.recurrent, initial.shape[0], grads[1].shape[0], grads[2].shape[0] < steps, grads[3].shape[0])
    args = (*_inputs(inputs, numbers), *grads, matrix, *factors, *sums, scratch, slots, segment)
    args += (*sizes, variables, *flags, program.detached, len(fixed), len(timed), tuning.run, tuning.stages)
    launch(specialize(source(text, wanted)).scan_backward, grid, tile, *args, tuning=tuning)
    return dict(zip(fixed + timed, sums[0].unbind(1) + sums[1].unbind(1), strict=True)), factors


def pack(planes: Tensor, window: int, low: int, bits: int) -> Tensor:
    size = planes.shape[1]
    packed = planes.new_empty(size, dtype=torch.uint8)
    launch(kernels.pack, (-(-size // TUNING.tile),), (TUNING.tile, 1), planes, packed, size, low, window, bits)
    return packed


def unpack(packed: Tensor, window: int, low: int, bits: int, dtype: torch.dtype) -> Tensor:
    size = packed.shape[0]
    planes = packed.new_empty(8 // bits, size, dtype=dtype)
    launch(kernels.unpack, (-(-size // TUNING.tile),), (TUNING.tile, 1), planes, packed, size, low, window, bits)
    return planes


def _inputs(inputs: Tensors, numbers: list[float]) -> tuple[Any, ...]:
    x, initial, matrix, *values = inputs
    return x, initial, matrix.T.contiguous() if matrix.numel() else matrix, tuple(values), *in_parts(*numbers)


_TABLE_TILE = (64, 32)  # partial sums and channels: tall, since a program goes through all the sums of its channels


class Statistics(NamedTuple):
    """Each has the shape of the norm's weight."""

    mean: Tensor
    inverse: Tensor
    scale: Tensor
    shift: Tensor


def moments(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A centre for each step and channel, the sum of the distances from it, and that of their squares."""
    sums = _partial_moments(x)
    distances, squares = sums[1:].unflatten(0, (-1, 2)).sum(0)
    return sums[0], distances, squares


def moments_backward(
    grad: Tensor, x: Tensor, mean: Tensor, offset: Tensor, slope: Tensor, so_far: bool = False
) -> None:
    """Add ``offset + slope * (x - mean)``. Those three are ``[T, C]``, or ``[C]`` for all steps."""
    grid, tile, sizes = tiling(x.shape, grad.shape[0], TUNING)
    launch(norm_kernels.moments_backward, grid, tile, grad, x, mean, offset, slope, mean.dim() - 1, *sizes[:5], so_far)


def normalize(
    x: Tensor, steps: int, norm: BatchNormTerms, values: Tensors, bounds: Sequence[float]
) -> tuple[Statistics, list[Tensor]]:
    """The batch's statistics, which the running ones follow, and copies of ``values`` within their pairs of bounds."""
    weight, channels, pools, so_far = norm.affine[0], x.shape[2], norm.running[0].dim() == 1, norm.span == "so far"
    rows, samples = steps if weight.dim() == 2 else 1, x.shape[1] * (steps if pools else 1)
    x = x.view(1, -1, channels) if pools else x
    sums = _partial_moments(x)
    tables = sums.new_empty(4, *weight.shape).unbind()
    copies = [sums.new_empty(value.shape) for value in values]
    numbers = in_parts(x.shape[1], samples, norm.eps, norm.momentum, *bounds)
    args = (sums, norm.affine, norm.running, tables, tuple(values), tuple(copies), tuple(map(Tensor.numel, values)))
    sizes = sums.shape[0] // 2, x.shape[0], 1 if pools else rows, channels
    launch(norm_kernels.normalize, (rows, -(-channels // _TABLE_TILE[1])), _TABLE_TILE, *args, *numbers, *sizes, so_far)
    return Statistics(*tables), copies


def totals(
    partials: Tensors, values: list[Table], bounds: list[float], stats: Statistics, affine: Tensors, samples: int
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...], Tensor]:
    """The gradients of ``values`` and of ``affine``, and the offset and the slope for ``moments_backward``.

    ``partials`` are those of the values, the scale and the shift. Each row of the statistics has ``samples`` behind it.
    """
    mean = stats.mean
    rows, channels = mean.numel() // mean.shape[-1], mean.shape[-1]
    tensors = tuple([value.tensor for value in values])
    grads, grad_affine = tuple(map(torch.empty_like, tensors)), tuple(map(torch.empty_like, affine))
    slopes = mean.new_empty(2, *mean.shape)
    steps = tuple([value.tensor.shape[0] if "T" in value.axes else 1 for value in values])
    widths = tuple([channels if "C" in value.axes else 1 for value in values])
    numbers = in_parts(samples, *bounds)
    strides = tuple([partial.stride(0) for partial in partials])
    args = (mean, tuple(partials), strides, stats[1:3], grad_affine, slopes.unbind(), tensors, grads, steps, widths)
    grid = (max((rows, *steps)), -(-channels // _TABLE_TILE[1]))
    launch(norm_kernels.totals, grid, _TABLE_TILE, *args, *numbers, partials[0].shape[0], rows, channels)
    return grads, grad_affine, slopes


def _partial_moments(x: Tensor) -> Tensor:
    steps, rows, channels = x.shape
    grid, tile, _ = tiling(x.shape, steps, TUNING, sums=steps)
    sums = x.new_empty(1 + 2 * grid[0], steps, channels, dtype=working_dtype(x))
    launch(norm_kernels.moments, (*grid, steps), tile, x, sums, rows * channels, rows, channels)
    return sums


_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_HASH = "_stirred(" * len(ROUNDS) + "{}.to(tl.uint32) ^ {}.to(tl.uint32)"
_HASH += "".join(f", {shift}, {factor})" for shift, factor in ROUNDS)
_FORMS = {
    "hash": _HASH,
    "uniform": f"({_HASH} >> {32 - BITS}).to(x.dtype) * {2.0**-BITS}",
    **{name: f"{{}} {sign} {{}}" for name, sign in {"add": "+", "sub": "-", "mul": "*"}.items()},
    **{name: f"({{}} {sign} {{}}).to(x.dtype)" for name, sign in _COMPARISONS.items()},
    **{name: f"tl.{name}({{}})" for name in ("abs", "floor", "exp", "log", "exp2", "log2", "sin", "cos", "erf")},
    "neg": "-{}",
    "div": "divide({}, {})",
    "fma": "_fused({}, {}, {})",
    "sqrt": "root({})",
    "where": "tl.where({} != 0, {}, {})",
    "single": "{}.to(tl.float32).to(x.dtype)",
}


@functools.cache
def summed(text: str, wanted: tuple[bool, ...]) -> tuple[list[int], list[int]]:
    """The values whose gradients are wanted: those that all steps share, and those with a row for each."""
    axes, numbers = parse(text).axes, [number for number, want in enumerate(wanted) if want]
    return [n for n in numbers if "T" not in axes[n]], [n for n in numbers if "T" in axes[n]]


@functools.cache
def specialize(functions: str) -> ModuleType:
    """A copy of ``kernels``, in which the source ``functions`` replaces those of the same names."""
    text = Path(kernels.__file__).read_text(encoding="utf-8") + functions
    module = ModuleType(f"snn_kernels_{hashlib.sha256(text.encode()).hexdigest()[:16]}")
    file = f"{module.__name__}.py"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file  # Triton reads the source there.
    exec(compile(text, file, "exec"), vars(module))
    return module


@functools.cache
def source(text: str, wanted: tuple[bool, ...] | None = None) -> str:
    """A program as the functions that the kernels call. Without ``wanted``, for forward alone."""
    program = parse(text).forward_only() if wanted is None else parse(text)
    held, reads = list[str](), list[str]()
    for number, axes in enumerate(program.axes):  # Triton moves no load out of a loop, nor what is computed from it.
        load = f"{'load_row' if 'C' in axes else '_one'}(tables[{number}], {'t' if 'T' in axes else 0}, channel, C)"
        reads.append(load if "T" in axes else f"held[{len(held)}]")
        held += [] if "T" in axes else [load]
    functions = [
        f"def hold(tables, channel, C):\n    return {_tuple(held)}\n",
        f"def read(tables, held, t, channel, C):\n    return {_tuple(reads)}\n",
        _function("advance(x, place, state, value, number)", program, program.output, program.next_state),
    ]
    if wanted is not None:
        shares = ([program.grad_values[number] for number in numbers] for numbers in summed(text, wanted))
        head = "retreat(x, place, state, value, number, grad_output, grad_next)"
        functions.append(_function(head, program, program.grad_x, program.grad_state, *shares))
    return "".join(f"\n\n@inlined\n{function}" for function in functions)


def _function(head: str, program: Program, first: Any, *groups: Sequence[Any]) -> str:
    """It returns the entry ``first`` and a tuple for each of the ``groups``, all in the tile's shape."""
    lines = [f"def {head}:"]

    def assign(expression: str) -> str:
        lines.append(f"    v{len(lines)} = {expression}")
        return f"v{len(lines) - 1}"

    def leaf(kind: str, argument: Any) -> str:
        if kind == "constant":
            return assign(f'tl.full((1, 1), float("{argument!r}"), x.dtype)')
        return kind if kind in ("x", "place", "grad_output") else f"{kind}[{argument}]"

    wanted = [first, *(index for group in groups for index in group)]
    names = evaluate(program.entries, wanted, leaf, lambda name, *operands: assign(_FORMS[name].format(*operands)))
    results = {index: f"tl.broadcast_to({name}, x.shape)" for index, name in zip(wanted, names, strict=True)}
    returned = [results[first], *(_tuple([results[index] for index in group]) for group in groups)]
    return "\n".join([*lines, f"    return {', '.join(returned)}\n"])


def _tuple(items: Sequence[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"
