"""A recurrent layer's convolution inside the CPU's kernels. A tile is one image.

A spike adds its filters to the currents around it, in a copy of the image with a margin. There, each row of a filter
covers one run of memory. The channels and the filter's size are constants, so that the sums stay in registers.
"""

from collections.abc import Iterator

from torch import Tensor

from snn.ops.cpu.emitter import Array, Index
from snn.ops.cpu.native import Arguments
from snn.ops.cpu.tile import Feedback, Tile


def arguments(weight: Tensor, height: int, width: int, parts: int) -> Arguments:
    """Those that take the place of a matrix's."""
    (channels, _, tall, wide), turned = weight.shape, weight.flip(2, 3)
    padded = weight.new_empty(parts, height + tall - 1, width + wide - 1, channels)
    outgoing, incoming = turned.permute(1, 2, 3, 0).contiguous(), turned.permute(2, 3, 0, 1).contiguous()
    return {"outgoing": outgoing, "incoming": incoming, "padded": padded, "down": height, "across": width}


def weight_gradient(grad_outgoing: Tensor) -> Tensor:
    channels, _, tall, wide = grad_outgoing.shape
    return grad_outgoing.view(channels, tall, wide, channels).permute(3, 0, 1, 2).flip(2, 3)


class LocalFeedback(Feedback):
    def __init__(self, tile: Tile) -> None:
        super().__init__(tile)
        code, (self._channels, self._tall, self._wide) = tile.code, tile.program.filters
        self._size, self._run = code.index(self._channels), self._wide * self._channels
        self.weights = self._size * self._tall * self._run
        self._down, self._across = code.integer("down"), code.integer("across")
        self._pitch = (self._across + self._wide - 1) * self._channels
        self._area = (self._down + self._tall - 1) * self._pitch
        self._padded = code.array("padded") + code.part * self._area
        self._registers = 24 if code.lanes * code.dtype.itemsize == 64 else 12

    def multiply(self, spikes: Array, currents: Array) -> None:
        code = self._code
        self._clear()
        for source, count, vectors in self._around(spikes):
            totals = [code.variable(place.load(lanes)) for place, _, lanes in vectors]
            with code.loop(0, count) as number:
                neuron = self._neuron(number)
                filters = self._outgoing + neuron * (self._tall * self._run)
                for total, (_, offset, lanes) in zip(totals, vectors, strict=True):
                    self._accumulate(total, source + neuron, (filters + offset).load(lanes))
            for total, (place, _, _) in zip(totals, vectors, strict=True):
                place.store(code.builder.load(total))
        for inside, own, lanes in self._inside():
            (currents + own).store(inside.load(lanes))

    def add_gradient(self, spikes: Array, grads: Array, sums: Array) -> None:
        code = self._code
        self._clear()
        for inside, own, lanes in self._inside():
            inside.store((grads + own).load(lanes))
        for source, count, vectors in self._around(spikes):
            loaded = [place.load(lanes) for place, _, lanes in vectors]
            with code.loop(0, count) as number:
                neuron = self._neuron(number)
                spike, filters = (source + neuron).load(1), sums + neuron * (self._tall * self._run)
                for grad, (_, offset, lanes) in zip(loaded, vectors, strict=True):
                    total = filters + offset
                    total.store(code.intrinsic("fmuladd", code.spread(spike, lanes), grad, total.load(lanes)))

    def carry_back(self, grads: Array, incoming: Array, results: Array) -> None:
        """From the copy of ``grads`` that ``add_gradient`` has left."""
        code, channels, columns = self._code, self._channels, self._vectors(self._channels)
        most = max(1, min(8, self._registers // len(columns)))
        with code.loop(0, self._down) as y:
            for x, pixels in code.spans(self._across, sorted({most, (most + 1) // 2, 1}, reverse=True)):
                totals = [[code.variable(code.constant(0.0, lanes)) for _, lanes in columns] for _ in range(pixels)]
                with code.loop(0, self._tall) as row, code.loop(0, self._run) as tap:
                    source = self._padded + (y + row) * self._pitch + x * channels + tap
                    for number, (column, lanes) in enumerate(columns):
                        weights = (incoming + (row * self._run + tap) * channels + column).load(lanes)
                        for pixel in range(pixels):
                            self._accumulate(totals[pixel][number], source + pixel * channels, weights)
                for pixel in range(pixels):
                    for total, (column, _) in zip(totals[pixel], columns, strict=True):
                        (results + (y * self._across + x + pixel) * channels + column).store(code.builder.load(total))

    def _around(self, spikes: Array) -> Iterator[tuple[Array, Index, list[tuple[Array, int, int]]]]:
        """Loop over the pixels: the spikes, their count, and in turns the vectors that they reach.

        Each of those has its address in the copy, its offset in a neuron's filters, and its lanes.
        """
        code = self._code
        with code.loop(0, self._down) as y, code.loop(0, self._across) as x:
            source, corner = spikes + (y * self._across + x) * self._channels, y * self._pitch + x * self._channels
            count, rows = self._find(source), [self._padded + corner + self._pitch * n for n in range(self._tall)]
            run = self._vectors(self._run)
            vectors = [(row + at, n * self._run + at, lanes) for n, row in enumerate(rows) for at, lanes in run]
            size = -(-len(vectors) // -(-len(vectors) // self._registers))
            for first in range(0, len(vectors), size):
                yield source, count, vectors[first : first + size]

    def _inside(self) -> Iterator[tuple[Array, Index, int]]:
        """Loop over the image: the address in the copy, the offset in a plane, and the lanes."""
        length = self._across * self._channels
        with self._code.loop(0, self._down) as y:
            row = self._padded + (y + self._tall // 2) * self._pitch + self._wide // 2 * self._channels
            for index, lanes in self._code.spans(length):
                yield row + index, y * length + index, lanes

    def _clear(self) -> None:
        for index, lanes in self._code.spans(self._area):
            (self._padded + index).store(self._code.constant(0.0, lanes))

    def _vectors(self, count: int) -> list[tuple[int, int]]:
        return [(start, min(self._code.lanes, count - start)) for start in range(0, count, self._code.lanes)]
