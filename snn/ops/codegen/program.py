"""A neuron's step and its gradients as plain data: scalar expressions, in the few primitives that a back end knows.

They are ``add``, ``sub``, ``mul``, ``div``, ``neg``, ``abs``, ``floor``, ``sqrt``, ``exp``, ``log``, ``exp2``,
``log2``, ``sin``, ``cos``, ``erf``, ``lt``, ``le``, ``eq``, ``ne``, ``where``, ``fma``, which rounds ``a * b + c``
once, and ``single``, which rounds to float32. There is one type, the kernel's float, and a truth value is 0 or 1.

Only noise has another: ``hash`` mixes the 32 bits of a ``place`` or of a hash with half a key, and ``uniform`` does the
same and gives the upper bits as a fraction.
"""

import functools
import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

Entry = tuple[Any, ...]
"""A primitive with the positions of its operands, or a leaf with its argument."""

LEAVES = frozenset({"x", "state", "value", "number", "constant", "place", "grad_output", "grad_next"})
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
    filters: tuple[int, ...] = ()
    """If that product is a convolution: its channels, height and width. The image's size is the last two numbers."""
    detached: bool = False
    """Whether no gradient goes back through that product to the output."""

    def text(self) -> str:
        return json.dumps(self)

    def forward_only(self) -> "Program":
        plain = self._replace(grad_x=None, grad_state=(), grad_values=())
        return _rewritten(plain, graph := Graph(), graph.leaf)

    def roots(self) -> list[int]:
        roots = (self.output, *self.next_state, self.grad_x, *self.grad_state, *self.grad_values)
        return [root for root in roots if root is not None]


@functools.lru_cache(1024)
def parse(text: str) -> Program:
    def frozen(item: Any) -> Any:
        return tuple(map(frozen, item)) if isinstance(item, list) else item

    return Program(*frozen(json.loads(text)))


@functools.lru_cache(1024)
def pruned(program: Program) -> tuple[str, tuple[int, ...], bool]:
    """Without dead code and unread values: the text, the values that remain, and whether the output is 0 or 1."""
    live = (program.entries[index] for index in needed(program.entries, program.roots()))
    read = tuple(sorted(entry[1] for entry in live if entry[0] == "value"))
    grads = tuple(program.grad_values[number] for number in read) if program.grad_values else ()
    program, graph = program._replace(axes=tuple(program.axes[number] for number in read), grad_values=grads), Graph()
    program = _rewritten(program, graph, lambda kind, n: graph.leaf(kind, read.index(n) if kind == "value" else n))
    return program.text(), read, _is_binary(program.entries, program.output)


@functools.lru_cache(1024)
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


@functools.lru_cache(1024)
def with_feedback(text: str, filters: tuple[int, ...] = (), detached: bool = False) -> str:
    """The step on ``x`` plus a product of its own last output."""
    program, graph = parse(text), Graph()
    last = len(program.next_state)

    def leaf(kind: str, argument: Any) -> Node:
        added = {"x": "state", "grad_output": None if detached else "grad_next"}.get(kind)
        return graph.leaf(kind, argument) + graph.leaf(added, last) if added else graph.leaf(kind, argument)

    program = _rewritten(program, graph, leaf)
    grads = () if program.grad_x is None else (*program.grad_state, program.grad_x)
    program = program._replace(next_state=(*program.next_state, program.output), grad_state=grads)
    return program._replace(recurrent=True, filters=filters, detached=detached).text()


@functools.lru_cache(1024)
def with_reciprocals(program: Program, zeros: tuple[int, ...]) -> Program:
    """Kernels are bound by their divisions. One by a value that neurons share becomes a product with its reciprocal,
    unless its last digit could reach an output, a state or a jump, as at a rectangle's edge. A spike needs only a sign.

    It is rounded up where ``d · (1 / d) < 1``, or a silent neuron would learn. ``zeros`` are the numbers that are 0.
    """
    graph, own = Graph(), LEAVES - {"value", "number", "constant"}
    entries, thresholds = graph.entries, [("number", index) for index in zeros]

    def cheaper(node: Node) -> Node:
        kind, *operands = entries[node.index]
        if kind != "div" or any(entries[index][0] in own for index in needed(entries, operands[1:])):
            return node
        one = (inverse := 1.0 / Node(graph, operands[1])) * Node(graph, operands[1])
        return Node(graph, operands[0]) * graph.apply("where", one < 1.0, inverse * (3.0 - 2.0 * one), inverse)

    def in_spikes(primitive: str, *operands: Node) -> Node:
        if primitive == "where":
            at, (kind, *compared) = operands[1].index, entries[operands[2].index]
            fires = kind in ("lt", "le") and compared[1] == at and entries[compared[0]] in thresholds
            if fires and entries[operands[0].index] == ("ne", at, at):
                sign = cheaper(operands[1])
                operands = sign.ne(sign), sign, graph.apply(kind, Node(graph, compared[0]), sign)
        return graph.apply(primitive, *operands)

    def in_gradients(primitive: str, *operands: Node) -> Node:
        return node if (node := graph.apply(primitive, *operands)).index in exact else cheaper(node)

    program = _rewritten(program, graph, graph.leaf, in_spikes)
    exact = set(needed(entries, [program.output, *program.next_state, *_jumps(entries, program.roots())]))
    return _rewritten(program, graph, graph.leaf, in_gradients)


