"""3 x 3 convolutions by Winograd's F(4 x 4, 3 x 3), with a quarter of the multiplications (Lavin and Gray, 2016).

An image is cut into tiles of 4 x 4 outputs. Each is transformed to 36 planes, in which the convolution is a matrix
product over the channels. A worker takes a block of tiles at a time through all of that, so the planes stay in its
cache. Images are contiguous, ``[N, H, W, C]``, and a plane is ``[C / lanes, block, lanes]``. A ``side`` of 3, with 25
planes, serves the images that it covers with less waste.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from numpy.polynomial.polynomial import polyfromroots
from torch import Tensor

from snn.hardware import allocate
from snn.ops.cpu.emitter import Array, Emitter, Index, Vector, vector_lanes
from snn.ops.cpu.native import Arguments, Kernel, count_parts

_BLOCK = {8: 48, 16: 32}  # tiles, by the lanes of the processor: a multiple of the rows of a product
_ROWS = {8: (12, 6, 4), 16: (16, 8, 8)}  # whose sums fit its registers, with one, two or three vectors in each
_WIDE, _WIDE_BLOCK = 1 << 16, 144  # With so many pairs of channels, fetching the weights costs more than the planes.
_PART = 8  # tiles that are worth a thread
_LINE = 16  # elements in a line of the cache
_GAP = 16  # after each plane, so that they do not compete for one set of the cache
_GROUP = 128  # outputs, for which it pays to transform the input once more
# By the side of a tile, and beside infinity. Those for 4 lose a third as much to rounding as the usual ±1 and ±2.
_POINTS = {3: (0, 1, -1, 0.5), 4: (0, 0.625, -0.625, 1.5, -1.5)}


class _Form(NamedTuple):
    """What a kernel is compiled for."""

    side: int
    lanes: int
    panel: int
    """The outputs that one product gives, for each of its rows."""
    rows: int

    @classmethod
    def of(cls, side: int, inputs: int, outputs: int) -> "_Form":
        most = vector_lanes(torch.float32)
        lanes = math.gcd(most, inputs, outputs)
        vectors = next(count for count in (2, 3, 1) if outputs // lanes % count == 0)
        return cls(side, lanes, vectors * lanes, _ROWS[most][vectors - 1])

    @property
    def planes(self) -> int:
        return (self.side + 2) ** 2


def convolve(x: Tensor, weight: Tensor, side: int, reverse: bool) -> Tensor:
    """With ``reverse``, the transposed convolution."""
    inputs, outputs = x.shape[3], weight.shape[reverse]
    form, out = _Form.of(side, inputs, outputs), allocate(x, (*x.shape[:3], outputs))
    weight = (weight.transpose(0, 1) if reverse else weight).float()
    planes = allocate(weight, (form.planes, outputs * inputs + _GAP))
    _filters(side, form.lanes, False, reverse)(*_filter_arguments(weight, planes, form, 1))
    parts, _, arguments = _share_out(x, outputs, form, _WIDE)
    _convolve(x.dtype, form)(parts, {"weights": planes, "out": out, **arguments})
    return out


def weight_gradient(x: Tensor, grad: Tensor, side: int) -> Tensor:
    inputs, outputs = x.shape[3], grad.shape[3]
    form, weight = _Form.of(side, inputs, outputs), x.new_empty(outputs, inputs, 3, 3, dtype=torch.float32)
    parts, groups, arguments = _share_out(x, outputs, form, 0)
    sums = allocate(weight, (parts, form.planes, outputs // groups * inputs + _GAP))
    _gradient(x.dtype, form)(parts, {"grad": grad.to(x.dtype), "sums": sums, **arguments})
    sums = sums if parts == groups else sums.unflatten(0, (-1, groups)).sum(0)
    _filters(side, form.lanes, True, False)(*_filter_arguments(weight, sums, form, groups))
    return weight.to(x.dtype)


def _filter_arguments(weight: Tensor, planes: Tensor, form: _Form, groups: int) -> tuple[int, Arguments]:
    sizes = {"outputs": len(weight), "inputs": weight.shape[1], "panel": form.panel, "width": len(weight) // groups}
    strides = {f"stride{axis}": stride for axis, stride in enumerate(weight.stride())}
    return count_parts(weight.numel(), 1 << 14), {"weight": weight, "planes": planes, **sizes, **strides}


@functools.cache
def _matrices(side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Toom and Cook's, along one axis: they take a tile's inputs, a filter and its outputs' gradients to the planes."""
    points = np.array(_POINTS[side])
    others = [np.delete(points, n) for n in range(len(points))]
    inputs = np.array([*([*polyfromroots(roots), 0] for roots in others), polyfromroots(points)])
    distances = [*(np.prod(point - rest) for point, rest in zip(points, others, strict=True)), 1]
    taps, outputs = (np.vstack([np.vander(points, size, increasing=True), np.eye(size)[-1]]) for size in (3, side))
    return inputs, taps / np.array(distances)[:, None], outputs


Square = Sequence[Sequence[Array]]


