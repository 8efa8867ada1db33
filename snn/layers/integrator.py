"""A membrane that never fires, as a readout."""

import functools
from typing import Any

import torch
from torch import Tensor

from snn.errors import check_range
from snn.layers.checks import check_sequence, check_state
from snn.layers.state import Carry, Streaming
from snn.ops import reference
from snn.ops.backend import choose_backend, needs_plain_operations
from snn.ops.codegen.tracing import Inputs, Traced, trace
from snn.ops.plan import Plan
from snn.ops.reference import Table, Variables
from snn.ops.scan import scan
from snn.surrogate import working_dtype


class LeakyIntegrator(Streaming):
    """``u[t] = leak * u[t-1] + x[t]``, in float32 at least (Cramer et al., 2022). It is no neuron layer."""

    __constants__ = ("leak",)
    backend = "auto"

    def __init__(self, leak: float = 0.9) -> None:
        super().__init__()
        check_range("leak", leak, 0, 1)
        self.leak = leak

    def forward(self, x: Tensor, *, carry: Carry | None = None) -> Tensor:
        check_sequence(self, x)
        x = x.to(working_dtype(x))
        membrane = torch.zeros_like(x[0]) if carry is None or carry.state is None else carry.state
        check_state(membrane, x)
        state: Variables = (membrane.to(x.dtype),)
        tables = {"leak": Table(x.new_full((), self.leak), "")}
        backend = "reference" if needs_plain_operations(x) else choose_backend(self.backend, x)
        if backend == "reference":
            steps, _, state = reference.scan(_integrate, x, state, tables)
            membranes = torch.stack(steps)
        else:
            plan = Plan(backend, Traced(*_traced(x.dtype)))
            membranes, state = scan(plan, _integrate, x, state, tables, variables=1, final=True)
        if carry is not None:
            carry.state = state[0]
        return membranes.contiguous() if x[0].is_contiguous() else membranes

    def extra_repr(self) -> str:
        return f"leak={self.leak}"


def _integrate(x: Tensor, state: Variables, values: dict[str, Tensor]) -> tuple[Tensor, Tensor, Variables]:
    membrane = values["leak"] * state[0] + x
    return membrane, membrane, (membrane,)


@torch.compiler.assume_constant_result
def _traced(dtype: torch.dtype) -> tuple[Any, ...]:
    return tuple(_trace_once(dtype))


@functools.cache
def _trace_once(dtype: torch.dtype) -> Traced:
    def step(inputs: Inputs, state: Variables) -> tuple[Tensor, Variables]:
        return _integrate(inputs.x, state, inputs.tables({"leak": ""}))[::2]

    return trace(step, "LeakyIntegrator", (2,), dtype, variables=1, differentiable=True)
