"""3 x 3 convolutions by Winograd's F(4 x 4, 3 x 3), with a quarter of the multiplications (Lavin and Gray, 2016).

An image is cut into tiles of 4 x 4 outputs. Each is transformed to 36 planes, in which the convolution is a matrix
product over the channels. A worker takes a block of tiles at a time through all of that, so the planes stay in its
cache. Images are contiguous, ``[N, H, W, C]``, and a plane is ``[C / lanes, block, lanes]``.
"""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from snn.hardware import allocate
from snn.ops.cpu.emitter import Array, Emitter, Index, Vector, vector_lanes
from snn.ops.cpu.native import Arguments, Kernel, count_parts

_BLOCK = {8: 48, 16: 32}  # tiles, by the lanes of a vector: a multiple of the rows of a product
_WIDE, _WIDE_BLOCK = 1 << 16, 144  # With so many pairs of channels, fetching the weights costs more than the planes.
_PART = 16  # tiles that are worth a thread
_LINE = 16  # elements in a line of the cache
_GAP = 16  # after each plane, so that the 36 do not compete for one set of the cache
_GROUP = 128  # outputs, for which it pays to transform the input once more

# The points are 0, ±A, ±B and infinity. These lose a third as much to rounding as the usual ±1 and ±2.
_A, _B = 0.625, 1.5


def convolve(x: Tensor, weight: Tensor) -> Tensor:
    (outputs, inputs), (lanes, panel) = weight.shape[:2], _widths(len(weight))
    taps = weight.float().reshape(-1, panel, inputs, 9).permute(3, 0, 2, 1)
    planes = torch.mm(_filter_transform(), taps.reshape(9, -1), out=allocate(taps, (36, outputs * inputs)))
    out, (parts, _, arguments) = allocate(x, (*x.shape[:3], outputs)), _share_out(x, outputs, _WIDE)
    _convolve(x.dtype, lanes, panel)(parts, {"weights": planes, "out": out, **arguments})
    return out