def _transform(code: Emitter, matrix: np.ndarray, sources: Square, targets: Square, lanes: int) -> None:
    """``targets = matrix @ sources @ matrix.T``, with a vector at each address."""

    def dot(factors: np.ndarray, vectors: Sequence[Vector]) -> Vector:
        terms = [(float(factor), vector) for factor, vector in zip(factors, vectors, strict=True) if factor]
        (factor, total), *others = sorted(terms, key=lambda term: term[0] != 1)
        total = total if factor == 1 else code.builder.fmul(code.constant(factor, lanes), total)
        for factor, vector in others:
            total = code.intrinsic("fma", code.constant(factor, lanes), vector, total)
        return total

    loaded = ([source.load(lanes) for source in column] for column in zip(*sources, strict=True))
    columns = [[dot(factors, column) for factors in matrix] for column in loaded]
    for row, own in zip(zip(*columns, strict=True), targets, strict=True):
        for factors, target in zip(matrix, own, strict=True):
            target.store(dot(factors, row))


def _square(start: Array, step: Index | int, side: int) -> Square:
    return [[start + step * (i * side + j) for j in range(side)] for i in range(side)]


@functools.cache
def _filters(side: int, lanes: int, backward: bool, flip: bool) -> Kernel:
    """From ``weight`` to ``planes``, or ``backward``. Each ``width`` of outputs has planes of its own."""
    code, (_, matrix, _) = Emitter(torch.float32), _matrices(side)
    builder, weight, planes = code.builder, code.array("weight"), code.array("planes")
    outputs, inputs, panel, width = map(code.integer, ("outputs", "inputs", "panel", "width"))
    strides, plane, span = [code.integer(f"stride{axis}") for axis in range(4)], width * inputs + _GAP, side + 2
    first, last = (outputs // panel * (code.part + n) // code.parts * panel for n in (0, 1))
    patch = Array(code, builder.bitcast(code.variable(code.constant(0.0, 9 * lanes)), weight.pointer.type), weight.kind)

    def copy_patch(k: Index, c: Index) -> None:
        with code.loop(0, lanes) as lane:
            for n, (i, j) in enumerate(np.ndindex(3, 3)):
                tap = weight + (k + lane) * strides[0] + c * strides[1] + strides[2] * i + strides[3] * j
                own = patch + (8 - n if flip else n) * lanes + lane
                (tap if backward else own).store((own if backward else tap).load(1))

    with code.loop(first, last, panel) as k, code.loop(0, inputs) as c, code.loop(0, panel, lanes) as lane:
        start = planes + k // width * plane * span * span + k % width * inputs + c * panel + lane
        in_planes, in_patch = _square(start, plane, span), _square(patch, lanes, 3)
        sources, targets = (in_planes, in_patch) if backward else (in_patch, in_planes)
        if not backward:
            copy_patch(k + lane, c)
        _transform(code, matrix.T if backward else matrix, sources, targets, lanes)
        if backward:
            copy_patch(k + lane, c)
    return code.compile()


def _share_out(x: Tensor, outputs: int, form: _Form, wide: int) -> tuple[int, int, Arguments]:
    """The workers, the groups of outputs that they share out beside the tiles, and what both kernels take."""
    images, height, width, inputs = x.shape
    tiles, groups = images * -(-height // form.side) * -(-width // form.side), 1
    if (
        outputs % _GROUP == 0 and _GROUP % form.panel == 0 and inputs * outputs >= wide
    ):  # Each then has only its own weights or sums to fetch.
        groups = math.gcd(torch.get_num_threads(), outputs // _GROUP)
    parts = groups * min(torch.get_num_threads() // groups, count_parts(tiles, _PART))
    block = _WIDE_BLOCK if inputs * outputs >= _WIDE else _BLOCK[vector_lanes(torch.float32)]
    planes = {"before": block * inputs + _GAP, "after": block * outputs // groups + _GAP}
    like = x.new_empty(0, dtype=torch.float32)
    scratch = {name: allocate(like, (parts, form.planes * size)) for name, size in planes.items()}
    beyond = {"zeros": x.new_zeros(max(inputs, outputs)), "waste": x.new_empty(parts, outputs)}
    sizes = {"tiles": tiles, "height": height, "width": width, "inputs": inputs, "outputs": outputs // groups}
    return parts, groups, {"x": x, "groups": groups, "block": block, **scratch, **beyond, **sizes}


@functools.cache
def _convolve(storage: torch.dtype, form: _Form) -> Kernel:
    """``weights`` is ``[planes, all outputs / panel, inputs, panel]``, with a gap after each plane."""
    own, (_, lanes, panel, _) = _Worker(storage, form), form
    code, inputs, outputs, block = own.code, own.inputs, own.outputs, own.block
    weights, out = code.array("weights") + own.start * inputs, code.array("out", storage) + own.start
    for first, count in own.blocks():
        whole = count.in_blocks_of(own.rows) * own.rows
        own.transform(own.before, own.x, inputs, inputs, first, whole, border=1)
        products = outputs // panel * (whole // own.rows) * form.planes
        fetches = [own.fetcher(own.x, inputs, first + block, products), own.fetcher(out, own.pitch, first, products)]
        with (
            code.loop(0, form.planes) as plane,
            code.loop(0, outputs, panel) as k,
            code.loop(0, whole, own.rows) as tile,
        ):
            for fetch in fetches:
                fetch()
            factors = weights + plane * (own.pitch * inputs + _GAP) + k * inputs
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
def _gradient(storage: torch.dtype, form: _Form) -> Kernel:
    """Fills this part's ``sums``, laid out as ``_convolve``'s weights."""
    _, lanes, panel, rows = form
    own = _Worker(storage, form._replace(rows=min(lanes, 1 << rows.bit_length() - 1)))  # The rows lie in one vector.
    code, builder, inputs, outputs, block = own.code, own.code.builder, own.inputs, own.outputs, own.block
    grad, size = code.array("grad", storage) + own.start, inputs * outputs + _GAP
    sums = code.array("sums") + code.part * size * form.planes
    for first, count in own.blocks():
        own.transform(own.before, own.x, inputs, inputs, first, count, border=1)
        own.transform(own.after, grad, outputs, own.pitch, first, count, border=0)
        products = outputs // panel * (inputs // own.rows) * form.planes
        fetches = [own.fetcher(*images, first + block, products) for images in ((own.x, inputs), (grad, own.pitch))]
        with code.loop(0, form.planes) as plane, code.loop(0, outputs, panel) as k, code.loop(0, inputs, own.rows) as c:
            for fetch in fetches:
                fetch()
            target = sums + plane * size + k * inputs + c * panel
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

    def __init__(self, storage: torch.dtype, form: _Form) -> None:
        code = self.code = Emitter(torch.float32)
        self.storage, self.side, self.lanes, self.rows = storage, form.side, form.lanes, form.rows
        self.vectors = form.panel // form.lanes
        self.pace = -(-form.rows * form.panel // 32)  # to prefetch a panel while the one before is in use
        self.tiles, self.block, self.height, self.width = map(code.integer, ("tiles", "block", "height", "width"))
        self.x, self.inputs, self.outputs = code.array("x", storage), code.integer("inputs"), code.integer("outputs")
        self.before = code.array("before") + code.part * self.plane(self.inputs) * form.planes
        self.after = code.array("after") + code.part * self.plane(self.outputs) * form.planes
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
        self, planes: Array, images: Array, channels: Index, pitch: Index, first: Index, count: Index, border: int
    ) -> None:
        """Of a block of inputs, with a ``border``, or of outputs' gradients. Pixels lie ``pitch`` apart."""
        code, matrix = self.code, _matrices(self.side)[0 if border else 2]
        with code.loop(0, count) as tile:
            pixels = self._pixels(images, code.array("zeros", self.storage), pitch, first + tile, border)
            with code.loop(0, channels, self.lanes) as c:
                own = _square(planes + c * self.block + tile * self.lanes, self.plane(channels), self.side + 2)
                _transform(code, matrix, [[pixel + c for pixel in row] for row in pixels], own, self.lanes)

    def transform_back(self, out: Array, first: Index, count: Index) -> None:
        code, matrix = self.code, _matrices(self.side)[2].T
        waste = code.array("waste", self.storage) + code.part * self.pitch
        with code.loop(0, count) as tile:
            pixels = self._pixels(out, waste, self.pitch, first + tile, 0)
            with code.loop(0, self.outputs, self.lanes) as c:
                own = _square(self.after + c * self.block + tile * self.lanes, self.plane(self.outputs), self.side + 2)
                _transform(code, matrix, own, [[pixel + c for pixel in row] for row in pixels], self.lanes)

    def fetcher(self, images: Array, pitch: Index, first: Index, calls: Index) -> Callable[[], None]:
        """Brings about a block's pixels into the cache in so many ``calls``: the products leave the memory idle."""
        code, tiles = self.code, self.height.in_blocks_of(self.side) * self.width.in_blocks_of(self.side)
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

    def _pixels(self, images: Array, beyond: Array, pitch: Index, tile: Index, border: int) -> Square:
        """The addresses of a tile and its ``border``. Those outside the image are ``beyond``."""
        code, builder, side = self.code, self.code.builder, self.side
        down, across = self.height.in_blocks_of(self.side), self.width.in_blocks_of(self.side)
        top, left = tile // across % down * side - border, tile % across * side - border
        corner = images + ((tile // across // down * self.height + top) * self.width + left) * pitch
        height = self.height.where(tile < self.tiles, 0)

        def pixel(i: int, j: int) -> Array:
            tests = (
                builder.icmp_unsigned("<", n.value, size.value)
                for n, size in ((top + i, height), (left + j, self.width))
            )
            own = corner + (self.width * i + j) * pitch
            return Array(code, builder.select(builder.and_(*tests), own.pointer, beyond.pointer), images.kind)

        return [[pixel(i, j) for j in range(side + 2 * border)] for i in range(side + 2 * border)]
