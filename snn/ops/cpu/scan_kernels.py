"""The CPU's two kernels for any program: forward over all steps, and backward.

A slot holds a tile's state in one plane for each variable, under recurrence one more for the feedback, and then the
step's noise. States and gradients decay into subnormal numbers over long sequences, so those are flushed.
"""

import functools
from collections.abc import Callable

import torch

from snn.ops.codegen.program import Program, parse
from snn.ops.cpu.emitter import Array, Emitter, Index, Vector, largest, to_largest
from snn.ops.cpu.local_feedback import LocalFeedback
from snn.ops.cpu.native import Kernel
from snn.ops.cpu.tile import Feedback, Layout, Leaves, Place, Tile


@functools.cache
def forward(text: str, dtype: torch.dtype, storage: torch.dtype, layout: Layout) -> tuple[Kernel, int]:
    """The kernel, and the planes of scratch that each thread needs."""
    return _forward(parse(text).forward_only(), dtype, storage, layout)  # Training and evaluation share it.


@functools.cache
def _forward(program: Program, dtype: torch.dtype, storage: torch.dtype, layout: Layout) -> tuple[Kernel, int]:
    scan = _Scan(program, dtype, storage, layout)
    code, tile = scan.code, scan.tile
    outputs, slot = code.array("outputs", storage), tile.reserve(scan.slot_planes)
    with tile.each():
        scan.read_state("initial", slot)
        with code.loop(0, scan.steps) as step:
            scan.advance(step, slot, slot, outputs + step * tile.output_size)
        scan.write_state("final", slot)
    return code.compile(flush=True), tile.planes


@functools.cache
def backward(
    text: str, dtype: torch.dtype, storage: torch.dtype, layout: Layout, static: bool, wanted: tuple[bool, ...]
) -> tuple[Kernel, int, int]:
    """The kernel, the planes of scratch that each thread needs before its slots (see ``segments``), and a slot's."""
    program = parse(text)
    grads = tuple(grad if want else None for grad, want in zip(program.grad_values, wanted, strict=True))
    scan = _Backward(program._replace(grad_values=grads), dtype, storage, layout, static)
    code, tile = scan.code, scan.tile
    length, slots = code.integer("segment"), tile.reserve(0)

    def slot(number: Index) -> Array:
        return slots + number * scan.slot_planes * tile.plane

    with tile.each():
        scan.begin()
        scan.read_state("initial", slots)
        count = scan.steps.in_blocks_of(length)
        with code.loop(0, count) as done:
            segment = count - 1 - done
            start = segment * length
            stop = scan.steps.at_most(start + length)

            def before(step: Index) -> Array:
                return slot(step.in_blocks_of(length).where(step < start, segment + step - start))

            # The feedback and the noise of a segment's last step take one more advance.
            with code.loop(start.where(done > 0, 0), stop - int(not (program.recurrent or tile.noise))) as step:
                scan.advance(step, before(step), before(step + 1), None)
            with code.loop(0, stop - start) as back:
                scan.retreat(stop - 1 - back, before(stop - 1 - back))
            scan.add_up(None)
        scan.end()
    # It runs no slower for being compiled quickly, where forward would.
    return code.compile(flush=True, quick=True), tile.planes, scan.slot_planes