def weight_gradient(x: Tensor, grad: Tensor) -> Tensor:
    inputs, outputs, transform = x.shape[3], grad.shape[3], _filter_transform()
    (parts, groups, arguments), (lanes, panel) = _share_out(x, outputs, 0), _widths(outputs)
    sums = allocate(transform, (parts, 36, outputs // groups * inputs))
    _gradient(x.dtype, lanes, panel)(parts, {"grad": grad.to(x.dtype), "sums": sums, **arguments})
    taps = torch.matmul(transform.T, sums).view(-1, groups, 9, outputs // groups // panel, inputs, panel)
    del sums
    taps = taps.sum(0) if len(taps) > 1 else taps[0]
    return taps.permute(0, 2, 4, 3, 1).reshape(outputs, inputs, 3, 3).to(x.dtype)


@functools.cache
def _filter_transform() -> Tensor:
    """``[36, 9]``: a filter's polynomial at each point, over the product of that point's distances to the others."""
    points = torch.tensor([0, _A, -_A, _B, -_B], dtype=torch.float64, device="cpu")
    distances = (points[:, None] - points).fill_diagonal_(1).prod(1, keepdim=True)
    rows = torch.cat([torch.vander(points, 3, increasing=True) / distances, points.new_tensor([[0, 0, 1]])])
    return torch.kron(rows, rows).float()


def _widths(outputs: int) -> tuple[int, int]:
    """Those of a vector, and of the panel of outputs that one product gives."""
    lanes = vector_lanes(torch.float32)
    return lanes, lanes if outputs % (2 * lanes) else 2 * lanes


def _share_out(x: Tensor, outputs: int, wide: int) -> tuple[int, int, Arguments]:
    """The workers, the groups of outputs that they share out beside the tiles, and what both kernels take."""
    images, height, width, inputs = x.shape
    tiles, groups = images * -(-height // 4) * -(-width // 4), 1
    if outputs % _GROUP == 0 and inputs * outputs >= wide:  # Each then has only its own weights or sums to fetch.
        groups = math.gcd(torch.get_num_threads(), outputs // _GROUP)
    parts = groups * min(torch.get_num_threads() // groups, count_parts(tiles, _PART))
    block = _WIDE_BLOCK if inputs * outputs >= _WIDE else _BLOCK[_widths(outputs)[0]]
    planes = {"before": block * inputs + _GAP, "after": block * outputs // groups + _GAP}
    scratch = {name: allocate(_filter_transform(), (parts, 36 * size)) for name, size in planes.items()}
    beyond = {"zeros": x.new_zeros(max(inputs, outputs)), "waste": x.new_empty(parts, outputs)}
    sizes = {"tiles": tiles, "height": height, "width": width, "inputs": inputs, "outputs": outputs // groups}
    return parts, groups, {"x": x, "groups": groups, "block": block, **scratch, **beyond, **sizes}


@functools.cache
def _convolve(storage: torch.dtype, lanes: int, panel: int) -> Kernel:
    """``weights`` is ``[36, all outputs / panel, inputs, panel]``."""
    own = _Worker(storage, lanes, panel, (256 if lanes == 16 else 96) // panel)  # Those sums fit the registers.
    code, inputs, outputs, block = own.code, own.inputs, own.outputs, own.block
    weights, out = code.array("weights") + own.start * inputs, code.array("out", storage) + own.start
    for first, count in own.blocks():
        whole = count.in_blocks_of(own.rows) * own.rows
        own.transform(own.before, own.x, inputs, inputs, first, whole, 6)
        products = outputs // panel * (whole // own.rows) * 36
        fetches = [own.fetcher(own.x, inputs, first + block, products), own.fetcher(out, own.pitch, first, products)]
        with code.loop(0, 36) as plane, code.loop(0, outputs, panel) as k, code.loop(0, whole, own.rows) as tile:
            for fetch in fetches:
                fetch()
            factors = weights + (plane * own.pitch + k) * inputs
            ahead = factors + (tile // own.rows * own.pace + panel) * inputs
            with own.product() as add, code.loop(0, inputs, lanes) as c, code.loop(0, lanes) as lane:
                source = own.before + plane * own.plane(inputs) + c * block + tile * lanes + lane
                add(source, lanes, factors + (c + lane) * panel, lanes)
                (ahead + (c + lane) * own.pace).prefetch()
            target = own.after + plane * own.plane(outputs) + k * block + tile * lanes
            for row, n, total in own.totals():
                (target + block * (n * lanes) + row * lanes).store(total)
        own.transform_back(out, first, count)
    return code.compile()


@functools.cache
def _gradient(storage: torch.dtype, lanes: int, panel: int) -> Kernel:
    """Fills this part's ``sums``, laid out as ``_convolve``'s weights."""
    own = _Worker(storage, lanes, panel, (256 if lanes == 16 else 64) // panel)  # The rows lie in one vector.
    code, builder, inputs, outputs, block = own.code, own.code.builder, own.inputs, own.outputs, own.block
    grad, sums = code.array("grad", storage) + own.start, code.array("sums") + code.part * inputs * outputs * 36
    for first, count in own.blocks():
        own.transform(own.before, own.x, inputs, inputs, first, count, 6)
        own.transform(own.after, grad, outputs, own.pitch, first, count, 4)
        products = outputs // panel * (inputs // own.rows) * 36
        fetches = [own.fetcher(*images, first + block, products) for images in ((own.x, inputs), (grad, own.pitch))]
        with code.loop(0, 36) as plane, code.loop(0, outputs, panel) as k, code.loop(0, inputs, own.rows) as c:
            for fetch in fetches:
                fetch()
            target = sums + (plane * outputs + k) * inputs + c * panel
            source = own.before + plane * own.plane(inputs) + (c - c % lanes) * block + c % lanes
            factors = own.after + plane * own.plane(outputs) + k * block
            with own.product() as add, code.loop(0, count) as tile:
                add(source + tile * lanes, 1, factors + tile * lanes, block * lanes)
                (target + 16 * panel + tile * own.pace).prefetch()
            with builder.if_else(first > own.first) as (later, at_first):
                for branch, write in ((later, Array.add), (at_first, Array.store)):
                    with branch:
                        for row, n, total in own.totals():
                            write(target + row * panel + n * lanes, total)
    return code.compile()


class _Worker:
    """Emits what both kernels do. ``before`` holds the planes of the input, and ``after`` those of the output."""

    def __init__(self, storage: torch.dtype, lanes: int, panel: int, rows: int) -> None:
        code = self.code = Emitter(torch.float32)
        self.storage, self.lanes, self.vectors, self.rows = storage, lanes, panel // lanes, rows
        self.pace = -(-self.rows * panel // _BLOCK[lanes])  # to prefetch a panel while the one before is in use
        self.tiles, self.block, self.height, self.width = map(code.integer, ("tiles", "block", "height", "width"))
        self.x, self.inputs, self.outputs = code.array("x", storage), code.integer("inputs"), code.integer("outputs")
        self.before = code.array("before") + code.part * self.plane(self.inputs) * 36
        self.after = code.array("after") + code.part * self.plane(self.outputs) * 36
        groups = code.integer("groups")
        self.start, self.pitch = code.part % groups * self.outputs, groups * self.outputs
        self.first, self.last = (self.tiles * (code.part // groups + n) // (code.parts // groups) for n in (0, 1))

    def plane(self, channels: Index) -> Index:
        return channels * self.block + _GAP

    def blocks(self) -> Iterator[tuple[Index, Index]]:
        """Loop over this part's blocks: the first tile of each, and the number."""
        with self.code.loop(self.first, self.last, self.block) as first:
            yield first, self.block.at_most(self.last - first)

    def transform(
        self, planes: Array, images: Array, channels: Index, pitch: Index, first: Index, count: Index, side: int
    ) -> None:
        """Of a block of inputs, with a ``side`` of 6, or of outputs' gradients, with 4. Pixels lie ``pitch`` apart."""
        code, mix = self.code, self._to_planes if side == 6 else self._from_planes_backward
        with code.loop(0, count) as tile:
            pixels = self._pixels(images, code.array("zeros", self.storage), pitch, first + tile, side)
            with code.loop(0, channels, self.lanes) as c:
                columns = [
                    mix(*((pixel + c).load(self.lanes) for pixel in column)) for column in zip(*pixels, strict=True)
                ]
                target = planes + c * self.block + tile * self.lanes
                for row in zip(*columns, strict=True):
                    for vector in mix(*row):
                        target.store(vector)
                        target += self.plane(channels)

    def transform_back(self, out: Array, first: Index, count: Index) -> None:
        code, plane = self.code, self.plane(self.outputs)
        waste = code.array("waste", self.storage) + code.part * self.pitch
        with code.loop(0, count) as tile:
            pixels = self._pixels(out, waste, self.pitch, first + tile, 4)
            with code.loop(0, self.outputs, self.lanes) as c:
                source = self.after + c * self.block + tile * self.lanes
                rows = [
                    self._from_planes(*((source + plane * (6 * i + j)).load(self.lanes) for j in range(6)))
                    for i in range(6)
                ]
                for targets, column in zip(zip(*pixels, strict=True), zip(*rows, strict=True), strict=True):
                    for target, pixel in zip(targets, self._from_planes(*column), strict=True):
                        (target + c).store(pixel)

    def fetcher(self, images: Array, pitch: Index, first: Index, calls: Index) -> Callable[[], None]:
        """Brings about a block's pixels into the cache in so many ``calls``: the products leave the memory idle."""
        code, tiles = self.code, self.height.in_blocks_of(4) * self.width.in_blocks_of(4)
        size = self.height * self.width * pitch
        share = (self.block * size // tiles).in_blocks_of(calls * _LINE) * _LINE
        place = code.variable((first * size // tiles).value)

        def fetch() -> None:
            start = Index(code, code.builder.load(place))
            with code.loop(start, start + share, _LINE) as at:
                (images + at).prefetch()
            code.builder.store((start + share).value, place)

        return fetch

    @contextmanager
    def product(self) -> Iterator[Callable[[Array, int, Array, Index | int], None]]:
        """``rows`` by a panel of sums, and the way to add a term: a column and a row, each with its stride."""
        code, builder, lanes = self.code, self.code.builder, self.lanes
        self._totals = [
            [code.variable(code.constant(0.0, lanes)) for _ in range(self.vectors)] for _ in range(self.rows)
        ]

        def add(column: Array, down: int, row: Array, across: Index | int) -> None:
            vectors = [(row + across * n).load(lanes) for n in range(self.vectors)]
            for number, totals in enumerate(self._totals):
                factor = code.spread((column + down * number).load(1), lanes)
                for vector, total in zip(vectors, totals, strict=True):
                    builder.store(code.intrinsic("fma", factor, vector, builder.load(total)), total)

        yield add

    def totals(self) -> Iterator[tuple[int, int, Vector]]:
        """Of the last product: each vector, with its row and its place in that."""
        for row, totals in enumerate(self._totals):
            for n, total in enumerate(totals):
                yield row, n, self.code.builder.load(total)

    def _pixels(self, images: Array, beyond: Array, pitch: Index, tile: Index, side: int) -> list[list[Array]]:
        """A tile's 4 x 4 addresses, or with its border 6 x 6. Those outside the image are ``beyond``."""
        code, builder, border = self.code, self.code.builder, (side - 4) // 2
        down, across = self.height.in_blocks_of(4), self.width.in_blocks_of(4)
        top, left = tile // across % down * 4 - border, tile % across * 4 - border
        corner = images + ((tile // across // down * self.height + top) * self.width + left) * pitch
        height = self.height.where(tile < self.tiles, 0)

        def pixel(i: int, j: int) -> Array:
            tests = (
                builder.icmp_unsigned("<", n.value, size.value)
                for n, size in ((top + i, height), (left + j, self.width))
            )
            own = corner + (self.width * i + j) * pitch
            return Array(code, builder.select(builder.and_(*tests), own.pointer, beyond.pointer), images.kind)

        return [[pixel(i, j) for j in range(side)] for i in range(side)]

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
