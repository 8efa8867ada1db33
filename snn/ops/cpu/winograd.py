"""3 x 3 convolutions by Winograd's F(4 x 4, 3 x 3), with a quarter of the multiplications (Lavin and Gray, 2016).

An image is cut into tiles of 4 x 4 outputs. Each is transformed to 36 planes, in which the convolution is a matrix
product over the channels. A worker takes ``_BLOCK`` tiles at a time through all of that, so the planes stay in its
cache. Images are contiguous, ``[N, H, W, C]``.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from snn.hardware import allocate
from snn.ops.cpu.emitter import Array, Emitter, Index, Vector, vector_lanes
from snn.ops.cpu.native import Arguments, Kernel, count_parts

_BLOCK = 48
_GAP = 16  # after each plane, so that the 36 do not compete for one set of the cache
_GROUP = 128  # outputs, for which it pays to transform the input once more

# The points are 0, ±A, ±B and infinity. These lose a third as much to rounding as the usual ±1 and ±2.
_A, _B = 0.625, 1.5


def convolve(x: Tensor, weight: Tensor) -> Tensor:
    (outputs, inputs), lanes = weight.shape[:2], vector_lanes(torch.float32)
    taps = weight.float().reshape(-1, 2 * lanes, inputs, 9).permute(3, 0, 2, 1)
    planes = torch.mm(_filter_transform(), taps.reshape(9, -1), out=allocate(taps, (36, outputs * inputs)))
    out, parts = allocate(x, (*x.shape[:3], outputs)), count_parts(_count_tiles(x), _BLOCK)
    _convolve(x.dtype, lanes)(parts, {"weights": planes, "out": out, **_arguments(x, parts, outputs)})
    return out


def weight_gradient(x: Tensor, grad: Tensor) -> Tensor:
    inputs, outputs, lanes = x.shape[3], grad.shape[3], vector_lanes(torch.float32)
    parts, transform = count_parts(_count_tiles(x), _BLOCK), _filter_transform()
    # Each worker has sums of its own, so those of a wide layer share out the outputs, and not only the tiles.
    groups = math.gcd(parts, outputs // _GROUP) if outputs % _GROUP == 0 else 1
    width = outputs // groups
    sums, kernel = allocate(transform, (parts, 36, width * inputs)).zero_(), _gradient(x.dtype, grad.dtype, lanes)
    kernel(parts, {"grad": grad, "sums": sums, "groups": groups, **_arguments(x, parts, width)})
    taps = torch.matmul(transform.T, sums).view(-1, groups, 9, width // (2 * lanes), inputs, 2 * lanes)
    del sums
    return taps.sum(0).permute(0, 2, 4, 3, 1).reshape(outputs, inputs, 3, 3).to(x.dtype)


def _filter_transform() -> Tensor:
    """``[36, 9]``: a filter's polynomial at each point, over the product of that point's distances to the others."""
    points = torch.tensor([0, _A, -_A, _B, -_B], dtype=torch.float64, device="cpu")
    distances = (points[:, None] - points).fill_diagonal_(1).prod(1, keepdim=True)
    rows = torch.cat([torch.vander(points, 3, increasing=True) / distances, points.new_tensor([[0, 0, 1]])])
    return torch.kron(rows, rows).float()


def _count_tiles(x: Tensor) -> int:
    images, height, width, _ = x.shape
    return images * -(-height // 4) * -(-width // 4)


def _arguments(x: Tensor, parts: int, outputs: int) -> Arguments:
    _, height, width, inputs = x.shape
    planes = {"before": _BLOCK * inputs + _GAP, "after": _BLOCK * outputs + _GAP, "patch": max(inputs, outputs)}
    scratch = {name: x.new_empty(parts, 36 * size, dtype=torch.float32) for name, size in planes.items()}
    sizes = {"tiles": _count_tiles(x), "height": height, "width": width, "inputs": inputs, "outputs": outputs}
    return {"x": x, **scratch, **sizes}


@functools.cache
def _convolve(storage: torch.dtype, lanes: int) -> Kernel:
    """``weights`` is ``[36, outputs / panel, inputs, panel]``."""
    own = _Worker(storage, lanes)
    code, inputs, outputs = own.code, own.inputs, own.outputs
    weights, out = code.array("weights"), code.array("out", storage)
    for first in own.blocks(code.part, code.parts):
        own.transform(own.before, own.x, inputs, inputs, first, 6)
        with code.loop(0, 36) as plane, code.loop(0, outputs, own.panel) as k, code.loop(0, _BLOCK, own.rows) as tile:
            panel = weights + (plane * outputs + k) * inputs
            ahead = panel + (tile // own.rows * own.pace + own.panel) * inputs
            source = own.before + plane * _plane(inputs) + tile * inputs
            target = own.after + plane * _plane(outputs) + tile * outputs + k
            for row, total in enumerate(own.multiply(source, (inputs, 1), panel, own.panel, inputs, ahead)):
                (target + outputs * row).store(total)
        own.transform_back(out, first)
    return code.compile()


@functools.cache
def _gradient(storage: torch.dtype, grad_storage: torch.dtype, lanes: int) -> Kernel:
    """Adds to this part's ``sums``, laid out as ``_convolve``'s weights, for one of ``groups`` of ``outputs``."""
    own = _Worker(storage, lanes)
    code, inputs, outputs, groups = own.code, own.inputs, own.outputs, own.code.integer("groups")
    grad = code.array("grad", grad_storage) + code.part % groups * outputs
    sums = code.array("sums") + code.part * inputs * outputs * 36
    for first in own.blocks(code.part // groups, code.parts // groups):
        own.transform(own.before, own.x, inputs, inputs, first, 6)
        own.transform(own.after, grad, outputs, groups * outputs, first, 4)
        with code.loop(0, 36) as plane, code.loop(0, outputs, own.panel) as k, code.loop(0, inputs, own.rows) as c:
            target = sums + (plane * outputs + k) * inputs + c * own.panel
            source, panel = own.before + plane * _plane(inputs) + c, own.after + plane * _plane(outputs) + k
            totals = own.multiply(source, (1, inputs), panel, outputs, _BLOCK, target + 16 * own.panel)
            for row, total in enumerate(totals):
                with code.builder.if_then(c + row < inputs):  # The other rows have read at most into the gap.
                    (target + row * own.panel).add(total)
    return code.compile()


def _plane(channels: Index) -> Index:
    return channels * _BLOCK + _GAP


class _Worker:
    """Emits what both kernels do. ``before`` holds the planes of the input, and ``after`` those of the output."""

    def __init__(self, storage: torch.dtype, lanes: int) -> None:
        code = self.code = Emitter(torch.float32)
        self.lanes, self.rows, self.panel = lanes, 8 if lanes == 16 else 6, 2 * lanes  # Those sums fit the registers.
        self.pace = -(-self.rows * self.panel // _BLOCK)  # to prefetch a panel in the products that use the one before
        self.tiles, self.height, self.width = map(code.integer, ("tiles", "height", "width"))
        self.x, self.inputs, self.outputs = code.array("x", storage), code.integer("inputs"), code.integer("outputs")
        self.before = code.array("before") + code.part * _plane(self.inputs) * 36
        self.after = code.array("after") + code.part * _plane(self.outputs) * 36
        self.patch = code.array("patch") + code.part * self.inputs.where(self.inputs > self.outputs, self.outputs) * 36

    def blocks(self, part: Index, parts: Index) -> Iterator[Index]:
        """Loop over the first tiles of this part's blocks."""
        count = self.tiles.in_blocks_of(_BLOCK)
        with self.code.loop(count * part // parts, count * (part + 1) // parts) as block:
            yield block * _BLOCK

    def transform(self, planes: Array, images: Array, channels: Index, pitch: Index, first: Index, side: int) -> None:
        """Of a block of inputs, with a ``side`` of 6, or of outputs' gradients, with 4. Pixels lie ``pitch`` apart."""
        code, patch, plane = self.code, self.patch, _plane(channels)
        mix = self._to_planes if side == 6 else self._from_planes_backward
        with code.loop(0, _BLOCK) as tile:
            self._cut(images, channels, pitch, first + tile, side)
            with code.loop(0, channels * side, self.lanes) as at:
                self._map(mix, side, patch + at, channels * 6, patch + at, channels * 6)
            with code.loop(0, 6) as i, code.loop(0, channels, self.lanes) as c:
                target = planes + i * 6 * plane + tile * channels + c
                self._map(mix, side, patch + i * 6 * channels + c, channels, target, plane)

    def transform_back(self, out: Array, first: Index) -> None:
        code, patch, channels, plane = self.code, self.patch, self.outputs, _plane(self.outputs)
        with code.loop(0, (self.tiles - first).at_most(_BLOCK)) as tile:
            image, top, left = self._corner(first + tile)
            with code.loop(0, 6) as j, code.loop(0, channels, self.lanes) as c:
                source = self.after + j * plane + tile * channels + c
                self._map(self._from_planes, 6, source, plane * 6, patch + j * channels + c, channels * 6)
            with code.loop(0, (self.height - top).at_most(4)) as i, code.loop(0, channels, self.lanes) as c:
                target = out + ((image * self.height + top + i) * self.width + left) * channels + c
                for column, pixel in enumerate(self._from_planes(*self._read(patch + i * 6 * channels + c, channels))):
                    with code.builder.if_then(left + column < self.width):
                        (target + channels * column).store(pixel)

    def multiply(
        self, a: Array, strides: Sequence[Index | int], b: Array, step: Index | int, depth: Index | int, ahead: Array
    ) -> list[Vector]:
        """``rows`` by ``panel`` of a product. The weights or their sums exceed the cache, so it fetches ``ahead``."""
        code, builder = self.code, self.code.builder
        totals = [code.variable(code.constant(0.0, self.panel)) for _ in range(self.rows)]
        starts = [a + code.index(strides[0]) * row for row in range(self.rows)]
        with code.loop(0, depth) as n:
            panel = (b + n * step).load(self.panel)
            (ahead + n * self.pace).prefetch()
            for start, total in zip(starts, totals, strict=True):
                factor = code.spread((start + n * strides[1]).load(1), self.panel)
                builder.store(code.intrinsic("fma", factor, panel, builder.load(total)), total)
        return [builder.load(total) for total in totals]

    def _corner(self, tile: Index) -> tuple[Index, Index, Index]:
        """The image, row and column of a tile's first output."""
        rows, columns = self.height.in_blocks_of(4), self.width.in_blocks_of(4)
        return tile // (rows * columns), tile // columns % rows * 4, tile % columns * 4

    def _cut(self, images: Array, channels: Index, pitch: Index, tile: Index, side: int) -> None:
        """Copy a tile of 4 x 4 pixels to the patch, or with its border of 6 x 6, padded with zeros."""
        code, (image, top, left) = self.code, self._corner(tile)
        with code.loop(0, side) as i, code.loop(0, side) as j:
            row, column = top + i - (side - 4) // 2, left + j - (side - 4) // 2
            source = images + ((image * self.height + row) * self.width + column) * pitch
            target = self.patch + (i * 6 + j) * channels
            tests = (tile < self.tiles, row > -1, row < self.height, column > -1, column < self.width)
            with code.builder.if_else(functools.reduce(code.builder.and_, tests)) as (inside, outside):
                with inside, code.loop(0, channels, self.lanes) as c:
                    (target + c).store((source + c).load(self.lanes))
                with outside, code.loop(0, channels, self.lanes) as c:
                    (target + c).store(code.constant(0.0, self.lanes))

    def _read(self, source: Array, step: Index, count: int = 6) -> list[Vector]:
        return [(source + step * n).load(self.lanes) for n in range(count)]

    def _map(
        self, mix: Callable[..., Sequence[Vector]], count: int, source: Array, apart: Index, target: Array, step: Index
    ) -> None:
        for n, vector in enumerate(mix(*self._read(source, apart, count))):
            (target + step * n).store(vector)

    def _fma(self, factor: float, vector: Vector, addend: Vector) -> Vector:
        return self.code.intrinsic("fma", self.code.constant(factor, self.lanes), vector, addend)

    def _at_points(self, even_a: Vector, odd_a: Vector, even_b: Vector, odd_b: Vector) -> list[Vector]:
        pairs = ((_A, odd_a, even_a), (_B, odd_b, even_b))
        return [self._fma(sign * point, odd, even) for point, odd, even in pairs for sign in (1, -1)]

    def _to_planes(self, *d: Vector) -> list[Vector]:
        fma, a, b = self._fma, -_A * _A, -_B * _B
        even_a, odd_a, even_b, odd_b = (fma(square, d[n], d[n + 2]) for square in (b, a) for n in (2, 1))
        first, last = fma(a, fma(b, d[0], d[2]), even_a), fma(a, odd_a, fma(b, d[3], d[5]))
        return [first, *self._at_points(even_a, odd_a, even_b, odd_b), last]

    def _from_planes(self, *m: Vector) -> list[Vector]:
        fma, builder, number = self._fma, self.code.builder, functools.partial(self.code.constant, lanes=self.lanes)
        even_a, odd_a, even_b, odd_b = (mix(m[n], m[n + 1]) for n in (1, 3) for mix in (builder.fadd, builder.fsub))
        return [
            builder.fadd(builder.fadd(m[0], even_a), even_b),
            fma(_A, odd_a, builder.fmul(number(_B), odd_b)),
            fma(_A * _A, even_a, builder.fmul(number(_B * _B), even_b)),
            fma(_A**3, odd_a, fma(_B**3, odd_b, m[5])),
        ]

    def _from_planes_backward(self, *g: Vector) -> list[Vector]:
        halves = (self._fma(point * point, g[n + 2], g[n]) for point in (_A, _B) for n in (0, 1))
        return [g[0], *self._at_points(*halves), g[3]]