class _Scan:
    _carried: Array  # in backward alone

    def __init__(self, program: Program, dtype: torch.dtype, storage: torch.dtype, layout: Layout) -> None:
        code = self.code = Emitter(dtype)
        self.program, self.tile, self.variables = program, Tile(code, program, layout), len(program.next_state)
        self.slot_planes, self._largest = self.variables + program.recurrent + len(self.tile.noise), layout.largest
        self.steps, self._x, self._x_step = code.integer("steps"), code.array("x", storage), code.integer("x_step")
        self._feedback = (LocalFeedback if program.filters else Feedback)(self.tile) if program.recurrent else None

    def read_state(self, name: str, slot: Array) -> None:
        """From the argument ``name``, or zeros where that is empty."""
        code, tile = self.code, self.tile
        source, given = code.array(name), code.integer(f"{name}_variables")
        with code.loop(0, given) as variable:
            for place in tile.places():
                value = (source + variable * tile.step_size + place.stored).load(place.lanes, place.mask)
                if name == "grad_final" and place.inside is not None:  # A repeated place must add to no sum.
                    value = code.builder.select(place.inside, value, code.constant(0.0, place.lanes))
                (slot + variable * tile.plane + place.own).store(value)
        with code.loop(given, self.variables) as variable:
            self._clear(slot + variable * tile.plane, tile.area)

    def write_state(self, name: str, slot: Array) -> None:
        code, tile = self.code, self.tile
        target = code.array(name)
        with code.loop(0, code.integer(f"{name}_variables")) as variable:
            for place in tile.places():
                value = (slot + variable * tile.plane + place.own).load(place.lanes)
                (target + variable * tile.step_size + place.stored).store(value, place.mask)

    def advance(self, step: Index, before: Array, after: Array, outputs: Array | None) -> None:
        tile, program = self.tile, self.program
        if self._feedback is not None:
            self._feedback.multiply(self._plane(before, self.variables - 1), self._plane(before, self.variables))
        compute, x = tile.at_step(step), self._x + step * self._x_step
        # Noise is a long chain, so it has a loop of its own, in which several vectors wait at once.
        sizes = sorted({4 // tile.group * self.code.lanes, self.code.lanes, 1}, reverse=True)
        for window in tile.windows(sizes) if tile.noise else ():
            for place in window:
                for number, value in enumerate(compute(tile.noise, place, self._leaves(x, before, place))):
                    (self._plane(self._noise(before), number) + place.own).store(value)
        compute = functools.partial(compute, noise=self._noise(before))
        for window in tile.windows():
            fired = []
            for place in window:
                (x + self._x_step + place.stored).prefetch()
                output, *state = compute([program.output, *program.next_state], place, self._leaves(x, before, place))
                for variable, value in enumerate(state):
                    (self._plane(after, variable) + place.own).store(value)
                fired.append(output)
            if outputs is not None:
                self._put(outputs, window[0], fired[::-1])

    def _put(self, outputs: Array, place: Place, fired: list[Vector]) -> None:
        code, target = self.code, outputs + place.pooled
        if len(fired) == 1:
            target.store(fired[0], place.mask)
            return
        total = functools.reduce(code.builder.fadd, fired)
        with code.builder.if_then(place.pooled > -1):
            target.store(largest(code, fired)[0] if self._largest else self._share(total), place.mask)

    def _leaves(self, x: Array, slot: Array, place: Place, grad_output: Vector | None = None) -> Leaves:
        def load(planes: Array, number: int) -> Vector:
            return (self._plane(planes, number) + place.own).load(place.lanes)

        return {
            "x": lambda _: (x + place.stored).load(place.lanes, place.mask),
            "state": lambda variable: load(slot, self._mixed(variable)),
            "place": lambda _: self.tile.channels_last(place),
            "grad_output": lambda _: grad_output,
            "grad_next": lambda variable: load(self._carried, variable),
        }

    def _noise(self, slot: Array) -> Array:
        return self._plane(slot, self.variables + self.program.recurrent)

    def _mixed(self, variable: int) -> int:
        """The plane from which a step reads it: for the last under recurrence, that of the feedback."""
        return variable + (self.program.recurrent and variable == self.variables - 1)

    def _share(self, value: Vector) -> Vector:
        """A pool's factor, which is the same on the way back."""
        return self.code.builder.fmul(value, self.code.constant(1 / self.tile.group, value.type.count))

    def _plane(self, slot: Array, number: int) -> Array:
        return slot + self.tile.plane * number

    def _clear(self, plane: Array, count: Index) -> None:
        for index, lanes in self.code.spans(count):
            (plane + index).store(self.code.constant(0.0, lanes))


class _Backward(_Scan):
    """A value's gradient is summed within the tile first, and then into this thread's own totals."""

    def __init__(
        self, program: Program, dtype: torch.dtype, storage: torch.dtype, layout: Layout, static: bool
    ) -> None:
        super().__init__(program, dtype, storage, layout)
        code, tile = self.code, self.tile
        self._grad_outputs, self._grad_x = code.array("grad_outputs", storage), code.array("grad_x", storage)
        self._carried = tile.reserve(self.slot_planes)
        self._over_steps = tile.reserve() if static else None
        self._per_channel = code.lanes if layout.planar else 1  # sums, which the caller adds up
        self._sums = {n: tile.reserve() for n, grad in enumerate(program.grad_values) if grad is not None}
        self._totals = {number: code.array(f"totals{number}") for number in self._sums}

    def begin(self) -> None:
        self.read_state("grad_final", self._carried)
        for number, plane in self._sums.items():
            self._clear(plane, self._sum_width(number))
        if self._over_steps is not None:
            self._clear(self._over_steps, self.tile.area)

    def retreat(self, step: Index, slot: Array) -> None:
        """One step back, from the state before it."""
        code, tile, program = self.code, self.tile, self.program
        compute, x = functools.partial(tile.at_step(step), noise=self._noise(slot)), self._x + step * self._x_step
        upstream = self._grad_outputs + step * tile.output_size
        grad_x = self._grad_x + step * tile.step_size
        wanted = [program.grad_x, *program.grad_state, *(program.grad_values[number] for number in self._sums)]
        for window in tile.windows():
            (upstream + (window[0].pooled - tile.output_size)).prefetch()
            shares, pairs = [], zip(window, self._incoming(upstream, window, compute, x, slot), strict=True)
            results = (compute(wanted, place, self._leaves(x, slot, place, incoming)) for place, incoming in pairs)
            # Before any store, the compiler can reuse what a max pool has computed.
            for place, (grad, *grads) in zip(window, list(results) if self._largest else results, strict=True):
                if self._over_steps is None:
                    (grad_x + place.stored).store(grad, place.mask)
                else:
                    (self._over_steps + place.own).add(grad)
                for variable, value in enumerate(grads[: self.variables]):
                    (self._plane(self._carried, self._mixed(variable)) + place.own).store(value)
                shares.append(grads[self.variables :])
            for (number, plane), *terms in zip(self._sums.items(), *shares, strict=True):
                total, mask = functools.reduce(code.builder.fadd, terms), window[0].mask
                total = total if mask is None else code.builder.select(mask, total, code.constant(0.0, code.lanes))
                (plane + (window[0].channel * self._per_channel if "C" in program.axes[number] else 0)).add(total)
        self.add_up(step)
        if self._feedback is not None:
            last, currents = self.variables - 1, self._plane(self._carried, self.variables)
            sums = code.array("grad_outgoing") + code.part * self._feedback.weights
            self._feedback.add_gradient(self._plane(slot, last), currents, sums)
            if not program.detached:
                self._feedback.carry_back(currents, code.array("incoming"), self._plane(self._carried, last))

    def _incoming(
        self, upstream: Array, window: list[Place], compute: Callable[..., list[Vector]], x: Array, slot: Array
    ) -> list[Vector]:
        """The gradient of each place's output."""
        code, pooled, lanes, mask = self.code, window[0].pooled, window[0].lanes, window[0].mask
        if len(window) == 1:
            return [(upstream + pooled).load(lanes, mask)]
        grad = (upstream + pooled.where(pooled > -1, 0)).load(lanes, mask)
        grad = code.builder.select(pooled > -1, grad, code.constant(0.0, lanes))
        if not self._largest:
            return [self._share(grad)] * len(window)
        fired = [compute([self.program.output], place, self._leaves(x, slot, place))[0] for place in window[::-1]]
        return to_largest(code, grad, largest(code, fired)[1], len(window))[::-1]

    def add_up(self, step: Index | None) -> None:
        """Move into the totals the sums of this ``step``, or without one the sums that all steps share."""
        code, tile = self.code, self.tile
        for number, plane in self._sums.items():
            axes = self.program.axes[number]
            if ("T" in axes) == (step is not None):
                row = code.part if step is None else code.part * self.steps + step
                first = (row * tile.channels + tile.start) * self._per_channel if "C" in axes else row * code.lanes
                totals = self._totals[number] + first
                for index, lanes in code.spans(self._sum_width(number)):
                    (totals + index).add((plane + index).load(lanes))
                    (plane + index).store(code.constant(0.0, lanes))

    def end(self) -> None:
        self.write_state("grad_initial", self._carried)
        if self._over_steps is not None:
            code, builder = self.code, self.code.builder
            share = builder.fdiv(code.real(1.0), builder.sitofp(self.steps.value, code.real))
            share = builder.bitcast(share, code.constant(0.0, 1).type)
            for place in self.tile.places():
                total = (self._over_steps + place.own).load(place.lanes)
                (self._grad_x + place.stored).store(builder.fmul(total, code.spread(share, place.lanes)), place.mask)

    def _sum_width(self, number: int) -> Index:
        by_channel = "C" in self.program.axes[number]
        return self.tile.own_channels * self._per_channel if by_channel else self.code.index(self.code.lanes)