def _jumps(entries: Sequence[Entry], roots: list[int]) -> list[int]:
    """The entries that a last digit can change by much. A comparison that only picks the larger of two is none."""
    used = set(roots)
    for kind, *operands in (entries[index] for index in needed(entries, roots) if entries[index][0] not in LEAVES):
        picks = kind == "where" and entries[operands[0]] in (("lt", *operands[1:]), ("lt", *operands[:0:-1]))
        used.update(operands[picks:])
    return [index for index in used if entries[index][0] in COMPARISONS | {"floor", "sqrt", "log", "log2"}]


@functools.lru_cache(1024)
def with_gain(text: str, detached: bool) -> str:
    """The step on ``x`` plus its own last output times a gain, which is the last value and has the axis ``C``."""
    program, graph = parse(with_feedback(text, detached=detached)), Graph()
    last = len(program.next_state) - 1
    fired, gain = graph.leaf("state", last), graph.leaf("value", len(program.axes))
    program = _rewritten(program, graph, lambda *leaf: fired * gain if leaf == ("state", last) else graph.leaf(*leaf))
    if program.grad_x is not None:
        grad = Node(graph, program.grad_x)
        grad_state, grads = (
            (*program.grad_state[:-1], (grad * gain).index),
            (*program.grad_values, (grad * fired).index),
        )
        program = program._replace(grad_state=grad_state, grad_values=grads)
    return program._replace(entries=tuple(graph.entries), axes=(*program.axes, "C"), recurrent=False).text()


def _rewritten(
    program: Program, graph: Graph, leaf: Callable[[str, Any], Node], apply: Callable[..., Node] | None = None
) -> Program:
    """``program``'s live entries in ``graph``, with other leaves."""
    roots = program.roots()
    nodes = evaluate(program.entries, roots, leaf, apply or graph.apply)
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


@functools.lru_cache(256)
def with_sensitivities(text: str, values: tuple[int, ...]) -> str:
    """The step with more variables, which start at 0. Its first ``2 + len(values)`` are sums over the steps so far.

    They sum the output, and its derivatives by a shift that all steps share: of the input, and of each of ``values``.
    The step's own variables follow, and then their derivatives by the same shifts. A step acts on each element
    alone, so its gradient for an upstream of 1 at one result is that result's row of the Jacobian.
    """
    program, graph = parse(text), Graph()
    count, sources = len(program.next_state), [program.grad_x, *(program.grad_values[number] for number in values)]
    sums = 1 + len(sources)
    output, *state = _computed(program, graph, sums, [program.output, *program.next_state])
    upstreams = [("grad_output", 0), *(("grad_next", variable) for variable in range(count))]
    rows = [_computed(program, graph, sums, [*program.grad_state, *sources], upstream) for upstream in upstreams]
    terms = [output]
    for source in range(len(sources)):
        before = [graph.leaf("state", sums + len(state) + variable) for variable in range(count)]
        products = ([_simplified(graph, "mul", *pair) for pair in zip(row, before, strict=False)] for row in rows)
        add = functools.partial(_simplified, graph, "add")
        of_output, *of_state = (
            functools.reduce(add, indirect, row[count + source]) for indirect, row in zip(products, rows, strict=True)
        )
        terms.append(of_output)
        state += of_state
    state = [graph.leaf("state", number) + term for number, term in enumerate(terms)] + state
    return Program(tuple(graph.entries), program.axes, output.index, tuple(node.index for node in state)).text()


def _computed(
    program: Program, graph: Graph, skipped: int, wanted: Sequence[Any], upstream: object = None
) -> list[Node]:
    """Entries of ``program`` in ``graph``, whose state has ``skipped`` variables before the program's.

    The gradient ``upstream`` is 1, and all others are 0.
    """

    def leaf(kind: str, argument: Any) -> Node:
        if kind.startswith("grad"):
            return graph.lift((kind, argument) == upstream)
        return graph.leaf(kind, skipped + argument if kind == "state" else argument)

    # The forward entries stay as they are, so that they round as in any other run and pass a NaN on.
    forward = [program.output, *program.next_state]
    known = dict(zip(forward, evaluate(program.entries, forward, leaf, graph.apply), strict=True))
    given = {index: functools.partial(known.__getitem__, index) for index in known}
    return evaluate(program.entries, wanted, leaf, functools.partial(_simplified, graph), given)


def _simplified(graph: Graph, primitive: str, *operands: Node) -> Node:
    """Most of a Jacobian is products with 0 and 1."""
    zero, one = ([graph.entries[node.index] == ("constant", number) for node in operands] for number in (0, 1))
    if primitive == "fma" and (any(zero) or any(one[:2])):
        return _simplified(graph, "add", _simplified(graph, "mul", *operands[:2]), operands[2])
    vanishes = {"mul": any(zero), "div": zero[0], "neg": zero[0], "where": all(zero[1:])}
    if vanishes.get(primitive):
        return graph.lift(0)
    neutral = {"mul": one, "add": zero, "sub": [False, zero[-1]]}.get(primitive, ())
    return operands[1 - neutral.index(True)] if any(neutral) else graph.apply(primitive, *operands)


_WHOLE = 32  # steps, up to which a first sweep would cost more than it saves


def segments(steps: int) -> tuple[int, int]:
    """The length of a segment, and the number of slots, in which backward keeps a long sequence's states: about 2√T.

    A first sweep leaves the state before segment ``s`` in slot ``s``. Then, from the last segment to the first, the
    state before its step ``k`` is recomputed into slot ``s + k``, which is free by then.
    """
    length = steps if steps <= _WHOLE else math.isqrt(steps - 1) + 1
    return length, -(-steps // length) + length
