"""PyTorch's elementwise operations, and those that their gradients use, in the graph's primitives.

A formula takes the ATen operation's arguments. A tensor is a ``Node``, and a number is a ``Number``.
"""

import math
from collections.abc import Callable
from functools import reduce
from operator import mul

from snn.ops.codegen.program import Node, Number, Operand


def _primitive(name: str) -> Callable[[Node], Node]:
    return lambda x: x.graph.apply(name, x)


exp, log, exp2, log2 = map(_primitive, ("exp", "log", "exp2", "log2"))
sqrt, floor, erf, sin, cos = map(_primitive, ("sqrt", "floor", "erf", "sin", "cos"))


def where(condition: Node, chosen: Operand, other: Operand) -> Node:
    return condition.graph.apply("where", condition, chosen, other)


def trunc(x: Node) -> Node:
    return where(x < 0, -floor(-x), floor(x))


def _round(x: Node) -> Node:
    """Halves go to the even neighbour."""
    down = floor(x)
    return down + where((x - down).eq(0.5), down - 2 * floor(0.5 * down), x - down > 0.5)


def _scaled(x: Operand, alpha: Operand) -> Operand:
    if alpha == 1:
        return x
    return x * alpha if isinstance(x, Node) else type(x)(x * alpha)  # type: ignore[arg-type]


