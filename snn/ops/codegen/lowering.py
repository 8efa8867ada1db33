"""Turn a surrogate's ``derivative`` into source that both Numba and Triton compile.

The source uses arithmetic and the few functions that each kernel file defines (``where``, ``exp``, ...). Every
number in it is read from the tuple ``n``, so surrogates that differ only in their numbers share one kernel.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.overrides import TorchFunctionMode

from snn.surrogate import Surrogate


@dataclass(frozen=True)
class Derivative:
    """A surrogate with its lowered form. ``source`` is empty where ``obstacle`` says why there is none."""

    surrogate: Surrogate
    attributes: dict[str, Any]
    calls: list[str]
    source: str = ""
    numbers: tuple[float, ...] = ()
    obstacle: str = ""

    def describes(self, surrogate: Surrogate) -> bool:
        """Whether this is still the formula of ``surrogate``, whose numbers a schedule may have changed."""
        if surrogate is not self.surrogate:
            return False
        if torch.compiler.is_compiling():  # Reading the attributes makes the compiler watch them.
            return all(getattr(surrogate, name) == value for name, value in self.attributes.items())
        built_in = type(surrogate).__module__ == Surrogate.__module__  # These are frozen dataclasses.
        return built_in or _calls(surrogate) == self.calls


class _CallLog(TorchFunctionMode):
    def __init__(self) -> None:
        self.calls: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        plain = [value for value in (*args, *(kwargs or {}).values()) if not isinstance(value, torch.Tensor)]
        self.calls.append(f"{func.__name__}{plain}")
        return func(*args, **(kwargs or {}))


def _calls(surrogate: Surrogate) -> list[str]:
    """What ``derivative`` asks of PyTorch: far cheaper than a trace, and it sees a number wherever that is kept."""
    sample = _sample()
    with _CallLog() as log, contextlib.suppress(Exception):
        surrogate.derivative(sample)
    return log.calls


def _sample() -> torch.Tensor:
    return torch.zeros(3, dtype=torch.float64, device="cpu")


# Each is an ATen operation's formula. Its operands, in order, fill the braces; ZERO, ONE and TWO are numbers.
_FORMULAS = {
    "mul": "{} * {}",
    "div": "{} / {}",
    "add": "{} + {}",
    "sub": "{} - {}",
    "rsub": "{1} - {0}",
    "neg": "-{}",
    "reciprocal": "{ONE} / {}",
    "abs": "absolute({})",
    "sign": "where({0} > {ZERO}, {ONE}, where({0} < {ZERO}, -{ONE}, {ZERO}))",
    "exp": "exp({})",
    "log": "log({})",
    "log1p": "log({ONE} + {})",
    "sqrt": "sqrt({})",
    "rsqrt": "{ONE} / sqrt({})",
    "sin": "sin({})",
    "cos": "cos({})",
    "erf": "erf({})",
    "sigmoid": "{ONE} / ({ONE} + exp(-{}))",
    "tanh": "{ONE} - {TWO} / ({ONE} + exp({TWO} * {}))",
    "cosh": "(exp({0}) + exp(-{0})) / {TWO}",
    "relu": "where({0} < {ZERO}, {ZERO}, {0})",
    "threshold": "where({0} <= {1}, {2}, {0})",
    "maximum": "where({0} < {1}, {1}, {0})",
    "minimum": "where({0} > {1}, {1}, {0})",
    "clamp_min": "where({0} < {1}, {1}, {0})",
    "clamp_max": "where({0} > {1}, {1}, {0})",
    "clamp": "where(where({0} < {1}, {1}, {0}) > {2}, {2}, where({0} < {1}, {1}, {0}))",
    # A truth value is held as 0 or 1, so that it needs no type of its own.
    **{
        name: f"where({{}} {sign} {{}}, {{ONE}}, {{ZERO}})"
        for name, sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items()
    },
    **dict.fromkeys(["logical_and", "bitwise_and"], "where({} * {} != {ZERO}, {ONE}, {ZERO})"),
    **dict.fromkeys(["logical_or", "bitwise_or"], "where(absolute({}) + absolute({}) != {ZERO}, {ONE}, {ZERO})"),
    **dict.fromkeys(["logical_not", "bitwise_not"], "where({} == {ZERO}, {ONE}, {ZERO})"),
    "where": "where({} != {ZERO}, {}, {})",
    "masked_fill": "where({1} != {ZERO}, {2}, {0})",
    "ones_like": "{ONE}",
    "zeros_like": "{ZERO}",
    "full_like": "{1}",
    **dict.fromkeys(["scalar_tensor", "_to_copy", "clone", "alias", "detach"], "{}"),
}
_CONSTANTS = {"ZERO": 0.0, "ONE": 1.0, "TWO": 2.0}
_HARMLESS_KEYWORDS = {"dtype", "layout", "device", "pin_memory", "memory_format"}


def lower(surrogate: Surrogate) -> Derivative:
    from torch.fx.experimental.proxy_tensor import make_fx

    values = {name: getattr(surrogate, name, None) for name in dir(surrogate) if not name.startswith("__")}
    attributes = {name: value for name, value in values.items() if isinstance(value, int | float | str)}
    calls = _calls(surrogate)
    try:
        with torch.inference_mode(False):
            traced = make_fx(torch.func.functionalize(lambda x: surrogate.derivative(x)))(_sample())
        source, numbers = _print_graph(traced.graph)
    except Exception as error:  # The user's code may raise anything; the reference then runs it as it is.
        obstacle = f"{type(surrogate).__name__}.derivative cannot be fused ({str(error).partition(chr(10))[0]})"
        return Derivative(surrogate, attributes, calls, obstacle=obstacle)
    return Derivative(surrogate, attributes, calls, source, numbers)


def _print_graph(graph: fx.Graph) -> tuple[str, tuple[float, ...]]:
    numbers = list(_CONSTANTS.values())
    names: dict[fx.Node, str] = {}

    def operand(value: Any) -> str:
        if isinstance(value, fx.Node):
            return names[value]
        numbers.append(float(value))
        return f"n[{len(numbers) - 1}]"

    lines = ["def derivative(x, n):"]
    for node in graph.nodes:
        if node.op == "placeholder":
            names[node] = "x"
        elif node.op == "output":
            lines.append(f"    return {operand(node.args[0])}")
        else:
            names[node] = f"v{len(names)}"
            lines.append(f"    {names[node]} = {_print_operation(node, operand)}")
    return "\n".join(lines) + "\n", tuple(numbers)


def _print_operation(node: fx.Node, operand: Callable[[Any], str]) -> str:
    if node.op != "call_function":
        raise NotImplementedError("it reads a tensor other than x; keep its settings as plain numbers")
    name = str(node.target).split(".")[1]
    args: list[Any] = list(node.args)
    formula = _FORMULAS.get(name)
    if name == "clamp":
        low, high = [*args[1:], None, None][:2]
        args = [args[0], -math.inf if low is None else low, math.inf if high is None else high]
    elif name == "pow":
        formula, args = _power(*args)
    if formula is None or not _is_plain(node, name):
        raise NotImplementedError(f"the kernels lack this use of {name}")
    constants = {key: f"n[{index}]" for index, key in enumerate(_CONSTANTS)}
    return formula.format(*map(operand, args), **constants)


def _is_plain(node: fx.Node, name: str) -> bool:
    """Whether the formula says it all: no factor ``alpha``, and no rounding to a narrow type or a truth value."""
    if not _HARMLESS_KEYWORDS.issuperset(node.kwargs) or (name in ("add", "sub", "rsub") and len(node.args) > 2):
        return False
    dtype = node.meta["val"].dtype
    if dtype == torch.bool:
        return name not in ("_to_copy", "add", "full_like", "masked_fill")
    return dtype in (torch.float32, torch.float64)


def _power(base: Any, exponent: Any) -> tuple[str | None, list[Any]]:
    """Whole powers are products, which are faster and serve a negative base."""
    if isinstance(exponent, fx.Node) and (isinstance(base, fx.Node) or base <= 0):
        return None, []  # A logarithm would turn 0 ** 0 and (-2) ** 2 into NaN.
    if isinstance(exponent, fx.Node) or exponent != int(exponent):
        return "exp({1} * log({0}))", [base, exponent]
    product = " * ".join(["{0}"] * abs(int(exponent))) or "{ONE}"
    return (product if exponent >= 0 else f"{{ONE}} / ({product})"), [base]
