"""3 x 3 convolutions by Winograd's F(4 x 4, 3 x 3), with a quarter of the multiplications (Lavin and Gray, 2016).

An image is cut into tiles of 4 x 4 outputs. Each is transformed to 36 planes, in which the convolution is a matrix
product over the channels. A worker takes a block of tiles at a time through all of that, so the planes stay in its
cache. Images are contiguous, ``[N, H, W, C]``, and a plane is ``[C / lanes, block, lanes]``. A ``side`` of 3 or 2
serves the images that it covers with less waste. A filter of one row takes tiles of one row. Under a stride
of 2, the even and the odd pixels along an axis are two convolutions, with two taps and with one.

A worker also transforms its own filters: once, or in a wide layer a chunk of outputs at a time for each block, since
the planes of all of them would lie in main memory.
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
from snn.ops.cpu.images import transposed
from snn.ops.cpu.native import Arguments, Kernel, count_parts

_BLOCK = {8: 48, 16: 32}  # tiles at most, by the lanes of the processor
_ROWS = {8: (12, 6, 4), 16: (16, 8, 8)}  # whose sums fit its registers, with one, two or three vectors in each
_WIDE, _WIDE_BLOCK = 1 << 16, 144  # With so many pairs of channels, fetching the weights costs more than the planes.
_PART = 8  # tiles that are worth a thread
_LINE = 16  # elements in a line of the cache
_GAP = 16  # after each plane, so that they do not compete for one set of the cache
_CHUNK = 4  # panels of a wide layer
# By the inputs of a tile, and beside infinity. Those for 6 lose a third as much to rounding as the usual ±1 and ±2.
_POINTS = {3: (0, 1), 4: (0, 1, -1), 5: (0, 1, -1, 0.5), 6: (0, 0.625, -0.625, 1.5, -1.5)}
_POINTS |= {8: (0, 1, -1, 0.5, -0.5, 2, -2), 10: (0, 0.375, -0.375, 0.75, -0.75, 1.25, -1.25, 2.5, -2.5)}

Square = Sequence[Sequence[Array]]


class _Form(NamedTuple):
    """What a kernel is compiled for."""

    sides: tuple[int, int]
    taps: tuple[int, int]
    stride: float
    """A half for the way back through a stride of 2."""
    lanes: int
    panel: int
    """The outputs that one product gives, for each of its rows."""
    rows: int

    @classmethod
    def of(cls, side: int, taps: Sequence[int], stride: float, inputs: int, outputs: int) -> "_Form":
        most = vector_lanes(torch.float32)
        lanes = math.gcd(most, inputs, outputs)
        vectors = next(count for count in (2, 3, 1) if outputs // lanes % count == 0)
        sides = side if taps[0] > 1 else 1, side
        return cls(sides, (taps[0], taps[1]), stride, lanes, vectors * lanes, _ROWS[most][vectors - 1])

    @property
    def planes(self) -> int:
        return math.prod(map(len, self.matrices(0)))

    def matrices(self, kind: int) -> list[np.ndarray]:
        return [_matrices(*axis, self.stride)[kind] for axis in zip(self.sides, self.taps, strict=True)]


def convolve(x: Tensor, weight: Tensor, side: int, stride: int, reverse: bool) -> Tensor:
    """With ``reverse``, the transposed convolution."""
    inputs, outputs, weight = x.shape[3], weight.shape[reverse], weight.float().contiguous()
    form = _Form.of(side, weight.shape[2:], 1 / stride if reverse else stride, inputs, outputs)
    out = allocate(x, (len(x), *(int(size / form.stride) for size in x.shape[1:3]), outputs))
    parts, _, arguments = _share_out(x, out, form)
    arguments |= {"to_output": weight.stride(int(reverse)), "to_input": weight.stride(1 - reverse), "flip": reverse}
    _convolve(x.dtype, form)(parts, {"weight": weight, "out": out, **arguments})
    return out


def weight_gradient(x: Tensor, grad: Tensor, side: int, stride: int, taps: Sequence[int]) -> Tensor:
    form = _Form.of(side, taps, stride, x.shape[3], grad.shape[3])
    parts, groups, arguments = _share_out(x, grad, form)
    sums = allocate(x.new_empty(0, dtype=torch.float32), (parts // groups, grad.shape[3], x.shape[3], *taps))
    _gradient(x.dtype, form)(parts, {"grad": grad.to(x.dtype), "sums": sums, **arguments})
    return (sums[0] if parts == groups else sums.sum(0)).to(x.dtype)


@functools.cache
def _matrices(side: int, taps: int, stride: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Toom and Cook's, along one axis: they take a tile's inputs, a filter and its outputs' gradients to the planes."""
    if taps == 1:
        return np.eye(1), np.eye(1), np.eye(1)
    if stride != 1:
        (a, g, b), one = _matrices(side, 2, 1), np.eye(2 * side + 1)
        g, even, odd = np.vstack([g @ one[:3:2, :3], one[[1] * side, :3]]), one[::2], one[1::2]
        if stride == 2:
            return np.vstack([a @ even, odd]), g, np.vstack([b, np.eye(side)])
        return np.vstack([a, np.eye(side, side + 1)]), g, np.vstack([b @ odd, even[:-1]])[:, :-1]
    points = np.array(_POINTS[side + taps - 1])
    others = [np.delete(points, n) for n in range(len(points))]
    inputs = np.array([*([*polyfromroots(roots), 0] for roots in others), polyfromroots(points)])
    distances = [*(np.prod(point - rest) for point, rest in zip(points, others, strict=True)), 1]
    own, outputs = (np.vstack([np.vander(points, size, increasing=True), np.eye(size)[-1]]) for size in (taps, side))
    return inputs, own / np.array(distances)[:, None], outputs


