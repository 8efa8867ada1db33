"""The products of a recurrent layer, on planes whose rows hold all channels. Forward skips the silent neurons."""

import torch
from llvmlite import ir

from snn.ops.cpu.emitter import I32, I64, Array, Index, Vector
from snn.ops.cpu.tile import Tile


class Feedback:
    def __init__(self, tile: Tile) -> None:
        code = self._code = tile.code
        self._tile, self._size = tile, tile.channels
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
