"""One step of one neuron with its gradients, as plain data."""

import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from snn.ops.codegen.graph import COMPARISONS, Entry, Graph, Node, evaluate, needed

_CACHED = 1024


class Program(NamedTuple):
    """The fields after ``axes`` are positions in ``entries``. It travels as text, which an operator can take."""

    entries: tuple[Entry, ...]
    axes: tuple[str, ...]
    """For each value that the step reads: ``""``, ``"C"``, ``"T"`` or ``"TC"``."""
    output: int
    next_state: tuple[int, ...]
    grad_x: int | None = None
    """``None`` in a program without gradients."""
    grad_state: tuple[int, ...] = ()
    grad_values: tuple[int | None, ...] = ()
    """Each element's share. The kernel sums them."""
    recurrent: bool = False
    """Whether the last state variable is the output, and is multiplied by a matrix before the next step reads it."""

    def text(self) -> str:
        return json.dumps(self)

    def forward_only(self) -> "Program":
        plain = self._replace(grad_x=None, grad_state=(), grad_values=())
        return _rewritten(plain, graph := Graph(), graph.leaf)

    def roots(self) -> list[int]:
        roots = (self.output, *self.next_state, self.grad_x, *self.grad_state, *self.grad_values)
        return [root for root in roots if root is not None]


@functools.lru_cache(_CACHED)
def parse(text: str) -> Program:
    def frozen(item: Any) -> Any:
        return tuple(map(frozen, item)) if isinstance(item, list) else item

    return Program(*frozen(json.loads(text)))


@functools.lru_cache(_CACHED)
def pruned(program: Program) -> tuple[str, tuple[int, ...], bool]:
    """Without dead code and unread values: the text, the values that remain, and whether the output is 0 or 1."""
    live = (program.entries[index] for index in needed(program.entries, program.roots()))
    read = tuple(sorted(entry[1] for entry in live if entry[0] == "value"))
    grads = tuple(program.grad_values[number] for number in read) if program.grad_values else ()
    program, graph = program._replace(axes=tuple(program.axes[number] for number in read), grad_values=grads), Graph()
    program = _rewritten(program, graph, lambda kind, n: graph.leaf(kind, read.index(n) if kind == "value" else n))
    return program.text(), read, _is_binary(program.entries, program.output)


@functools.lru_cache(_CACHED)
def with_affine(text: str, axes: str = "TC") -> str:
    """The step on ``x * scale + shift``. Those two are the last values, with these ``axes``."""
    program, graph = parse(text), Graph()
    x, scale, shift = graph.leaf("x"), *(graph.leaf("value", len(program.axes) + n) for n in range(2))
    program = _rewritten(program, graph, lambda kind, n: x * scale + shift if kind == "x" else graph.leaf(kind, n))
    if program.grad_x is not None:
        grad = Node(graph, program.grad_x)
        grads = (*program.grad_values, (grad * x).index, grad.index)
        program = program._replace(grad_x=(grad * scale).index, grad_values=grads)
    return program._replace(entries=tuple(graph.entries), axes=(*program.axes, axes, axes)).text()


@functools.lru_cache(_CACHED)
def with_feedback(text: str) -> str:
    """The step on ``x`` plus a product of its own last output."""
    program, graph = parse(text), Graph()
    last = len(program.next_state)

    def leaf(kind: str, argument: Any) -> Node:
        added = {"x": "state", "grad_output": "grad_next"}.get(kind)
        return graph.leaf(kind, argument) + graph.leaf(added, last) if added else graph.leaf(kind, argument)

    program = _rewritten(program, graph, leaf)
    grads = () if program.grad_x is None else (*program.grad_state, program.grad_x)
    return program._replace(next_state=(*program.next_state, program.output), grad_state=grads, recurrent=True).text()


def _rewritten(program: Program, graph: Graph, leaf: Callable[[str, Any], Node]) -> Program:
    """``program``'s live entries in ``graph``, with other leaves."""
    roots = program.roots()
    nodes = evaluate(program.entries, roots, leaf, graph.apply)
    moved = {root: node.index for root, node in zip(roots, nodes, strict=True)}

    def move(field: Any) -> Any:
        return tuple(map(move, field)) if isinstance(field, tuple) else moved.get(field)

    fields = ("output", "next_state", "grad_x", "grad_state", "grad_values")
    return program._replace(entries=tuple(graph.entries), **{name: move(getattr(program, name)) for name in fields})


def _is_binary(entries: tuple[Entry, ...], index: int) -> bool:
    """Whether it is sure to be 0, 1 or NaN."""
    kind, *operands = entries[index]
    if kind == "where":
        condition, chosen, other = operands
        passes_nan = entries[condition] == ("ne", chosen, chosen)
        return (passes_nan or _is_binary(entries, chosen)) and _is_binary(entries, other)
    if kind in ("mul", "single"):
        return all(_is_binary(entries, operand) for operand in operands)
    if kind == "constant":
        return operands[0] in (0, 1)
    return kind in COMPARISONS