def _divide(x: Node, y: Operand, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "floor":
        return _floor_divide(x, y)
    return trunc(x / y) if rounding_mode else x / y


def _fmod(x: Node, y: Operand) -> Node:
    """Exact. Each round takes away 23 bits of the quotient, or 52 in float64, so six serve all of float32."""
    rest, size = abs(x), abs(x.graph.lift(y))
    for _ in range(6):
        rest = x.graph.apply("fma", -floor(rest / size), size, rest)
    return where(abs(x) < size, x, _sign(x) * where(rest < 0, rest + size, rest))


def _wraps(rest: Node, y: Node) -> Node:
    """Whether the signs differ."""
    return where(y < 0, rest > 0, rest < 0)


def _floor_divide(x: Node, y: Operand) -> Node:
    """``1 / 0.1`` rounds up to 10, where ``1 // 0.1`` is 9: the exact remainder tells."""
    y = x.graph.lift(y)
    rest = _fmod(x, y)
    quotient = (x - rest) / y - _wraps(rest, y)
    return where(y.eq(0), x / y, floor(quotient) + (quotient - floor(quotient) > 0.5))


def _remainder(x: Operand, y: Operand) -> Node:
    graph = x.graph if isinstance(x, Node) else y.graph  # type: ignore[union-attr]
    x, y = graph.lift(x), graph.lift(y)
    rest = _fmod(x, y)
    return where(_wraps(rest, y), rest + y, rest)


def _maximum(x: Node, y: Operand) -> Node:
    """A NaN in either tensor comes out."""
    larger = where(x < (bound := x.graph.lift(y)), bound, x)
    return where(y.ne(y), y, larger) if isinstance(y, Node) else larger


def _minimum(x: Node, y: Operand) -> Node:
    smaller = where(x > (bound := x.graph.lift(y)), bound, x)
    return where(y.ne(y), y, smaller) if isinstance(y, Node) else smaller


def _clamp(x: Node, low: Operand | None, high: Operand | None) -> Node:
    x = x if low is None else _maximum(x, low)
    return x if high is None else _minimum(x, high)


def _power(base: Operand, exponent: Operand) -> Operand:
    if isinstance(exponent, Node):
        base = exponent.graph.lift(base)
        size = exp2(exponent * log2(abs(base)))  # Powers of two come out exact.
        size = where(exponent.eq(0) + abs(base).eq(1), 1, size)
        signed = where((exponent - 2 * floor(0.5 * exponent)).eq(1), -size, size)
        return where(base < 0, where(floor(exponent).eq(exponent) + base.eq(-math.inf), signed, math.nan), size)
    assert isinstance(base, Node)
    if abs(exponent) == 0.5:
        return sqrt(base) if exponent > 0 else 1 / sqrt(base)
    if exponent % 1 != 0 or abs(exponent) > 16:
        return _power(base, base.graph.lift(exponent))
    product = reduce(mul, [base] * abs(int(exponent))) if exponent else 1  # Far faster than a logarithm.
    return product if exponent >= 0 else 1 / product


def _sign(x: Node) -> Node:
    return where(x < 0, -1, x > 0)


def _sigmoid(x: Node) -> Node:
    return 1 / (1 + exp(-x))


def _series(x: Node, coefficients: list[float]) -> Operand:
    """From the constant term up."""
    terms: list[Operand] = [*reversed(coefficients)]
    return reduce(lambda total, term: total * x + term, terms)


def _expm1(x: Node) -> Node:
    """Near 0, ``exp(x) - 1`` has no digits left."""
    return where(abs(x) < 0.25, x * _series(x, [1 / math.factorial(n) for n in range(1, 13)]), exp(x) - 1)


def _log1p(x: Node) -> Node:
    """The last factor undoes the rounding of ``1 + x``."""
    kept = (1 + x) - 1
    return where(kept.eq(0), x, log(1 + x) * where(kept.eq(x), 1, x / kept))


def _tanh(x: Node) -> Node:
    """A small result is a ratio, and a large one is 1 less a ratio, so that neither loses digits."""
    grown, small = _expm1(2 * abs(x)), abs(x) < 0.5
    ratio = where(small, grown, 2) / (grown + 2)
    return _sign(x) * where(small, ratio, 1 - ratio)


def _cosh(x: Node) -> Node:
    root = exp(0.5 * abs(x))  # Its square overflows before the result does.
    return 0.5 * root * root + 0.5 / (root * root)


def _sinh(x: Node) -> Node:
    return _tanh(x) * _cosh(x)


def _erfc(x: Node) -> Node:
    """In the tail, where ``1 - erf(x)`` has no digits left, its continued fraction."""
    far = _minimum(x, 30)
    square, fraction = far * far, x.graph.lift(0)
    for n in range(30, 0, -1):
        fraction = n * (n - 0.5) / (square + (2 * n + 0.5) - fraction)
    return where(x > 1.5, exp(-square) * (far / math.sqrt(math.pi) / (square + 0.5 - fraction)), 1 - erf(x))


def _atan(x: Node) -> Node:
    """Its series, on a size up to 1 whose angle is halved twice. No back end has it for vectors."""
    steep = abs(x) > 1
    small = where(steep, 1 / abs(x), abs(x))
    for _ in range(2):
        small = small / (1 + sqrt(1 + small * small))
    angle = 4 * small * _series(-small * small, [1 / power for power in range(1, 22, 2)])
    return _sign(x) * where(steep, math.pi / 2 - angle, angle)


def _softplus(x: Node, beta: Operand = 1, threshold: Operand = 20) -> Node:
    return where(x * beta > threshold, x, _log1p(exp(x * beta)) / beta)


def _elu_backward(grad: Node, alpha: float, scale: float, input_scale: float, is_result: bool, x: Node) -> Node:
    below = x / scale + alpha if is_result else exp(x * input_scale) * alpha
    return grad * where(x > 0, 1, below * input_scale) * scale


def _gelu_gate(x: Node, approximate: str) -> tuple[Node, Node]:
    """The factor on ``x``, and its derivative."""
    if approximate == "none":
        return 0.5 * (1 + erf(x * math.sqrt(0.5))), exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    factor, cubic = math.sqrt(2 / math.pi), 0.044715
    tanh = _tanh(factor * (x + cubic * x * x * x))
    return 0.5 * (1 + tanh), 0.5 * (1 - tanh * tanh) * factor * (1 + 3 * cubic * x * x)


def _gelu_backward(grad: Node, x: Node, approximate: str) -> Node:
    gate, slope = _gelu_gate(x, approximate)
    return grad * (gate + x * slope)


def _mish_backward(grad: Node, x: Node) -> Node:
    gate = _tanh(_softplus(x))
    return grad * (gate + x * _sigmoid(x) * (1 - gate * gate))


def _lerp(start: Node, end: Node, weight: Operand) -> Node:
    """From the nearer end, as in PyTorch."""
    weight = start.graph.lift(weight)
    return where(abs(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))


FORMULAS: dict[str, Callable[..., Operand]] = {
    "add": lambda x, y, alpha: x + _scaled(y, alpha),
    "sub": lambda x, y, alpha: x - _scaled(y, alpha),
    "rsub": lambda x, y, alpha: y - _scaled(x, alpha),
    "mul": lambda x, y: x * y,
    "div": _divide,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "fmod": _fmod,
    "neg": lambda x: -x,
    "reciprocal": lambda x: 1 / x,
    "pow": _power,
    "addcmul": lambda x, y, z, value: x + _scaled(y, value) * z,
    "addcdiv": lambda x, y, z, value: x + _scaled(y, value) / z,
    "lerp": _lerp,
    "abs": abs,
    "sign": _sign,
    "sgn": _sign,
    "floor": floor,
    "ceil": lambda x: -floor(-x),
    "trunc": trunc,
    "round": _round,
    "frac": lambda x: x - trunc(x),
    "exp": exp,
    "expm1": _expm1,
    "exp2": exp2,
    "log": log,
    "log1p": _log1p,
    "log2": log2,
    "log10": lambda x: log(x) / math.log(10),
    "logaddexp": lambda x, y: _maximum(x, y) + _log1p(exp(where(x.eq(y), 0, -abs(x - y)))),
    "sqrt": sqrt,
    "rsqrt": lambda x: 1 / sqrt(x),
    "sin": sin,
    "cos": cos,
    "tan": lambda x: sin(x) / cos(x),
    "atan": _atan,
    "erf": erf,
    "erfc": _erfc,
    "sinh": _sinh,
    "cosh": _cosh,
    "maximum": _maximum,
    "minimum": _minimum,
    "clamp": _clamp,
    "clamp_min": _maximum,
    "clamp_max": _minimum,
    "lt": lambda x, y: x < y,
    "le": lambda x, y: x <= y,
    "gt": lambda x, y: x > y,
    "ge": lambda x, y: x >= y,
    "eq": Node.eq,
    "ne": Node.ne,
    "isnan": lambda x: x.ne(x),
    "isinf": lambda x: abs(x).eq(math.inf),
    "logical_and": lambda x, y: where(x, x.graph.lift(y).ne(0), 0),
    "logical_or": lambda x, y: where(x, 1, x.graph.lift(y).ne(0)),
    "logical_xor": lambda x, y: x.ne(0).ne(x.graph.lift(y).ne(0)),
    "logical_not": lambda x: x.eq(0),
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "heaviside": lambda x, at_zero: where(x.eq(0), at_zero, x > 0),
    # Activations, each with the operation that autograd calls for its gradient.
    "sigmoid": _sigmoid,
    "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
    "tanh": _tanh,
    "tanh_backward": lambda grad, y: grad * (1 - y * y),
    "relu": lambda x: where(x < 0, 0, x),
    "threshold": lambda x, threshold, value: where(x <= threshold, value, x),
    "threshold_backward": lambda grad, x, threshold: where(x <= threshold, 0, grad),
    "leaky_relu": lambda x, slope: where(x > 0, x, x * slope),
    "leaky_relu_backward": lambda grad, x, slope, _: where(x > 0, grad, grad * slope),
    "hardtanh": _clamp,
    "hardtanh_backward": lambda grad, x, low, high: where((x > low) * (x < high), grad, 0),
    "hardsigmoid": lambda x: _clamp(x + 3, 0, 6) / 6,
    "hardsigmoid_backward": lambda grad, x: where((x > -3) * (x < 3), grad * _SIXTH, 0),
    "hardswish": lambda x: x * _clamp(x + 3, 0, 6) / 6,
    "hardswish_backward": lambda grad, x: where(x <= -3, 0, where(x < 3, grad * (x / 3 + 0.5), grad)),
    "softshrink": lambda x, size: x - _clamp(x, Number(-size), size),
    "softshrink_backward": lambda grad, x, size: where(abs(x) <= size, 0, grad),
    "hardshrink": lambda x, size: where(abs(x) <= size, 0, x),
    "hardshrink_backward": lambda grad, x, size: where(abs(x) <= size, 0, grad),
    "softplus": _softplus,
    "softplus_backward": lambda grad, x, beta, threshold: where(x * beta > threshold, grad, grad * _sigmoid(x * beta)),
    "elu": lambda x, alpha, scale, input_scale: where(x > 0, x, _expm1(x * input_scale) * alpha) * scale,
    "celu": lambda x, alpha: where(x > 0, x, _expm1(x / alpha) * alpha),
    "elu_backward": _elu_backward,
    "silu": lambda x: x / (1 + exp(-x)),
    "silu_backward": lambda grad, x: grad * _sigmoid(x) * (1 + x * (1 - _sigmoid(x))),
    "gelu": lambda x, approximate: x * _gelu_gate(x, approximate)[0],
    "gelu_backward": _gelu_backward,
    "mish": lambda x: x * _tanh(_softplus(x)),
    "mish_backward": _mish_backward,
}

_SIXTH = 0.1666666716337204  # PyTorch takes float32's, in float64 too.
