"""A step that also carries derivatives forward in time, as rate-based backpropagation needs them.

A step acts on each element alone, so its gradient for an upstream of 1 at one result is that result's row of the
Jacobian.
"""

import functools
from collections.abc import Sequence
from typing import Any

from snn.ops.codegen.graph import Graph, Node, evaluate
from snn.ops.codegen.program import Program, parse


@functools.lru_cache(256)
def with_sensitivities(text: str, values: tuple[int, ...]) -> str:
    """The step with more variables, which start at 0. Its first ``2 + len(values)`` are sums over the steps so far.

    They sum the output, and its derivatives by a shift that all steps share: of the input, and of each of ``values``.
    The step's own variables follow, and then their derivatives by the same shifts.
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
