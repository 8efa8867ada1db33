"""A membrane that never fires, as a readout."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

from snn.errors import InputError, check_count, check_range
from snn.layers.checks import check_sequence, check_state
from snn.layers.passes import this_pass
from snn.layers.state import Carry, Streaming
from snn.ops import reference
from snn.ops.backend import choose_backend, needs_plain_operations
from snn.ops.codegen.tracing import Traced, trace_function
from snn.ops.fixed_point import decayed, saturated
from snn.ops.reference import Table, Variables, bounded
from snn.ops.rows import Plan
from snn.ops.scan import scan
from snn.private import constant_result
from snn.surrogate import working_dtype

_TAUS = (0.2, 2000.0)  # In steps: the range of a learnt time constant.


class LeakyIntegrator(Streaming):
    """A leaky integrator (LI): a non-spiking readout whose output is its membrane potential (Cramer et al., 2022).

    ```
    u[t] = leak · u[t-1] + x[t]
    u[t] = leak · u[t-1] + (1 - leak) · x[t]        unit_gain=True
    ```

    It computes in float32 at least. It does not count as a layer of neurons, so ``snn.record`` leaves it out.

    Args:
        leak: The membrane potential's decay per step, ``exp(-1 / τ)`` for a time constant of τ steps.
        channels: The number of channels, for each to learn its own τ under ``learn_leak``. By default they share one.
        learn_leak: Whether τ is learnt, from ``leak`` on. The parameter is ``log_tau``, and τ stays in [0.2, 2000].
        unit_gain: Whether the input is scaled by ``1 - leak``, so that the output's scale does not grow with τ.

    Shape:
        The input and the output are ``[T, B, C, ...]``.

    Example:
        ```python
        potentials = snn.LeakyIntegrator(leak=0.5)(torch.ones(3, 1, 1))  # [3, 1, 1]
        assert potentials.flatten().tolist() == [1, 1.5, 1.75]
        ```
    """

    __constants__ = ("leak",)
    backend = "auto"

    def __init__(
        self, leak: float = 0.9, *, channels: int | None = None, learn_leak: bool = False, unit_gain: bool = False
    ) -> None:
        super().__init__()
        check_leak("leak", leak, learn_leak, unit_gain)
        if channels is not None:
            check_count("channels", channels)
        self.leak, self.channels, self.unit_gain = leak, channels, unit_gain
        shape = () if channels is None else (channels,)
        self.log_tau = nn.Parameter(torch.full(shape, -math.log(-math.log(leak)))) if learn_leak else None

    @property
    def kind(self) -> str:
        """Which of ``STEPS`` it takes."""
        return "average" if self.unit_gain else "sum"

    def effective_leak(self) -> Tensor:
        """The leak in use: one value, or one for each channel."""
        if self.log_tau is None:
            return torch.tensor(self.leak)
        log_tau = bounded(self.log_tau.to(working_dtype(self.log_tau)), math.log(_TAUS[0]), math.log(_TAUS[1]))
        return torch.exp(-torch.exp(-log_tau))

    def forward(self, x: Tensor, *, carry: Carry | None = None) -> Tensor:
        check_sequence(self, x, self.channels)
        x = x.to(working_dtype(x))
        membrane = torch.zeros_like(x[0]) if carry is None or carry.state is None else carry.state
        check_state(membrane, x)
        state: Variables = (membrane.to(x.dtype),)
        fixed = self.log_tau is None and self.kind != "integer"
        leak = x.new_full((), self.leak) if fixed else self.effective_leak().to(x.dtype)
        axes = "C" if leak.dim() else ""
        tables, step = {"leak": Table(leak, axes)}, STEPS[self.kind]
        # A stream's single step takes two operations, which cost less than a launch.
        plain = needs_plain_operations(x) or (carry is not None and x.is_cpu and x.shape[0] == 1)
        backend = "reference" if plain else choose_backend(self.backend, x)
        if backend == "reference":
            steps, _, state = (this_pass().run_steps or reference.scan)(step, x, state, tables)
            membranes = reference.stacked(steps, x.dtype)
        else:
            plan = Plan(backend, Traced(*_traced(x.dtype, axes, self.kind)))
            membranes, state = scan(plan, step, x, state, tables, variables=1, final=True)
        if carry is not None:
            carry.state = state[0]
        return membranes.contiguous() if x[0].is_contiguous() else membranes

    def extra_repr(self) -> str:
        options = {"channels": self.channels, "learn_leak": self.log_tau is not None, "unit_gain": self.unit_gain}
        return ", ".join([f"leak={self.leak}", *(f"{name}={value}" for name, value in options.items() if value)])


class LatestSpike(LeakyIntegrator):
    """A trace that an input other than 0 sets, and does not add to."""

    kind = "latest"


def check_leak(name: str, leak: float, learn: bool, unit_gain: bool) -> None:
    check_range(name, leak, 0, 1)
    if learn and not math.exp(-1 / _TAUS[0]) <= leak <= math.exp(-1 / _TAUS[1]):
        raise InputError(
            f"{name}={leak} is no start for a learnt leak: give a number from 0.007 to 0.9995, such as 0.9.", key=name
        )
    if unit_gain and leak == 1:
        raise InputError(f"{name}={leak} would let no input in at unit gain: give a number under 1.", key=name)


def _integrate(x: Tensor, state: Variables, values: dict[str, Tensor]) -> tuple[Tensor, Tensor, Variables]:
    membrane = values["leak"] * state[0] + x
    return membrane, membrane, (membrane,)


def _average(x: Tensor, state: Variables, values: dict[str, Tensor]) -> tuple[Tensor, Tensor, Variables]:
    return _integrate((1 - values["leak"]) * x, state, values)


def _in_integers(x: Tensor, state: Variables, values: dict[str, Tensor]) -> tuple[Tensor, Tensor, Variables]:
    membrane = saturated(decayed(state[0], values["leak"]) + x)
    return membrane, membrane, (membrane,)


def _latest(x: Tensor, state: Variables, values: dict[str, Tensor]) -> tuple[Tensor, Tensor, Variables]:
    return _integrate(x, (torch.where(x == 0, state[0], 0.0),), values)


STEPS = {"sum": _integrate, "average": _average, "integer": _in_integers, "latest": _latest}


@constant_result
def _traced(dtype: torch.dtype, axes: str, kind: str) -> tuple[Any, ...]:
    return tuple(_trace_once(dtype, axes, kind))


@functools.cache
def _trace_once(dtype: torch.dtype, axes: str, kind: str) -> Traced:
    return trace_function(STEPS[kind], "LeakyIntegrator", {"leak": axes}, dtype, variables=1)
