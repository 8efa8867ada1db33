"""The product of a matrix that is mostly zeros and a dense one.

A block of the first is turned into lists of its other values. For each of those, a row of a tile of the second, which
stays in the cache, is added to sums that stay in registers.
"""

import functools

import torch
from llvmlite import ir
from torch import Tensor

from snn.ops.cpu.emitter import I32, I64, Array, Emitter, Index, vector_lanes
from snn.ops.cpu.native import Kernel, count_parts

_LISTS, _DEPTH = 1024, 768  # The most rows of a block, and the most terms of their sums.
_VECTORS = 8  # of sums
_PART = 1 << 22  # products, with the zeros, that are worth a thread


def multiply(x: Tensor, dense: Tensor, start: Tensor, out: Tensor, transposed: bool) -> None:
    """``out = start + x @ dense``, or with ``x.T``. All are contiguous, and ``start`` is one row or ``out`` itself.

    ``out`` has at least 64 columns. Each sum takes its terms in their order, on any number of threads.
    """
    (rows, columns), terms, tile = out.shape, len(dense), _VECTORS * vector_lanes(x.dtype)
    workers = count_parts(out.numel() * terms, _PART)
    across = max(1, min(workers, columns // tile, workers * 128 // rows))  # A tile should serve many rows.
    parts = workers // across * across
    lists, depth = _evenly(-(-rows * across // parts), _LISTS), _evenly(terms, _DEPTH)
    room = depth // 16 * 16 + 16 | 16  # An odd number of cache lines, so that the lists do not evict each other.
    scratch = {
        "places": x.new_empty(parts, lists, room, dtype=torch.int32),
        "values": x.new_empty(parts, lists, room),
        "counts": x.new_empty(parts, lists, dtype=torch.int32),
        "tile": x.new_empty(parts, depth, tile),
    }
    sizes = {"rows": rows, "columns": columns, "terms": terms, "across": across, "lists": lists, "depth": depth}
    sizes |= {"stride": columns * (start.dim() - 1), "room": room}
    given = {"x": x, "dense": dense, "start": start, "out": out}
    _kernel(x.dtype, transposed)(parts, {**scratch, **sizes, **given})


def _evenly(count: int, most: int) -> int:
    """The size of equal pieces."""
    return -(-count // -(-count // most))


@functools.cache
def _kernel(dtype: torch.dtype, transposed: bool) -> Kernel:
    code = Emitter(dtype)
    rows, columns, terms, across, lists, depth, stride, room = map(
        code.integer, ("rows", "columns", "terms", "across", "lists", "depth", "stride", "room")
    )
    x, dense, start, out = map(code.array, ("x", "dense", "start", "out"))
    wide, found = _VECTORS * code.lanes, Lists(code, lists, room, code.index(_VECTORS * code.lanes))
    tile = code.array("tile") + code.part * depth * wide
    down, band, strip = code.parts // across, code.part // across, code.part % across
    top, bottom = rows * band // down, rows * (band + 1) // down
    left = columns // wide * strip // across * wide
    right = (columns // wide * (strip + 1) // across * wide).where(strip + 1 < across, columns)

    def add_tile(column: Index, width: int, done: Index | None) -> None:
        """Its first columns may be ``done`` already."""
        with code.loop(0, deep) as n:
            (tile + n * wide).store((dense + (term + n) * columns + column).load(width))
        with code.loop(0, high) as n:
            target = out + (row + n) * columns + column
            source = code.builder.select(term > 0, target.pointer, (start + (row + n) * stride + column).pointer)
            (target + columns * 4).prefetch()
            total = found.added(n, tile, Array(code, source, code.real).load(width))
            if done is not None:
                lanes = ir.Constant(ir.VectorType(I32, width), list(range(width)))
                old = code.builder.icmp_signed("<", lanes, code.spread(_as_lane(done), width))
                total = code.builder.select(old, target.load(width), total)
            target.store(total)

    with code.loop(0, (bottom - top).in_blocks_of(lists)) as block, code.loop(0, terms.in_blocks_of(depth)) as chunk:
        row, term = top + block * lists, chunk * depth
        high, deep = (bottom - row).at_most(lists), (terms - term).at_most(depth)
        if transposed:
            found.fill(x + term * rows + row, rows, deep, high, transposed)
        else:
            found.fill(x + row * terms + term, terms, high, deep, transposed)
        rest = right - (right - left) % wide
        with code.loop(left, rest, wide) as column:
            add_tile(column, wide, None)
        with code.loop(rest, right, wide // 2) as column:
            within = column.at_most(right - wide // 2)
            add_tile(within, wide // 2, column - within)
    return code.compile()


class Lists:
    """For each row of a block of the result, the terms that are not zero: their values and their places in a tile."""

    def __init__(self, code: Emitter, lists: Index, room: Index, pitch: Index) -> None:
        self.code, self.room, self.pitch = code, room, pitch  # The last is from one row of a tile to the next.
        self.places = code.array("places", torch.int32) + code.part * lists * room
        self.values = code.array("values") + code.part * lists * room
        self.counts = code.array("counts", torch.int32) + code.part * lists

    def fill(self, x: Array, stride: Index, height: Index, width: Index, transposed: bool) -> None:
        """A list for each row of ``x``, or if ``transposed`` for each column. A NaN is no zero."""
        code, builder = self.code, self.code.builder
        with code.loop(0, width if transposed else height) as n:
            (self.counts + n).store(_as_lane(code.index(0)))
        with code.loop(0, height) as row:
            line = x + row * stride
            for column, lanes in code.spans(width, (64, 8, 1)):
                for ahead in range(0, lanes // 16 * 16, 16):
                    (line + stride * 2 + column + ahead).prefetch()
                others = builder.fcmp_unordered("!=", (line + column).load(lanes), code.constant(0.0, lanes))
                bits = code.variable(builder.zext(builder.bitcast(others, ir.IntType(lanes)), I64))
                with code.loop(0, Index(code, builder.ctpop(builder.load(bits)))):
                    left = builder.load(bits)
                    builder.store(builder.and_(left, builder.sub(left, I64(1))), bits)
                    place = column + Index(code, builder.cttz(left, ir.IntType(1)(1)))
                    own, term = (place, row) if transposed else (row, place)
                    count = _read(self.counts + own)
                    (self.counts + own).store(_as_lane(count + 1))
                    (self.places + own * self.room + count).store(_as_lane(term * self.pitch))
                    (self.values + own * self.room + count).store((line + place).load(1))

    def added(self, own: Index, tile: Array, start: ir.Value) -> ir.Value:
        """``start``, and each value of one list times its row of the ``tile``."""
        code, builder, width = self.code, self.code.builder, start.type.count
        total = code.variable(start)
        with code.loop(own * self.room, own * self.room + _read(self.counts + own)) as n:
            value, row = code.spread((self.values + n).load(1), width), (tile + _read(self.places + n)).load(width)
            builder.store(code.intrinsic("fmuladd", value, row, builder.load(total)), total)
        return builder.load(total)


def _read(integers: Array) -> Index:
    builder = integers.code.builder
    return Index(integers.code, builder.zext(builder.load(integers.pointer), I64))


def _as_lane(index: Index) -> ir.Value:
    builder = index.code.builder
    return builder.bitcast(builder.trunc(index.value, I32), ir.VectorType(I32, 1))
