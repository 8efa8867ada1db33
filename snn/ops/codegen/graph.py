"""Scalar expressions, in the few primitives that a back end has to know.

They are ``add``, ``sub``, ``mul``, ``div``, ``neg``, ``abs``, ``floor``, ``sqrt``, ``exp``, ``log``, ``exp2``,
``log2``, ``sin``, ``cos``, ``erf``, ``lt``, ``le``, ``eq``, ``ne``, ``where``, ``fma``, which rounds ``a * b + c``
once, and ``single``, which rounds to float32. There is one type, the kernel's float, and a truth value is 0 or 1.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

Entry = tuple[Any, ...]
"""A primitive with the positions of its operands, or a leaf with its argument."""

LEAVES = frozenset({"x", "state", "value", "number", "constant", "grad_output", "grad_next"})
COMPARISONS = frozenset({"lt", "le", "eq", "ne"})

Result = TypeVar("Result")


class Number(float):
    """A number from the user's code. It becomes an argument of the kernel, so that changing it compiles nothing."""


class Graph:
    """Entries in the order in which they can be computed. No expression stands in it twice."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.numbers: list[float] = []
        self._nodes: dict[Entry, int] = {}

    def leaf(self, kind: str, argument: float = 0) -> "Node":
        return self._node((kind, argument))

    def apply(self, primitive: str, *operands: "Operand") -> "Node":
        return self._node((primitive, *[self.lift(operand).index for operand in operands]))

    def lift(self, operand: "Operand") -> "Node":
        if isinstance(operand, Node):
            return operand
        if not isinstance(operand, Number):
            return self.leaf("constant", float(operand))
        self.numbers.append(float(operand))
        return self.leaf("number", len(self.numbers) - 1)

    def _node(self, entry: Entry) -> "Node":
        index = self._nodes.setdefault(entry, len(self.entries))
        if index == len(self.entries):
            self.entries.append(entry)
        return Node(self, index)


def _operator(primitive: str, swapped: bool = False) -> Callable[["Node", "Operand"], "Node"]:
    if swapped:
        return lambda node, other: node.graph.apply(primitive, other, node)
    return lambda node, other: node.graph.apply(primitive, node, other)


class Node:
    """An expression in a graph, with Python's operators."""

    __slots__ = ("graph", "index")

    def __init__(self, graph: Graph, index: int) -> None:
        self.graph, self.index = graph, index

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)
    eq, ne = _operator("eq"), _operator("ne")

    def __neg__(self) -> "Node":
        return self.graph.apply("neg", self)

    def __abs__(self) -> "Node":
        return self.graph.apply("abs", self)


Operand = Node | float


def needed(entries: Sequence[Entry], wanted: Iterable[int], given: Iterable[int] = ()) -> list[int]:
    """The positions that ``wanted`` are computed from, in order. What lies behind a ``given`` one is left out."""
    found, stops = set(wanted), set(given)
    for index in reversed(range(len(entries))):
        if index in found and index not in stops and entries[index][0] not in LEAVES:
            found.update(entries[index][1:])
    return sorted(found)


def evaluate(
    entries: Sequence[Entry],
    wanted: Sequence[int],
    leaf: Callable[[str, Any], Result],
    apply: Callable[..., Result],
    given: Mapping[int, Callable[[], Result]] | None = None,
) -> list[Result]:
    """Compute ``wanted`` in any domain: machine code, source, or another graph."""
    results: dict[int, Result] = {}
    for index in needed(entries, wanted, given or ()):
        kind, *operands = entries[index]
        if given and index in given:
            results[index] = given[index]()
        else:
            results[index] = leaf(kind, *operands) if kind in LEAVES else apply(kind, *map(results.get, operands))
    return [results[index] for index in wanted]
