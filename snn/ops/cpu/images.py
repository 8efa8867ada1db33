"""Kernels on a batch of images, whose channels lie in planes, ``[N, C, H, W]``, or last, ``[N, H, W, C]``."""

import functools

import torch
from llvmlite import ir
from torch import Tensor

from snn.hardware import allocate
from snn.ops.cpu.emitter import I32, Emitter, Vector, largest, to_largest, vector_lanes
from snn.ops.cpu.native import Arguments, Kernel, count_parts
from snn.ops.reference import Affine
from snn.surrogate import working_dtype

_PART = 1 << 15  # elements that are worth a thread


def rescale(x: Tensor, affine: Affine, planes: tuple[bool, bool], others: list[Tensor] | None) -> tuple[Tensor, Tensor]:
    """``x · scale + shift``, from and to ``planes`` or not, and sums for each channel.

    Unless ``others`` is ``None``, those are of ``x`` and of its product with each of them, which are channels-last.
    """
    pixels = x.movedim(1, -1) if planes[0] else x
    images, height, width, channels = pixels.shape
    out = allocate(x, (pixels.movedim(-1, 1) if planes[1] else pixels).shape)
    sums = affine[0].new_empty(images, 0 if others is None else 1 + len(others), channels)
    arguments = {"x": x, "scale": affine[0].contiguous(), "shift": affine[1].contiguous(), "out": out, "sums": sums}
    sizes: Arguments = {"images": images, "pixels": height * width, "channels": channels, "other": (others or [x])[0]}
    _rescale(sums.dtype, x.dtype, *planes, sums.shape[1])(count_parts(x.numel(), _PART), arguments | sizes)
    return out, sums.sum(0)


@functools.cache
def _rescale(dtype: torch.dtype, storage: torch.dtype, from_planes: bool, to_planes: bool, count: int) -> Kernel:
    code = Emitter(dtype)
    builder, (images, pixels, channels) = code.builder, map(code.integer, ("images", "pixels", "channels"))
    x, other, out = (code.array(name, storage) for name in ("x", "other", "out"))
    scales, shifts, sums = map(code.array, ("scale", "shift", "sums"))
    with code.loop(images * code.part // code.parts, images * (code.part + 1) // code.parts) as image:
        for channel, lanes in code.spans(channels, (code.lanes, 4, 1)[code.lanes == 4 :]):
            scale, shift = (scales + channel).load(lanes), (shifts + channel).load(lanes)
            totals = [code.variable(code.constant(0.0, lanes)) for _ in range(count)]
            for pixel, length in code.spans(pixels, (code.lanes, 1) if from_planes or to_planes else (1,)):
                planes = [(image * channels + channel + n) * pixels + pixel for n in range(lanes)]
                rows = [(image * pixels + pixel + n) * channels + channel for n in range(length)]
                # The processor does not foresee these strides, so the next image is fetched in the order of the memory.
                ahead = ((image + 1) * channels + channel) * pixels + pixel * lanes
                for array in [x] * (not from_planes) + [other] * (count > 1):
                    for line in range(0, lanes * length, 64 // storage.itemsize):
                        (array + ahead + line).prefetch()
                if from_planes:
                    block = transposed(code, [(x + at).load(length) for at in planes])
                else:
                    block = [(x + at).load(lanes) for at in rows]
                for number, total in enumerate(totals):
                    pairs = zip(block, rows, strict=True)
                    terms = [builder.fmul(row, (other + at).load(lanes)) if number else row for row, at in pairs]
                    builder.store(builder.fadd(builder.load(total), functools.reduce(builder.fadd, terms)), total)
                block = [builder.fadd(builder.fmul(row, scale), shift) for row in block]
                for at, row in zip(*((planes, transposed(code, block)) if to_planes else (rows, block)), strict=True):
                    (out + at).store(row)
            for number, total in enumerate(totals):
                (sums + (image * count + number) * channels + channel).store(builder.load(total))
    return code.compile()


def _pick(code: Emitter, first: Vector, second: Vector, lanes: range | list[int]) -> Vector:
    return code.builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes)))


def _interleaved(code: Emitter, first: Vector, second: Vector) -> Vector:
    lanes = first.type.count
    return _pick(code, first, second, [n // 2 + n % 2 * lanes for n in range(2 * lanes)])


def transposed(code: Emitter, rows: list[Vector]) -> list[Vector]:
    """Of a power of two of ``rows``."""
    count = len(rows)
    while half := len(rows) // 2:
        rows = [_interleaved(code, rows[n], rows[n + half]) for n in range(half)]
    return [_pick(code, rows[0], rows[0], range(n, n + count)) for n in range(0, rows[0].type.count, count)]


def max_pool(whole: Tensor, pooled: Tensor, chosen: Tensor, planes: bool, backward: bool) -> None:
    """From ``whole`` to ``pooled``, with the place in each window that was ``chosen``, or ``backward`` by it."""
    images, height, width, channels = (whole.flatten(0, 1)[..., None] if planes else whole).shape
    sizes = {"images": images, "height": height, "width": width, "channels": channels}
    most = min(width // 2 if planes else channels, vector_lanes(working_dtype(whole)))
    kernel = _max_pool(whole.dtype, planes, min(height, 2), 1 << most.bit_length() - 1, backward)
    kernel(count_parts(whole.numel(), _PART), {"whole": whole, "pooled": pooled, "chosen": chosen, **sizes})


@functools.cache
def _max_pool(storage: torch.dtype, planes: bool, tall: int, lanes: int, backward: bool) -> Kernel:
    """A vector holds the channels of a window, or in ``planes`` the windows of a row.

    The last one overlaps the one before it, since single values would be compared by branches that nothing predicts.
    """
    code = Emitter(torch.promote_types(storage, torch.float32))
    builder, chosen = code.builder, code.array("chosen", torch.uint8)
    images, height, width, channels = map(code.integer, ("images", "height", "width", "channels"))
    whole, pooled = code.array("whole", storage), code.array("pooled", storage)
    rows, columns = height // tall, width // 2
    count = columns if planes else channels
    with (
        code.loop(images * code.part // code.parts, images * (code.part + 1) // code.parts) as image,
        code.loop(0, rows) as row,
        code.loop(0, 1 if planes else columns) as column,
        code.loop(0, count, lanes) as start,
    ):
        index = start.at_most(count - lanes)
        own = ((image * rows + row) * columns + column) * channels + index
        top = whole + ((image * height + row * tall) * width + column * 2) * channels + index * (1 + planes)
        lines = [top, top + width * channels][:tall]
        corners = [corner for line in lines for corner in (line, line + channels)]
        if backward:
            place = builder.zext((chosen + own).load(lanes), ir.VectorType(I32, lanes))
            grads = to_largest(code, (pooled + own).load(lanes), place, 2 * tall)
            grads = [_interleaved(code, *grads[n : n + 2]) for n in (0, 2)[:tall]] if planes else grads
            for target, value in zip(lines if planes else corners, grads, strict=True):
                target.store(value)
        else:
            if planes:
                pairs = [line.load(2 * lanes) for line in lines]
                values = [_pick(code, pair, pair, range(n, 2 * lanes, 2)) for pair in pairs for n in (0, 1)]
            else:
                values = [corner.load(lanes) for corner in corners]
            most, place = largest(code, values)
            (pooled + own).store(most)
            (chosen + own).store(builder.trunc(place, ir.VectorType(chosen.kind, lanes)))
    return code.compile()