def _transform(code: Emitter, matrices: Sequence[np.ndarray], sources: Square, targets: Square, lanes: int) -> None:
    """``targets = matrices[0] @ sources @ matrices[1].T``, with a vector at each address."""

    def dot(factors: np.ndarray, vectors: Sequence[Vector]) -> Vector:
        terms = [(float(factor), vector) for factor, vector in zip(factors, vectors, strict=True) if factor]
        (factor, total), *others = sorted(terms, key=lambda term: term[0] != 1)
        total = total if factor == 1 else code.builder.fmul(code.constant(factor, lanes), total)
        for factor, vector in others:
            total = code.intrinsic("fma", code.constant(factor, lanes), vector, total)
        return total

    loaded = ([source.load(lanes) for source in column] for column in zip(*sources, strict=True))
    columns = [[dot(factors, column) for factors in matrices[0]] for column in loaded]
    for row, own in zip(zip(*columns, strict=True), targets, strict=True):
        for factors, target in zip(matrices[1], own, strict=True):
            target.store(dot(factors, row))


def _square(start: Array, step: Index | int, sides: Sequence[int]) -> Square:
    return [[start + step * (i * sides[1] + j) for j in range(sides[1])] for i in range(sides[0])]


def _share_out(x: Tensor, out: Tensor, form: _Form) -> tuple[int, int, Arguments]:
    """The workers, the groups of outputs that they share out beside the tiles, and what both kernels take."""
    (images, height, width, outputs), inputs, threads = out.shape, x.shape[3], torch.get_num_threads()
    down, across = (-(-size // len(matrix.T)) for size, matrix in zip((height, width), form.matrices(2), strict=True))
    tiles, most, wide = images * down * across, outputs // form.panel, inputs * outputs >= _WIDE
    # Workers with the same tiles repeat the transform of those, and workers with the same outputs that of the filters.
    shares = (n for n in range(1, threads + 1) if threads % n == most % n == 0)
    groups = min(shares, key=lambda n: tiles * n / threads + outputs / n * (4 if wide else 1))
    bands, own = min(threads // groups, count_parts(tiles, _PART)), outputs // groups
    blocks = -(-tiles // (bands * (_WIDE_BLOCK if wide else _BLOCK[vector_lanes(torch.float32)])))
    block, parts = -(-tiles // (bands * blocks * form.rows)) * form.rows, bands * groups
    in_chunks = blocks == 1 or own * inputs >= 2 * _WIDE
    chunk, planes = form.panel * math.gcd(most // groups, _CHUNK) if in_chunks else own, form.planes
    areas = {"before": block * inputs, "after": block * own, "filters": chunk * inputs}
    like = x.new_empty(0, dtype=torch.float32)
    scratch = {name: allocate(like, (parts, planes * (size + _GAP))) for name, size in areas.items()}
    beyond = {"zeros": x.new_zeros(max(inputs, outputs)), "waste": x.new_empty(parts, outputs)}
    sizes = {"tiles": tiles, "down": down, "across": across, "inputs": inputs, "outputs": own, "chunk": chunk}
    sizes |= {"x_height": x.shape[1], "x_width": x.shape[2], "height": height, "width": width}
    return parts, groups, {"x": x, "groups": groups, "block": block, **scratch, **beyond, **sizes}


@functools.cache
def _convolve(storage: torch.dtype, form: _Form) -> Kernel:
    own, lanes, panel, taps = _Worker(storage, form), form.lanes, form.panel, math.prod(form.taps)
    code, inputs, outputs, block = own.code, own.inputs, own.outputs, own.block
    to_output, to_input, flip = map(code.integer, ("to_output", "to_input", "flip"))
    weight, out = code.array("weight") + own.start * to_output, code.array("out", storage) + own.start
    flipped = _square(own.patch + flip * (taps - 1) * lanes, flip * (-2 * lanes) + lanes, form.taps)
    for first, count in own.blocks():
        whole = count.in_blocks_of(own.rows) * own.rows
        own.transform(own.before, own.x, inputs, inputs, first, whole)
        products = outputs // panel * (whole // own.rows) * form.planes
        fetches = [own.fetcher(own.x, inputs, first + block, products), own.fetcher(out, own.pitch, first, products)]
        with code.loop(0, outputs, own.chunk) as start:
            for k, c, planes in own.each_filter(first - own.first < 1):
                filters = [weight + (start + k + lane) * to_output + c * to_input for lane in range(lanes)]
                for each in filters:
                    (each + to_input * 8).prefetch()
                for tap, size in own.pieces:
                    for n, vector in enumerate(transposed(code, [(each + tap).load(size) for each in filters]), tap):
                        (own.patch + n * lanes).store(vector)
                _transform(code, form.matrices(1), flipped, planes, lanes)
            for plane, k, factors in own.each_panel():
                with code.loop(0, whole, own.rows) as tile:
                    for fetch in fetches:
                        fetch()
                    ahead = factors + (tile // own.rows * own.pace + panel) * inputs
                    with own.product() as add, code.loop(0, inputs, lanes) as c, code.loop(0, lanes) as lane:
                        source = own.before + plane * own.plane(inputs) + c * block + tile * lanes + lane
                        add(source, lanes, factors + (c + lane) * panel, lanes)
                        (ahead + (c + lane) * own.pace).prefetch()
                    target = own.after + plane * own.plane(outputs) + (start + k) * block + tile * lanes
                    for row, n, total in own.totals():
                        (target + block * (n * lanes) + row * lanes).store(total)
        own.transform_back(out, first, count)
    return code.compile()


@functools.cache
def _gradient(storage: torch.dtype, form: _Form) -> Kernel:
    """Fills this part's outputs in ``sums``, which has a gradient for each share of the tiles."""
    (*_, lanes, panel, rows), taps = form, math.prod(form.taps)
    own = _Worker(storage, form._replace(rows=min(lanes, 1 << rows.bit_length() - 1)))  # The rows lie in one vector.
    code, inputs, outputs, block = own.code, own.inputs, own.outputs, own.block
    grad, sums = code.array("grad", storage) + own.start, code.array("sums") + code.part * outputs * inputs * taps
    for first, count in own.blocks():
        own.transform(own.before, own.x, inputs, inputs, first, count)
        own.transform(own.after, grad, outputs, own.pitch, first, count)
        products = outputs // panel * (inputs // own.rows) * form.planes
        fetches = [own.fetcher(*images, first + block, products) for images in ((own.x, inputs), (grad, own.pitch))]
        earlier = first - own.first  # Their sums are in the planes, or with chunks in the filters.
        with code.loop(0, outputs, own.chunk) as start:
            for plane, k, totals in own.each_panel():
                with code.loop(0, inputs, own.rows) as c:
                    for fetch in fetches:
                        fetch()
                    target = totals + c * panel
                    source = own.before + plane * own.plane(inputs) + (c - c % lanes) * block + c % lanes
                    factors = own.after + plane * own.plane(outputs) + (start + k) * block
                    with own.product() as add, code.loop(0, count) as tile:
                        add(source + tile * lanes, 1, factors + tile * lanes, block * lanes)
                        (target + 16 * panel + tile * own.pace).prefetch()
                    for write in own.writers(earlier.where(own.chunk > outputs - 1, 0)):
                        for row, n, total in own.totals():
                            write(target + row * panel + n * lanes, total)
            for k, c, planes in own.each_filter(first + block > own.last - 1):
                _transform(code, [m.T for m in form.matrices(1)], planes, _square(own.patch, lanes, form.taps), lanes)
                for write in own.writers(earlier.where(own.chunk < outputs, 0)):
                    for tap, size in own.pieces:
                        vectors = [(own.patch + n * lanes).load(lanes) for n in range(tap, tap + size)]
                        for lane, vector in enumerate(transposed(code, vectors)):
                            write(sums + ((start + k + lane) * inputs + c) * taps + tap, vector)
    return code.compile()


class _Worker:
    """Emits what both kernels do. ``before`` holds the planes of the input, and ``after`` those of the output.

    ``filters`` is ``[planes, chunk / panel, inputs, panel]``, and ``patch`` has a vector of filters for each tap.
    """

    def __init__(self, storage: torch.dtype, form: _Form) -> None:
        code = self.code = Emitter(torch.float32)
        self.storage, self.form, self.lanes, self.rows = storage, form, form.lanes, form.rows
        self.vectors, self.spans = form.panel // form.lanes, [len(matrix) for matrix in form.matrices(0)]
        self.pace = -(-form.rows * form.panel // 32)  # to prefetch a panel while the one before is in use
        self.tiles, self.block, self.down, self.across = map(code.integer, ("tiles", "block", "down", "across"))
        self.sizes = [[code.integer(f"{image}{side}") for side in ("height", "width")] for image in ("", "x_")]
        self.x, self.inputs, self.outputs = code.array("x", storage), code.integer("inputs"), code.integer("outputs")
        self.before = code.array("before") + code.part * self.plane(self.inputs) * form.planes
        self.after = code.array("after") + code.part * self.plane(self.outputs) * form.planes
        groups, self.chunk, taps = code.integer("groups"), code.integer("chunk"), math.prod(form.taps)
        self.filters = code.array("filters") + code.part * (self.chunk * self.inputs + _GAP) * form.planes
        patch = code.builder.bitcast(code.variable(code.constant(0.0, taps * form.lanes)), self.filters.pointer.type)
        self.patch = Array(code, patch, code.real)
        self.pieces = [(0, 8), (8, 1)] if taps == 9 else [(tap, 1) for tap in range(taps)]  # that lie in one vector
        self.start, self.pitch = code.part % groups * self.outputs, groups * self.outputs
        self.first, self.last = (self.tiles * (code.part // groups + n) // (code.parts // groups) for n in (0, 1))

    def plane(self, channels: Index) -> Index:
        return channels * self.block + _GAP

    def blocks(self) -> Iterator[tuple[Index, Index]]:
        """Loop over this part's blocks: the first tile of each, and the number."""
        with self.code.loop(self.first, self.last, self.block) as first:
            yield first, self.block.at_most(self.last - first)

    def each_panel(self) -> Iterator[tuple[Index, Index, Array]]:
        """Loop over the planes of a chunk of filters, and their panels: the first output of each, and its address."""
        with self.code.loop(0, self.form.planes) as plane, self.code.loop(0, self.chunk, self.form.panel) as k:
            yield plane, k, self.filters + plane * (self.chunk * self.inputs + _GAP) + k * self.inputs

    def each_filter(self, due: Vector) -> Iterator[tuple[Index, Index, Square]]:
        """Loop over a chunk's vectors of outputs, and its inputs. If it has all outputs, only when that is ``due``."""
        code, panel, chunk = self.code, self.form.panel, self.chunk
        stop = chunk.where(chunk < self.outputs, chunk.where(due, 0))
        with code.loop(0, stop, panel) as k, code.loop(0, self.inputs) as c, code.loop(0, panel, self.lanes) as lane:
            start = self.filters + k * self.inputs + c * panel + lane
            yield k + lane, c, _square(start, chunk * self.inputs + _GAP, self.spans)

    def writers(self, earlier: Index) -> Iterator[Callable[[Array, Vector], None]]:
        """Two branches: one adds to the sums of ``earlier`` tiles, and the other starts them."""
        with self.code.builder.if_else(earlier > 0) as branches:
            for branch, write in zip(branches, (Array.add, Array.store), strict=True):
                with branch:
                    yield write

    def transform(self, into: Array, images: Array, channels: Index, pitch: Index, first: Index, count: Index) -> None:
        """Of a block of inputs, or of outputs' gradients. Pixels lie ``pitch`` apart."""
        code, matrices = self.code, self.form.matrices(0 if images is self.x else 2)
        with code.loop(0, count) as tile:
            pixels = self._pixels(images, code.array("zeros", self.storage), pitch, first + tile)
            with code.loop(0, channels, self.lanes) as c:
                own = _square(into + c * self.block + tile * self.lanes, self.plane(channels), self.spans)
                _transform(code, matrices, [[pixel + c for pixel in row] for row in pixels], own, self.lanes)

    def transform_back(self, out: Array, first: Index, count: Index) -> None:
        code, matrices = self.code, [matrix.T for matrix in self.form.matrices(2)]
        waste = code.array("waste", self.storage) + code.part * self.pitch
        with code.loop(0, count) as tile:
            pixels = self._pixels(out, waste, self.pitch, first + tile)
            with code.loop(0, self.outputs, self.lanes) as c:
                own = _square(self.after + c * self.block + tile * self.lanes, self.plane(self.outputs), self.spans)
                _transform(code, matrices, own, [[pixel + c for pixel in row] for row in pixels], self.lanes)

    def fetcher(self, images: Array, pitch: Index, first: Index, calls: Index) -> Callable[[], None]:
        """Brings about a block's pixels into the cache in so many ``calls``: the products leave the memory idle."""
        code, tiles = self.code, self.down * self.across
        height, width = self.sizes[images is self.x]
        size = height * width * pitch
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

    def _pixels(self, images: Array, beyond: Array, pitch: Index, tile: Index) -> Square:
        """The addresses of a tile, with its border if it is of the input. Those outside the image are ``beyond``."""
        code, builder, form, is_input = self.code, self.code.builder, self.form, images is self.x
        (height, width), scale = self.sizes[is_input], int(max(1, form.stride if is_input else 1 / form.stride))
        border = [taps // 2 * (is_input and form.stride >= 1) for taps in form.taps]
        top = tile // self.across % self.down * (form.sides[0] * scale) - border[0]
        left = tile % self.across * (form.sides[1] * scale) - border[1]
        corner = images + ((tile // self.across // self.down * height + top) * width + left) * pitch
        height = height.where(tile < self.tiles, 0)

        def pixel(i: int, j: int) -> Array:
            tests = (builder.icmp_unsigned("<", n.value, to.value) for n, to in ((top + i, height), (left + j, width)))
            own = corner + (width * i + j) * pitch
            return Array(code, builder.select(builder.and_(*tests), own.pointer, beyond.pointer), images.kind)

        tall, wide = (len(matrix.T) for matrix in form.matrices(0 if is_input else 2))
        return [[pixel(i, j) for j in range(wide)] for i in range(tall)]
