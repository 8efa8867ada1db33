"""A program as the source of the three functions that the Triton kernels call."""

import functools
from collections.abc import Sequence
from typing import Any

from snn.ops.codegen.graph import evaluate
from snn.ops.codegen.program import Program, parse

_IMPORTS = "\n\nfrom snn.ops.triton.tiles import divide, root\n"
_OPERATORS = {"add": "+", "sub": "-", "mul": "*"}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_FORMS = {
    **{name: f"{{}} {sign} {{}}" for name, sign in _OPERATORS.items()},
    **{name: f"({{}} {sign} {{}}).to(x.dtype)" for name, sign in _COMPARISONS.items()},
    **{name: f"tl.{name}({{}})" for name in ("abs", "floor", "exp", "log", "exp2", "log2", "sin", "cos", "erf")},
    "neg": "-{}",
    "div": "divide({}, {})",
    "fma": "_fused({}, {}, {})",
    "sqrt": "root({})",
    "where": "tl.where({} != 0, {}, {})",
    "single": "{}.to(tl.float32).to(x.dtype)",
}


@functools.cache
def summed(text: str, wanted: tuple[bool, ...]) -> tuple[list[int], list[int]]:
    """The values whose gradients are wanted: those that all steps share, and those with a row for each."""
    axes, numbers = parse(text).axes, [number for number, want in enumerate(wanted) if want]
    return [n for n in numbers if "T" not in axes[n]], [n for n in numbers if "T" in axes[n]]


@functools.cache
def source(text: str, wanted: tuple[bool, ...] | None = None) -> str:
    """Without ``wanted``, for forward alone."""
    program = parse(text).forward_only() if wanted is None else parse(text)
    reads = [
        f"{'load_row' if 'C' in axes else '_one'}(tables[{number}], {'t' if 'T' in axes else 0}, channel, C)"
        for number, axes in enumerate(program.axes)
    ]
    functions = [
        f"def read(tables, t, channel, C):\n    return {_tuple(reads)}\n",
        _function("advance(x, state, value, number)", program, program.output, program.next_state),
    ]
    if wanted is not None:
        shares = ([program.grad_values[number] for number in numbers] for numbers in summed(text, wanted))
        head = "retreat(x, state, value, number, grad_output, grad_next)"
        functions.append(_function(head, program, program.grad_x, program.grad_state, *shares))
    return _IMPORTS + "".join(f"\n\n@inlined\n{function}" for function in functions)


def _function(head: str, program: Program, first: Any, *groups: Sequence[Any]) -> str:
    """It returns the entry ``first`` and a tuple for each of the ``groups``, all in the tile's shape."""
    lines = [f"def {head}:"]

    def assign(expression: str) -> str:
        lines.append(f"    v{len(lines)} = {expression}")
        return f"v{len(lines) - 1}"

    def leaf(kind: str, argument: Any) -> str:
        if kind == "constant":
            return assign(f'tl.full((1, 1), float("{argument!r}"), x.dtype)')
        return kind if kind in ("x", "grad_output") else f"{kind}[{argument}]"

    wanted = [first, *(index for group in groups for index in group)]
    names = evaluate(program.entries, wanted, leaf, lambda name, *operands: assign(_FORMS[name].format(*operands)))
    results = {index: f"tl.broadcast_to({name}, x.shape)" for index, name in zip(wanted, names, strict=True)}
    returned = [results[first], *(_tuple([results[index] for index in group]) for group in groups)]
    return "\n".join([*lines, f"    return {', '.join(returned)}\n"])


def _tuple(items: Sequence[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"
