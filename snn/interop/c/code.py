"""C as it is being written: its tables, the fields of its state, and its statements.

A layer's values are channels-last, so that a spike adds one contiguous row of weights. Loops call the channel ``c`` and
the pixel ``p``, and ``t`` is the step.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from snn.ops.codegen.program import evaluate, parse
from snn.ops.codegen.tracing import Traced, apply_to_tensors

TYPES = {"float": "float32", "uint8_t": "uint8", "int8_t": "int8", "int16_t": "int16", "int32_t": "int32"}
ROW = 12  # numbers on a line of a table

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}


class Value(NamedTuple):
    """A layer's output at one step."""

    text: str
    """An expression for the channel ``c`` at the pixel ``p``."""
    shape: tuple[int, ...]
    whole: bool = False
    """Whether it is computed in integers."""

    @property
    def type(self) -> str:
        return "int32_t" if self.whole else "float"


def identifier(text: str) -> str:
    name = "_".join(re.findall("[A-Za-z0-9]+", text))
    return name if name[:1].isalpha() else f"net_{name}".removesuffix("_")


def string(text: str) -> str:
    """Octal escapes end after three digits, and without a question mark there is no trigraph."""
    plain = set(range(32, 127)) - set(b'"\\?')
    return '"' + "".join(chr(b) if b in plain else f"\\{b:03o}" for b in text.encode("utf-8", "replace")) + '"'


def literals(values: Tensor) -> list[str]:
    """The shortest that give the same bits."""
    suffix = {torch.float32: "f"}.get(values.dtype, "")
    special = {"inf": "INFINITY", "-inf": "-INFINITY", "nan": "NAN"}
    return [special.get(text, text + suffix) for text in values.detach().flatten().numpy().astype(str).tolist()]


def place(shape: Sequence[int], channels_last: bool = True) -> str:
    """The index of ``c`` at ``p``."""
    pixels = math.prod(shape[1:])
    return "c" if pixels == 1 else f"p * {shape[0]} + c" if channels_last else f"c * {pixels} + p"


class Code:
    def __init__(self, prefix: str) -> None:
        self.tables: list[str] = []
        self.table_bytes = 0
        self.fields: dict[str, tuple[str, int]] = {"step": ("int32_t", 1)}
        self.lines: list[str] = []
        self._names = {f"{prefix}_{name}" for name in ("state", "reset", "scale", "step", "classes")}
        self._depth = 1

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text if text else "")

    def take(self) -> str:
        """The statements so far, as the body of a function."""
        text, self.lines = "\n".join(self.lines), []
        return text

    @contextmanager
    def loop(self, index: str, end: int | str, start: int | str = 0) -> Iterator[None]:
        self.line(f"for (int32_t {index} = {start}; {index} < {end}; {index}++) {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    @contextmanager
    def each(self, shape: Sequence[int]) -> Iterator[None]:
        with ExitStack() as loops:
            if (pixels := math.prod(shape[1:])) > 1:
                loops.enter_context(self.loop("p", pixels))
            loops.enter_context(self.loop("c", shape[0]))
            yield

    def field(self, name: str, kind: str, count: int) -> str:
        self.fields[name := self._unique(name)] = kind, count
        return f"state->{name}"

    def table(self, name: str, values: Tensor) -> str:
        """Integers take the narrowest type that holds them."""
        if values.is_floating_point():
            kind = "double" if values.dtype == torch.float64 else "float"
        else:
            given = values.numpy()
            kind = next(kind for kind, held in TYPES.items() if kind != "float" and (given.astype(held) == given).all())
        items, name = literals(values), self._unique(name)
        rows = "".join(f"    {', '.join(items[start : start + ROW])},\n" for start in range(0, len(items), ROW))
        self.tables.append(f"static const {kind} {name}[{len(items)}] = {{\n{rows}}};")
        self.table_bytes += len(items) * np.dtype(TYPES.get(kind, kind)).itemsize
        return name

    def constant(self, name: str, values: Tensor, whole: bool = False, row: str = "") -> str:
        """An expression for ``[]``, ``[C]`` or ``[T, C]``, whose last row serves all later steps, or for ``row``.

        What is the same along an axis is stored once.
        """
        values = torch.atleast_2d(values.round().long() if whole else values)
        values = values[:1] if (values == values[:1]).all() else values
        values = values[:, :1] if (values == values[:, :1]).all() else values
        rows, channels = values.shape
        if rows == channels == 1:
            return literals(values)[0]
        row = row or f"(t < {rows} ? t : {rows - 1})"
        index = "c" if rows == 1 else row if channels == 1 else f"{row} * {channels} + c"
        return f"{self.table(name, values)}[{index}]"

    def by_element(self, name: str, values: Tensor) -> str:
        """The same for one step's ``[C, ...]``."""
        return self.constant(name, values.reshape(len(values), -1).T, row="p")

    def program(
        self, name: str, traced: Traced, values: Mapping[str, Tensor | str], x: Value, state: Sequence[str] = ()
    ) -> str:
        """Write one element's step, which updates ``state``, and return its output.

        Whatever depends on neither the input nor the state is computed here, and becomes a table.
        """
        program, first = parse(traced.program), len(self.lines)
        values = {key: v if isinstance(v, str) else v.float() for key, v in values.items()}  # The program's one type
        written: dict[Tensor, str] = {}

        def text(term: Tensor | str) -> str:
            if isinstance(term, str):
                return term
            if term not in written:
                role = next((key for key, value in values.items() if value is term), "constant")
                written[term] = self.constant(f"{name}_{role}", term, x.whole)
            return written[term]

        def variable(expression: str) -> str:
            self.line(f"const {x.type} {(own := f'v{len(self.lines) - first}')} = {expression};")
            return own

        def leaf(kind: str, argument: int) -> Tensor | str:
            if kind in ("number", "constant"):
                return torch.tensor(traced.numbers[argument] if kind == "number" else argument, dtype=torch.float32)
            if kind == "value":
                return values[traced.values[argument]]
            return variable(x.text if kind == "x" else state[argument])

        def apply(primitive: str, *terms: Tensor | str) -> Tensor | str:
            if len(known := [term for term in terms if isinstance(term, Tensor)]) == len(terms):
                return apply_to_tensors(primitive, *known)
            if primitive == "single" or (primitive == "floor" and x.whole):  # There, C's division has truncated.
                return terms[0]
            if primitive == "ne" and x.whole and terms[0] is terms[1]:  # The test for NaN
                return "0"
            return variable(_expression(primitive, [*map(text, terms)]))

        output, *later = map(text, evaluate(program.entries, [program.output, *program.next_state], leaf, apply))
        for target, result in zip(state, later, strict=True):
            self.line(f"{target} = {result};")
        return output

    def _unique(self, name: str) -> str:
        stem = name = identifier(name)
        number = 1
        while name in self._names:
            name = f"{stem}_{(number := number + 1)}"
        self._names.add(name)
        return name


def _expression(primitive: str, operands: Sequence[str]) -> str:
    if primitive in _OPERATORS:
        return f" {_OPERATORS[primitive]} ".join(operands)
    if primitive == "where":
        return "{} != 0 ? {} : {}".format(*operands)
    if primitive == "neg":
        return f"-{operands[0]}"
    return f"{'fabs' if primitive == 'abs' else primitive}f({', '.join(operands)})"
