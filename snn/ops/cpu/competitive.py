"""The steps of a competitive layer, one sample after another. Each input spike adds one row of the weights."""

import functools

import torch
from llvmlite import ir
from torch import Tensor

from snn.ops.cpu.emitter import Emitter, Index, Vector
from snn.ops.cpu.native import Kernel, count_parts
from snn.ops.cpu.sparse import Lists

_PART = 1 << 23  # products, with the zeros, that are worth a thread
_GIVEN = ("x", "valid", "weight", "threshold", "fired", "potentials", "traces")


def compete(given: list[Tensor], constants: list[float], learns: bool) -> Tensor:
    """As ``Competitive._reference``. All tensors are contiguous and of one type, and the weights ``[in, out]``."""
    (steps, batch, inputs), neurons = (x := given[0]).shape, given[2].shape[1]
    parts = 1 if learns else min(batch, count_parts(x.numel() * neurons, _PART))
    room, spikes = inputs + 16, x.new_empty(steps, batch, neurons)
    lists = {name: x.new_empty(parts, room, dtype=torch.int32) for name in ("places", "counts")}
    tensors = {"spikes": spikes, "values": x.new_empty(parts, room), "constants": x.new_tensor(constants)}
    sizes = {"steps": steps, "batch": batch, "inputs": inputs, "neurons": neurons, "room": room}
    _kernel(x.dtype, learns)(parts, {**dict(zip(_GIVEN, given, strict=True)), **lists, **tensors, **sizes})
    return spikes


@functools.cache
def _kernel(dtype: torch.dtype, learns: bool) -> Kernel:
    code = Emitter(dtype)
    b, number = code.builder, code.constant
    steps, batch, inputs, neurons, room = map(code.integer, ("steps", "batch", "inputs", "neurons", "room"))
    x, valid, weight, threshold, fired, potentials, traces = map(code.array, _GIVEN)
    spikes, constants = code.array("spikes"), code.array("constants")
    leak, inhibition, trace_leak, rate, adaptation, anneal = ((constants + n).load(1) for n in range(6))
    events = Lists(code, code.index(1), room, neurons)
    events.counts += code.part * (room - 1)  # Two threads share no line of the cache.

    def times(factor: Vector, values: Vector) -> Vector:
        return b.fmul(code.spread(factor, values.type.count), values)

    def any_above(first: Vector, second: Vector) -> ir.Value:
        bits = ir.IntType(first.type.count)
        return b.icmp_unsigned("!=", b.bitcast(b.fcmp_ordered(">", first, second), bits), bits(0))

    def learn() -> None:
        count, squares = (fired + winner).load(1), code.variable(number(1e-24, 1))  # Zeros stay zeros.
        plasticity = b.fdiv(anneal, b.fadd(anneal, count))
        (fired + winner).add(number(1.0, 1))
        with code.loop(0, inputs) as n:
            (own := weight + n * neurons + winner).add(b.fmul(b.fmul(plasticity, rate), (trace + n).load(1)))
            b.store(b.fadd(b.load(squares), b.fmul(own.load(1), own.load(1))), squares)
        scale = b.fdiv(number(1.0, 1), code.intrinsic("sqrt", b.load(squares)))
        with code.loop(0, inputs) as n:
            (own := weight + n * neurons + winner).store(b.fmul(own.load(1), scale))
        (threshold + winner).add(rise := b.fmul(plasticity, adaptation))
        share = b.fdiv(b.fneg(rise), b.bitcast(b.uitofp(neurons.value, code.real), rise.type))
        for n, lanes in code.spans(neurons):
            (threshold + n).add(code.spread(share, lanes))

    first, last = (batch * part // code.parts for part in (code.part, code.part + 1))
    with code.loop(first, last) as sample, code.loop(0, steps) as step:
        row, v, trace = step * batch + sample, potentials + sample * neurons, traces + sample * inputs
        events.fill(x + row * inputs, batch * inputs, code.index(1), inputs, transposed=False)
        for n, lanes in code.spans(inputs):
            (trace + n).store(b.fadd(times(trace_leak, (trace + n).load(lanes)), (x + row * inputs + n).load(lanes)))
        fires = code.variable(ir.IntType(1)(0))
        for n, lanes in code.spans(neurons, (8 * code.lanes, 2 * code.lanes, 1)):
            (v + n).store(charge := events.added(code.index(0), weight + n, times(leak, (v + n).load(lanes))))
            (spikes + row * neurons + n).store(b.fsub(charge, charge))
            b.store(b.or_(b.load(fires), any_above(charge, (threshold + n).load(lanes))), fires)
        with b.if_then(b.and_(b.load(fires), any_above((valid + row).load(1), number(0.0, 1)))):
            most, place = code.variable(number(0.0, 1)), code.variable(code.index(0).value)
            with code.loop(0, neurons) as n:
                excess = b.fsub((v + n).load(1), (threshold + n).load(1))
                with b.if_then(any_above(excess, b.load(most)), likely=False):
                    b.store(excess, most)
                    b.store(n.value, place)
            winner = Index(code, b.load(place))
            (spikes + row * neurons + winner).add(number(1.0, 1))
            loss = b.fneg(b.fmul(inhibition, (v + winner).load(1)))
            for n, lanes in code.spans(neurons):
                (v + n).add(code.spread(loss, lanes))
            (v + winner).store(number(0.0, 1))
            if learns:
                learn()
    return code.compile(flush=True)
