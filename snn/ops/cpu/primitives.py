"""The graph's primitives on vectors. None is fused or reordered, so a charge is the reference's to the last bit."""

import functools
import math
from collections.abc import Callable

import torch
from llvmlite import ir

from snn.ops.cpu.emitter import I32, Emitter, Vector

_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"}
_ORDERS = {"lt": "<", "le": "<=", "eq": "=="}


def apply(code: Emitter, primitive: str, *operands: Vector) -> Vector:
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
    if primitive == "erf":
        return _by_lane(code, "erf" if code.dtype == torch.float64 else "erff", x)
    if primitive in _POLYNOMIALS and code.dtype == torch.float32:  # The C library would take one lane at a time.
        return _POLYNOMIALS[primitive](code, x)
    return code.intrinsic("fabs" if primitive == "abs" else primitive, *operands)


def _by_lane(code: Emitter, function: str, x: Vector) -> Vector:
    for lane in map(I32, range(x.type.count)):
        x = code.builder.insert_element(x, code.call(function, code.real, code.builder.extract_element(x, lane)), lane)
    return x


def _series(code: Emitter, x: Vector, coefficients: list[float]) -> Vector:
    """From the constant term up."""
    terms = (code.constant(coefficient, x.type.count) for coefficient in reversed(coefficients))
    return functools.reduce(lambda total, term: code.intrinsic("fmuladd", total, x, term), terms)


def _exp(code: Emitter, x: Vector) -> Vector:
    b, number = code.builder, functools.partial(code.constant, lanes=x.type.count)
    low, in_range = b.fcmp_ordered("<", x, number(-87.0)), b.fcmp_ordered("<", x, number(88.0))
    bounded = b.select(low, number(-87.0), b.select(in_range, x, number(88.0)))
    power = code.intrinsic("floor", b.fadd(b.fmul(bounded, number(1 / math.log(2))), number(0.5)))
    # ln 2 in two parts, the first of which has a product that is exact in float32.
    rest = b.fadd(b.fsub(bounded, b.fmul(power, number(0.693359375))), b.fmul(power, number(2.12194440e-4)))
    return b.select(low, number(0.0), b.select(in_range, _grown(code, power, rest), b.fmul(x, number(math.inf))))


def _exp2(code: Emitter, x: Vector) -> Vector:
    b, number = code.builder, functools.partial(code.constant, lanes=x.type.count)
    low, in_range = b.fcmp_ordered("<", x, number(-126.0)), b.fcmp_ordered("<", x, number(127.5))
    bounded = b.select(low, number(-126.0), b.select(in_range, x, number(127.0)))
    power = code.intrinsic("floor", b.fadd(bounded, number(0.5)))
    rest = b.fmul(b.fsub(bounded, power), number(math.log(2)))
    return b.select(low, number(0.0), b.select(in_range, _grown(code, power, rest), b.fmul(x, number(math.inf))))


def _grown(code: Emitter, power: Vector, rest: Vector) -> Vector:
    """``2 ** power * exp(rest)``, for a whole ``power`` and a small ``rest``."""
    b, word = code.builder, functools.partial(code.constant, lanes=rest.type.count, kind=I32)
    exponent = b.add(b.fptosi(power, ir.VectorType(I32, rest.type.count)), word(127))
    scale = b.bitcast(b.shl(exponent, word(23)), rest.type)
    return b.fmul(_series(code, rest, [1 / math.factorial(n) for n in range(8)]), scale)


def _log(code: Emitter, x: Vector, base: float = math.e) -> Vector:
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


def _log2(code: Emitter, x: Vector) -> Vector:
    return _log(code, x, 2)


_POLYNOMIALS: dict[str, Callable[[Emitter, Vector], Vector]] = {"exp": _exp, "exp2": _exp2, "log": _log, "log2": _log2}
