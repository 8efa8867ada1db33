"""A tile of neurons, which a thread takes through all steps while its states stay in the cache.

It is ``height`` groups by ``width`` columns. A group is one row of the input, or those of a pool's window. The columns
are the channels, unless the input is planar: then a row holds the pixels of one channel. Scratch memory comes in
planes, each with room for one value of every neuron in a tile.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from llvmlite import ir

from snn.ops.codegen.program import LEAVES, Program, evaluate, needed
from snn.ops.cpu.emitter import I32, I64, Array, Emitter, Index, Vector, apply


class Place(NamedTuple):
    """Where a vector of neurons lies."""

    lanes: int
    channel: Index
    """within the tile"""
    own: Index
    """in a plane"""
    stored: Index
    """in one step of the input"""
    pooled: Index
    """in one step of the output, or negative if the window gives none"""
    mask: Vector | None = None
    """The lanes that lie within the row, if not all. A plane has room for the others."""
    one_channel: bool = False
    inside: ir.Value | None = None
    """Where this is false, it lies over an odd edge, and repeats an earlier place of its window."""


class Layout(NamedTuple):
    group: int
    """1 without a pool"""
    largest: bool
    planar: bool


Leaves = Mapping[str, Callable[[Any], Vector]]


class Tile:
    def __init__(self, code: Emitter, program: Program, layout: Layout) -> None:
        self.code, self.program, self.group, self.planar = code, program, layout.group, layout.planar
        self._columns, self.channels, self.plane = map(code.integer, ("columns", "channels", "plane"))
        self.step_size, self.output_size = (code.integer(name) * self._columns for name in ("rows", "output_rows"))
        self._values = [code.array(f"value{number}") for number in range(len(program.axes))]
        self._numbers = code.array("numbers")
        self._scratch = code.array("scratch") + code.part * code.integer("planes") * self.plane
        self.planes = 0
        by_channel, self._by_layer, self.noise = _invariants(program)
        self._by_channel = {index: self.reserve() for index in by_channel}

    def reserve(self, count: int = 1) -> Array:
        """Planes of this thread's own. Those after the last that is reserved are its own too."""
        self.planes += count
        return self._scratch + self.plane * (self.planes - count)

    @contextmanager
    def each(self) -> Iterator[None]:
        """Loop over this thread's tiles."""
        code, groups = self.code, self.code.integer("groups")
        height, width = code.integer("tile_height"), code.integer("tile_width")
        run = self.channels if self.planar else groups  # No tile holds the end of one sample and the start of the next.
        across, down = self._columns.in_blocks_of(width), run.in_blocks_of(height)
        self._corners = code.builder.alloca(I64, (height * 4).value)
        count = groups // run * down * across
        with code.loop(count * code.part // code.parts, count * (code.part + 1) // code.parts) as number:
            top, self._left = number // across % down * height, number % across * width
            self._first = number // across // down * run + top
            self.height, self._width = height.at_most(run - top), width.at_most(self._columns - self._left)
            self.start, self.own_channels = (top, self.height) if self.planar else (self._left, self._width)
            self._pitch = self._width if self.program.recurrent else self._width.in_blocks_of(code.lanes) * code.lanes
            self.area = self.height * self._pitch * self.group
            self._prepare()
            if self.group > 1:
                self._find_windows()
            yield

    def windows(self, sizes: Sequence[int] = ()) -> Iterator[list[Place]]:
        """Loop over the tile, a vector of groups at a time.

        A window comes from its last place to its first, so that what a repeated place stores is overwritten.
        """
        code = self.code
        with code.loop(0, self.height) as local:
            rows: list[tuple[Index, ir.Value | None]] = [(output := self._first + local, None)]
            if self.group > 1:
                corner, right, down, output = (Index(code, code.builder.load(at)) for at in self._window(local))
                rows = [(corner, None), (corner + right, right > 0), (corner + down, down > 0)]
                rows.append((corner + right + down, right * down > 0))
            for index, lanes, mask in self._along_row(sizes):
                column, channel, window = self._left + index, local if self.planar else index, []
                for member, (row, inside) in enumerate(rows[: self.group]):
                    own = (local * self.group + member) * self._pitch + index
                    offsets = own, row * self._columns + column, output * self._columns + column
                    window.append(Place(lanes, channel, *offsets, mask, self.planar, inside))
                yield window[::-1]

    def places(self) -> Iterator[Place]:
        for window in self.windows():
            yield from window

    def _along_row(self, sizes: Sequence[int]) -> Iterator[tuple[Index, int, Vector | None]]:
        if self.program.recurrent:  # The feedback needs planes without gaps.
            return ((index, lanes, None) for index, lanes in self.code.spans(self._width, sizes))
        return self.code.vectors(self._width, sizes)

    def channels_last(self, place: Place) -> Vector:
        """Where its neurons would lie in that layout, so that their noise is the same in both."""
        if not self.planar:
            return self.code.count_from(place.stored, place.lanes)
        pixel = place.stored - (self._first + place.channel) * self._columns
        first = (self._first - self.start) * self._columns + pixel * self.channels + self.start + place.channel
        return self.code.count_from(first, place.lanes, self.channels)

    def _window(self, local: Index) -> list[ir.Value]:
        """The addresses of its first row, of the rows from there to the right and down, and of its output's row."""
        return [self.code.builder.gep(self._corners, [(local * 4 + field).value]) for field in range(4)]

    def _find_windows(self) -> None:
        """Once for a tile, since dividing takes as long as a step."""
        code = self.code
        height, width, tall = code.integer("image_height"), code.integer("image_width"), self.group // 2
        across, down = width.in_blocks_of(2), height.in_blocks_of(2)
        with code.loop(0, self.height) as local:
            group = self._first + local
            image, y, x = group // across // down, group // across % down, group % across
            right, below = (width - x * 2 - 1).at_most(1), (height - y * 2 - 1).at_most(1)
            output = (image * (height // tall) + y) * (width // 2) + x
            whole = (right * below if tall > 1 else right) > 0
            fields = (image * height + y * 2) * width + x * 2, right, below * width, output.where(whole, -1)
            for field, address in zip(fields, self._window(local), strict=True):
                code.builder.store(field.value, address)

    def at_step(self, step: Index) -> Callable[..., list[Vector]]:
        """A function that computes entries of the program. What a layer shares is computed here, outside its loop."""
        shared, tables = self._shared(step)
        one_lane = functools.partial(self._leaf, shared, tables, Place(1, step, step, step, step), {})
        common = evaluate(self.program.entries, self._by_layer, one_lane, functools.partial(apply, self.code))

        def compute(wanted: Sequence[int], place: Place, leaves: Leaves, noise: Array | None = None) -> list[Vector]:
            """``noise`` has a plane for each of those entries, which are otherwise computed."""
            kept = {n: functools.partial(self._read, plane, place) for n, plane in self._by_channel.items()}
            for n, value in zip(self._by_layer, common, strict=True):
                kept[n] = functools.partial(self.code.spread, value, place.lanes)
            if noise is not None:
                for number, n in enumerate(self.noise):
                    kept[n] = functools.partial((noise + self.plane * number + place.own).load, place.lanes)
            leaf = functools.partial(self._leaf, shared, tables, place, leaves)
            return evaluate(self.program.entries, wanted, leaf, functools.partial(apply, self.code), kept)

        return compute

    def _prepare(self) -> None:
        """Compute once for a tile what depends on the channel alone, such as a decay from a time constant."""
        shared, tables = self._shared(self.code.index(0))
        for channel, lanes in self.code.spans(self.own_channels) if self._by_channel else ():
            leaf = functools.partial(self._leaf, shared, tables, Place(lanes, channel, channel, channel, channel), {})
            results = evaluate(self.program.entries, list(self._by_channel), leaf, functools.partial(apply, self.code))
            for plane, result in zip(self._by_channel.values(), results, strict=True):
                (plane + channel).store(result)

    def _shared(self, step: Index) -> tuple[dict[tuple[str, int], Vector], dict[int, Array]]:
        numbers = (entry for entry in self.program.entries if entry[0] == "number")
        shared, tables = {entry: (self._numbers + entry[1]).load(1) for entry in numbers}, {}
        for number, (values, axes) in enumerate(zip(self._values, self.program.axes, strict=True)):
            if "C" in axes:
                tables[number] = values + self.start + (step * self.channels if "T" in axes else 0)
            else:
                shared["value", number] = (values + (step if axes else 0)).load(1)
        return shared, tables

    def _leaf(self, shared: Any, tables: Any, place: Place, leaves: Leaves, kind: str, argument: Any) -> Vector:
        if kind == "constant":
            return self.code.constant(argument, place.lanes)
        if (kind, argument) in shared:
            return self.code.spread(shared[kind, argument], place.lanes)
        return self._read(tables[argument], place) if kind == "value" else leaves[kind](argument)

    def _read(self, table: Array, place: Place) -> Vector:
        if place.one_channel:
            return self.code.spread((table + place.channel).load(1), place.lanes)
        return (table + place.channel).load(place.lanes, place.mask)


def _invariants(program: Program) -> tuple[list[int], list[int], list[int]]:
    """The largest expressions that differ only by channel, those that a layer shares, and those of noise alone."""
    varies: list[set[str]] = []
    for kind, *operands in program.entries:
        if kind == "value":
            varies.append(set(program.axes[operands[0]]))
        elif kind in LEAVES:
            varies.append(set() if kind in ("number", "constant") else {"P" if kind == "place" else "N"})
        else:
            varies.append(set().union(*(varies[operand] for operand in operands)))
    shared = (n for n, axes in enumerate(varies) if axes in ({"C"}, {"T"}, set()) or axes - {"C", "T"} == {"P"})
    inner = {n for n in shared if program.entries[n][0] not in LEAVES}
    largest = [n for n in needed(program.entries, program.roots(), inner) if n in inner]
    by_channel, by_layer = ([n for n in largest if varies[n] in kinds] for kinds in ([{"C"}], [{"T"}, set()]))
    return by_channel, by_layer, [n for n in largest if "P" in varies[n]]


class Feedback:
    """A recurrent layer's products, on planes whose rows hold all channels. Forward skips the silent neurons."""

    def __init__(self, tile: Tile) -> None:
        code = self._code = tile.code
        self._tile, self._size = tile, tile.channels
        self.weights = self._size * self._size
        self._outgoing = code.array("outgoing")  # the matrix, with a row for each neuron that fires
        self._active = code.array("active", torch.int32) + code.part * self._size
        self._blocks = (8 * code.lanes, 4 * code.lanes, code.lanes, 1)  # LLVM splits these among registers.

    def multiply(self, spikes: Array, currents: Array) -> None:
        """Sums run in the order of the channels, so that backward finds the same currents."""
        code, size = self._code, self._size
        with code.loop(0, self._tile.height) as row:
            source = spikes + row * size
            count = self._find(source)
            for column, lanes in code.spans(size, self._blocks):
                total = code.variable(code.constant(0.0, lanes))
                with code.loop(0, count) as number:
                    neuron = self._neuron(number)
                    weights = (self._outgoing + neuron * size + column).load(lanes)
                    self._accumulate(total, source + neuron, weights)
                (currents + row * size + column).store(code.builder.load(total))

    def add_gradient(self, spikes: Array, grads: Array, sums: Array) -> None:
        """Add to the gradient of the outgoing matrix."""
        code, size = self._code, self._size
        with code.loop(0, self._tile.height) as row:
            source = spikes + row * size
            count = self._find(source)
            for column, lanes in code.spans(size, self._blocks):
                grad = (grads + row * size + column).load(lanes)
                with code.loop(0, count) as number:
                    neuron = self._neuron(number)
                    spike, total = code.spread((source + neuron).load(1), lanes), sums + neuron * size + column
                    total.store(code.intrinsic("fmuladd", spike, grad, total.load(lanes)))

    def carry_back(self, grads: Array, incoming: Array, results: Array) -> None:
        """From the currents' gradients to the spikes', in blocks of rows that share each load of the matrix."""
        code, size = self._code, self._size
        for column, lanes in code.spans(size, (2 * code.lanes, code.lanes, 1)):
            for first, count in code.spans(self._tile.height, (4, 1)):
                starts = [(first + row) * size for row in range(count)]
                totals = [code.variable(code.constant(0.0, lanes)) for _ in starts]
                with code.loop(0, size) as neuron:
                    weights = (incoming + neuron * size + column).load(lanes)
                    for start, total in zip(starts, totals, strict=True):
                        self._accumulate(total, grads + start + neuron, weights)
                for start, total in zip(starts, totals, strict=True):
                    (results + start + column).store(code.builder.load(total))

    def _accumulate(self, total: ir.Value, factor: Array, weights: Vector) -> None:
        code, builder = self._code, self._code.builder
        spread = code.spread(factor.load(1), weights.type.count)
        builder.store(code.intrinsic("fmuladd", spread, weights, builder.load(total)), total)

    def _find(self, spikes: Array) -> Index:
        """List the neurons of a row that fired, and count them. A NaN counts."""
        code, builder = self._code, self._code.builder
        found = code.variable(I64(0))
        for start, lanes in code.spans(self._size, (32, 8, 1)):
            fired = builder.fcmp_unordered("!=", (spikes + start).load(lanes), code.constant(0.0, lanes))
            bits = builder.zext(builder.bitcast(fired, ir.IntType(lanes)), I64)
            left, before = code.variable(bits), Index(code, builder.load(found))
            after = before + Index(code, builder.ctpop(bits))
            with code.loop(before, after) as number:
                bits = builder.load(left)
                neuron = start + Index(code, builder.cttz(bits, ir.IntType(1)(1)))
                builder.store(builder.trunc(neuron.value, I32), (self._active + number).pointer)
                builder.store(builder.and_(bits, builder.sub(bits, I64(1))), left)
            builder.store(after.value, found)
        return Index(code, builder.load(found))

    def _neuron(self, number: Index) -> Index:
        builder = self._code.builder
        return Index(self._code, builder.zext(builder.load((self._active + number).pointer), I64))
