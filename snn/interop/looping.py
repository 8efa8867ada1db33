"""A layer's steps as one loop in an exported graph, which then takes no longer to build for more of them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from snn.ops import reference
from snn.ops.reference import Step, Table, Variables
from snn.private import graph_loop

MOST_UNROLLED = 16
"""So many steps take only seconds to write out, and then need no runtime that has loops."""


def looped(step: Step, x: Tensor, state: Variables, tables: Mapping[str, Table]) -> tuple[Any, list[Tensor], Variables]:
    """As ``reference.scan``, but in an export the outputs are one tensor, and there are no charges."""
    if not torch.compiler.is_exporting() or len(x) <= MOST_UNROLLED:
        return reference.scan(step, x, state, tables)
    shaped = reference.broadcasting(tables, x)
    timed = {name: shaped.pop(name) for name, table in tables.items() if "T" in table.axes}

    def body(before: list[Tensor], rows: tuple[Tensor, dict[str, Tensor]]) -> tuple[list[Tensor], Tensor]:
        output, _, after = step(rows[0], tuple(before), shaped | rows[1])
        return [*map(_own, after)], _own(output.to(x.dtype))

    last, outputs = graph_loop(body, [*map(_own, state)], (x, timed))
    return outputs, [], tuple(last)


def _own(x: Tensor) -> Tensor:
    """The loop's tensors must share no memory, and keep their strides from step to step."""
    return x.clone(memory_format=torch.contiguous_format)
