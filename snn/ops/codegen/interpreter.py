"""A program's forward pass in plain PyTorch, for one that was derived from another and so has no step of its own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from snn.ops.codegen.graph import COMPARISONS, evaluate
from snn.ops.codegen.program import parse
from snn.ops.codegen.tracing import Traced
from snn.ops.reference import Step, Variables

_NOT_IN_TORCH: dict[str, Callable[..., Tensor]] = {
    "where": lambda condition, chosen, other: torch.where(condition != 0, chosen, other),
    "fma": lambda a, b, c: torch.addcmul(c, a, b),
    "single": lambda x: x.float().to(x.dtype),
}


def as_step(traced: Traced) -> Step:
    """Its output stands for the charge too."""
    program = parse(traced.program)

    def step(x: Tensor, state: Variables, values: dict[str, Tensor]) -> tuple[Tensor, Tensor, Variables]:
        def leaf(kind: str, argument: Any) -> Tensor:
            if kind in ("number", "constant"):
                return x.new_full((), traced.numbers[argument] if kind == "number" else argument)
            return x if kind == "x" else state[argument] if kind == "state" else values[traced.values[argument]]

        results = evaluate(program.entries, [program.output, *program.next_state], leaf, _apply)
        output, *later = (result.expand_as(x) for result in results)
        return output, output, tuple(later)

    return step


def _apply(primitive: str, *operands: Tensor) -> Tensor:
    result = (_NOT_IN_TORCH.get(primitive) or getattr(torch, primitive))(*operands)
    return result.to(operands[0].dtype) if primitive in COMPARISONS else result
