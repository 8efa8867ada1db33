"""Writing a kernel in LLVM's intermediate form.

Explicit vectors compile in a fraction of a second, and do not leave it to chance whether a loop is vectorised. Every
number here is a vector, if only of one lane.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

import torch
from llvmlite import ir

from snn.ops.codegen.noise import BITS, ROUNDS
from snn.ops.cpu.native import Kernel, processor

I16, I32, I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
_ELEMENTS = {torch.float64: ir.DoubleType(), torch.float32: ir.FloatType(), torch.bfloat16: I16}
_ELEMENTS |= {torch.int32: I32, torch.uint8: ir.IntType(8)}
_FLUSH_SUBNORMALS = 0x8040  # in x86's control register, for results and for operands

Vector: TypeAlias = ir.Value


class Emitter:
    """Writes the work of one ``part`` of ``parts``. ``dtype`` is the working type."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self.real = dtype, _ELEMENTS[dtype]
        self.lanes = vector_lanes(dtype)
        self._module = ir.Module()
        self._function = ir.Function(self._module, ir.FunctionType(ir.VoidType(), [I64] * 3), "body")
        self._entry = ir.IRBuilder(self._function.append_basic_block())
        self.builder = ir.IRBuilder(self._function.append_basic_block())
        self.part, self.parts = (Index(self, argument) for argument in self._function.args[:2])
        self._arguments: list[str] = []

    def integer(self, name: str) -> "Index":
        """The argument of this name."""
        block = self._entry.inttoptr(self._function.args[2], I64.as_pointer())
        self._arguments.append(name)
        return Index(self, self._entry.load(self._entry.gep(block, [I64(len(self._arguments) - 1)])))

    def array(self, name: str, dtype: torch.dtype | None = None) -> "Array":
        """The argument of this name, by default in the working type."""
        kind = _ELEMENTS[dtype or self.dtype]
        return Array(self, self._entry.inttoptr(self.integer(name).value, kind.as_pointer()), kind)

    def index(self, value: "Index | int") -> "Index":
        return value if isinstance(value, Index) else Index(self, I64(value))

    def variable(self, initial: ir.Value) -> ir.Value:
        """A place for a value that a loop carries. LLVM keeps it in a register."""
        place = self._entry.alloca(initial.type)
        self.builder.store(initial, place)
        return place

    def constant(self, value: float, lanes: int, kind: ir.Type | None = None) -> Vector:
        return ir.Constant(ir.VectorType(kind or self.real, lanes), [value] * lanes)

    def spread(self, value: Vector, lanes: int) -> Vector:
        """One lane's value in all."""
        return self.builder.shuffle_vector(value, value, self.constant(0, lanes, I32))

    def count_from(self, first: "Index", lanes: int, step: "Index | int" = 1) -> Vector:
        """Evenly spaced integers of 32 bits."""
        builder, counts = self.builder, ir.Constant(ir.VectorType(I32, lanes), list(range(lanes)))
        words = (builder.trunc(self.index(number).value, I32) for number in (first, step))
        start, apart = (self.spread(builder.bitcast(word, ir.VectorType(I32, 1)), lanes) for word in words)
        return builder.add(start, builder.mul(apart, counts))

    def call(self, name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
        kind = ir.FunctionType(result, [operand.type for operand in operands])
        return self.builder.call(self._module.globals.get(name) or ir.Function(self._module, kind, name), operands)

    def intrinsic(self, name: str, *operands: Vector) -> Vector:
        kind = operands[0].type
        return self.call(f"llvm.{name}.v{kind.count}{kind.element.intrinsic_name}", kind, *operands)

    @contextmanager
    def loop(self, start: "Index | int", stop: "Index | int", step: "Index | int" = 1) -> Iterator["Index"]:
        builder, counter = self.builder, self.variable(self.index(start).value)
        test, body, end = (builder.append_basic_block() for _ in range(3))
        builder.branch(test)
        builder.position_at_end(test)
        index = Index(self, builder.load(counter))
        builder.cbranch(index < stop, body, end)
        builder.position_at_end(body)
        yield index
        builder.store((index + step).value, counter)
        builder.branch(test)
        builder.position_at_end(end)

    def spans(self, count: "Index", sizes: Sequence[int] = ()) -> Iterator[tuple["Index", int]]:
        """Loops that cover ``count`` with ever smaller ``sizes``. The caller's body is emitted once for each."""
        start = self.index(0)
        for size in sizes or (self.lanes, 1):
            stop = start + (count - start) // size * size
            with self.loop(start, stop, size) as index:
                yield index, size
            start = stop

    def vectors(self, count: "Index", sizes: Sequence[int] = ()) -> Iterator[tuple["Index", int, Vector | None]]:
        """As ``spans``, but what would go one by one takes a whole vector, with a mask of the lanes that count."""
        for index, lanes in self.spans(count, sizes[:-1] or (self.lanes,)):
            yield index, lanes, None
        whole = count // self.lanes * self.lanes
        with self.builder.if_then(whole < count):
            places = self.count_from(whole - count, self.lanes)
            yield whole, self.lanes, self.builder.icmp_signed("<", places, self.constant(0, self.lanes, I32))

    def compile(self, *, flush: bool = False, quick: bool = False) -> Kernel:
        """``flush`` takes subnormal numbers for 0 on x86, which is slow with them."""
        self.builder.ret_void()
        self._entry.branch(self._function.blocks[1])
        self._function.attributes.add("noinline")
        kernel = ir.Function(self._module, ir.FunctionType(ir.VoidType(), [I64.as_pointer()]), "kernel")
        start, test, body, end = (kernel.append_basic_block() for _ in range(4))
        builder, (block,) = ir.IRBuilder(start), kernel.args
        self.builder = builder
        if flush := flush and processor()[0].startswith("x86_64"):
            before, during = builder.alloca(I32), builder.alloca(I32)
            self.call("llvm.x86.sse.stmxcsr", ir.VoidType(), before)
            builder.store(builder.or_(builder.load(before), I32(_FLUSH_SUBNORMALS)), during)
            self.call("llvm.x86.sse.ldmxcsr", ir.VoidType(), during)
        builder.branch(test)
        builder.position_at_end(test)
        part, parts = builder.atomic_rmw("add", block, I64(1), "monotonic"), builder.load(builder.gep(block, [I64(1)]))
        builder.cbranch(builder.icmp_signed("<", part, parts), body, end)
        builder.position_at_end(body)
        builder.call(self._function, [part, parts, builder.ptrtoint(builder.gep(block, [I64(2)]), I64)])
        builder.branch(test)
        builder.position_at_end(end)
        if flush:
            self.call("llvm.x86.sse.ldmxcsr", ir.VoidType(), before)
        builder.ret_void()
        return Kernel(str(self._module), tuple(self._arguments), quick)


def _arithmetic(instruction: str) -> Callable[["Index", "Index | int"], "Index"]:
    def apply(index: "Index", other: "Index | int") -> "Index":
        return Index(index.code, getattr(index.code.builder, instruction)(index.value, index.code.index(other).value))

    return apply


@dataclass(frozen=True)
class Index:
    """An integer in the kernel. Division is for those that are not negative."""

    code: Emitter
    value: ir.Value

    __add__, __sub__, __mul__, __floordiv__, __mod__ = map(_arithmetic, ("add", "sub", "mul", "udiv", "urem"))

    def __lt__(self, other: "Index | int") -> ir.Value:
        return self.code.builder.icmp_signed("<", self.value, self.code.index(other).value)

    def __gt__(self, other: "Index | int") -> ir.Value:
        return self.code.index(other) < self

    def where(self, condition: ir.Value, other: "Index | int") -> "Index":
        return Index(self.code, self.code.builder.select(condition, self.value, self.code.index(other).value))

    def at_most(self, other: "Index | int") -> "Index":
        return self.where(self < other, other)

    def in_blocks_of(self, size: "Index | int") -> "Index":
        return (self + size - 1) // size


@dataclass(frozen=True)
class Array:
    """An address. One of 16-bit integers holds bfloat16, and is read and written as float32."""

    code: Emitter
    pointer: ir.Value
    kind: ir.Type

    def __add__(self, offset: Index | int) -> "Array":
        return Array(self.code, self.code.builder.gep(self.pointer, [self.code.index(offset).value]), self.kind)

    def load(self, lanes: int, mask: Vector | None = None) -> Vector:
        code, builder = self.code, self.code.builder
        if mask is None:
            value = builder.load(self._of_vectors(lanes), align=1)
        else:
            zeros = ir.Constant(ir.VectorType(self.kind, lanes), None)
            value = code.call(self._masked("load", lanes), zeros.type, self._of_vectors(lanes), I32(1), mask, zeros)
        if self.kind != I16:
            return value
        bits = builder.shl(builder.zext(value, ir.VectorType(I32, lanes)), code.constant(16, lanes, I32))
        return builder.bitcast(bits, ir.VectorType(ir.FloatType(), lanes))

    def store(self, value: Vector, mask: Vector | None = None) -> None:
        value, lanes = self._to_bfloat16(value) if self.kind == I16 else value, value.type.count
        if mask is None:
            self.code.builder.store(value, self._of_vectors(lanes), align=1)
        else:
            self.code.call(self._masked("store", lanes), ir.VoidType(), value, self._of_vectors(lanes), I32(1), mask)

    def add(self, value: Vector) -> None:
        self.store(self.code.builder.fadd(self.load(value.type.count), value))

    def prefetch(self) -> None:
        address = self.code.builder.bitcast(self.pointer, I32.as_pointer())
        self.code.call("llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))

    def _masked(self, access: str, lanes: int) -> str:
        return f"llvm.masked.{access}.v{lanes}{self.kind.intrinsic_name}.p0"

    def _of_vectors(self, lanes: int) -> ir.Value:
        return self.code.builder.bitcast(self.pointer, ir.VectorType(self.kind, lanes).as_pointer())

    def _to_bfloat16(self, value: Vector) -> Vector:
        """To the nearest even."""
        builder, lanes = self.code.builder, value.type.count
        words = functools.partial(self.code.constant, lanes=lanes, kind=I32)
        bits = builder.bitcast(value, ir.VectorType(I32, lanes))
        odd = builder.and_(builder.lshr(bits, words(16)), words(1))
        rounded = builder.lshr(builder.add(builder.add(bits, words(0x7FFF)), odd), words(16))
        rounded = builder.select(builder.fcmp_unordered("uno", value, value), words(0x7FC0), rounded)
        return builder.trunc(rounded, ir.VectorType(I16, lanes))


def largest(code: Emitter, window: Sequence[Vector]) -> tuple[Vector, Vector]:
    """The largest value and its place, as PyTorch's pools choose: the first of equals, or else the last NaN."""
    builder, best = code.builder, window[0]
    place = code.constant(0, best.type.count, I32)
    for number, value in enumerate(window[1:], 1):
        wins = builder.or_(builder.fcmp_ordered(">", value, best), builder.fcmp_unordered("uno", value, value))
        best = builder.select(wins, value, best)
        place = builder.select(wins, code.constant(number, best.type.count, I32), place)
    return best, place


def to_largest(code: Emitter, grad: Vector, place: Vector, count: int) -> list[Vector]:
    """The gradients of the ``count`` values of a window."""
    builder, lanes = code.builder, grad.type.count
    chosen = (builder.icmp_signed("==", place, code.constant(number, lanes, I32)) for number in range(count))
    return [builder.select(wins, grad, code.constant(0.0, lanes)) for wins in chosen]


def vector_lanes(dtype: torch.dtype) -> int:
    return (64 if "+avx512f" in processor()[2] else 32) // dtype.itemsize


_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"}
_ORDERS = {"lt": "<", "le": "<=", "eq": "=="}


def apply(code: Emitter, primitive: str, *operands: Vector) -> Vector:
    """A primitive of the graph. None is fused or reordered, so a charge is the reference's to the last bit."""
    builder, x = code.builder, operands[0]
    zero, one = (code.constant(value, x.type.count) for value in (0.0, 1.0))
    if primitive in _INSTRUCTIONS:
        return getattr(builder, _INSTRUCTIONS[primitive])(*operands)
    if primitive in _ORDERS:
        return builder.select(builder.fcmp_ordered(_ORDERS[primitive], *operands), one, zero)
    if primitive == "ne":
        return builder.select(builder.fcmp_unordered("!=", *operands), one, zero)
    if primitive == "where":
        return builder.select(builder.fcmp_unordered("!=", x, zero), *operands[1:])
    if primitive == "single":
        return builder.fpext(builder.fptrunc(x, ir.VectorType(ir.FloatType(), x.type.count)), x.type)
    if primitive in ("hash", "uniform"):
        return _hash(code, x, operands[1], fraction=primitive == "uniform")
    if primitive == "erf":
        function = "erf" if code.dtype == torch.float64 else "erff"
        for lane in map(I32, range(x.type.count)):
            x = builder.insert_element(x, code.call(function, code.real, builder.extract_element(x, lane)), lane)
        return x
    if primitive in ("exp", "exp2") and code.dtype == torch.float32:  # The C library would take one lane at a time.
        return _exp(code, x, binary=primitive == "exp2")
    if primitive in ("log", "log2") and code.dtype == torch.float32:
        return _log(code, x, 2 if primitive == "log2" else math.e)
    return code.intrinsic("fabs" if primitive == "abs" else primitive, *operands)


def _hash(code: Emitter, bits: Vector, key: Vector, fraction: bool) -> Vector:
    b, word = code.builder, functools.partial(code.constant, lanes=key.type.count, kind=I32)
    bits = b.xor(bits, b.fptosi(key, bits.type))
    for shift, factor in ROUNDS:
        bits = b.mul(b.xor(bits, b.lshr(bits, word(shift))), word(factor))
    if not fraction:
        return bits
    return b.fmul(b.sitofp(b.lshr(bits, word(32 - BITS)), key.type), code.constant(2.0**-BITS, key.type.count))


def _series(code: Emitter, x: Vector, coefficients: list[float]) -> Vector:
    """From the constant term up."""
    terms = (code.constant(coefficient, x.type.count) for coefficient in reversed(coefficients))
    return functools.reduce(lambda total, term: code.intrinsic("fmuladd", total, x, term), terms)


def _exp(code: Emitter, x: Vector, binary: bool) -> Vector:
    """As ``2 ** power * exp(rest)``, for a whole ``power`` and a small ``rest``. ``binary`` makes it ``exp2``."""
    b, number = code.builder, functools.partial(code.constant, lanes=x.type.count)
    least, most = map(number, (-126.5, 128.0) if binary else (-87.5, 89.0))  # Just outside the range of float32.
    low, in_range = b.fcmp_ordered("<", x, least), b.fcmp_ordered("<", x, most)
    bounded = b.select(low, least, b.select(in_range, x, most))
    doublings = bounded if binary else b.fmul(bounded, number(1 / math.log(2)))
    power = code.intrinsic("floor", b.fadd(doublings, number(0.5)))
    if binary:
        rest = b.fmul(b.fsub(bounded, power), number(math.log(2)))
    else:  # ln 2 in two parts, the first of which has a product that is exact in float32.
        rest = b.fadd(b.fsub(bounded, b.fmul(power, number(0.693359375))), b.fmul(power, number(2.12194440e-4)))
    top = b.fcmp_ordered(">", power, number(127.0))  # No number is 2 ** 128, though the result may be one.
    exponent = b.fptosi(b.select(top, number(127.0), power), ir.VectorType(I32, x.type.count))
    scale = b.bitcast(b.shl(b.add(exponent, number(127, kind=I32)), number(23, kind=I32)), x.type)
    result = b.fmul(_series(code, rest, [1 / math.factorial(n) for n in range(8)]), scale)
    result = b.select(top, b.fadd(result, result), result)
    return b.select(low, number(0.0), b.select(in_range, result, b.fmul(x, number(math.inf))))


def _log(code: Emitter, x: Vector, base: float) -> Vector:
    """``x`` is a power of two times ``m`` near 1, and ``log m = 2 artanh((m - 1) / (m + 1))``."""
    b, number = code.builder, functools.partial(code.constant, lanes=x.type.count)
    bits, shift = b.bitcast(x, ir.VectorType(I32, x.type.count)), number(23, kind=I32)
    power = b.ashr(b.sub(bits, number(0x3F3504F3, kind=I32)), shift)  # the bits of 1 / √2
    near = b.bitcast(b.sub(bits, b.shl(power, shift)), x.type)
    ratio = b.fdiv(b.fsub(near, number(1.0)), b.fadd(near, number(1.0)))
    series = b.fmul(ratio, _series(code, b.fmul(ratio, ratio), [2 / n / math.log(base) for n in (1, 3, 5, 7, 9)]))
    result = code.intrinsic("fmuladd", b.sitofp(power, x.type), number(math.log(2, base)), series)
    result = b.select(b.fcmp_ordered("<", x, number(math.inf)), result, x)
    at_most_zero = b.select(b.fcmp_ordered("==", x, number(0.0)), number(-math.inf), number(math.nan))
    return b.select(b.fcmp_ordered(">", x, number(0.0)), result, at_most_zero)
