"""A call on the CPU, planned once. While the layer's settings and the input's layout stay, so does its launch.

The kernels and their results are those of ``snn.ops.scan``. The values are read from the layer at every call.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from snn.hardware import on_huge_pages
from snn.layers.checks import check_sequence
from snn.layers.passes import this_pass
from snn.layers.state import State
from snn.ops import reference
from snn.ops.backend import is_eager
from snn.ops.codegen.program import parse, with_affine
from snn.ops.compact import in_callers_hooks
from snn.ops.reference import UNBOUNDED, Table, Tensors, bounded, replayed
from snn.ops.rows import Plan, Windows, from_rows, is_planar, kernels, needs_plain_gradient, stored, to_rows
from snn.private import has_global_hooks, member_tables, members
from snn.surrogate import working_dtype

SMALL = 1 << 16
"""Under so many elements a kernel takes one thread, and less time than planning it."""

Modes = tuple[bool, torch.dtype, bool, str]
Layout = tuple[torch.Size, tuple[int, ...], torch.dtype]


def modes_of(x: Tensor) -> Modes | None:
    """What a plan depends on beside the layer and its input, or ``None`` if this pass can use none."""
    if not is_eager(x):
        return None
    asked, learns = this_pass(), torch.is_grad_enabled()
    # A checkpoint must save the same tensors twice, though only one of its passes may run under a dispatch mode.
    if asked.watchers or asked.run_neuron or (learns and in_callers_hooks()) or x.layout != torch.strided:
        return None
    return learns, torch.get_default_dtype(), not has_global_hooks(), asked.eprop


def plan_of(neuron: Any, shape: Any, strides: Any, dtype: torch.dtype, modes: Modes) -> "Direct | None":
    """That of a layer without a norm, if it has seen such an input on the CPU and has not changed since."""
    if (watch := neuron._trace_cache.watch) is None:
        return None
    direct = watch.results.get((shape, strides, dtype, modes, "", False, 0))
    return direct if direct is not None and direct.alone and watch.holds(neuron) else None


def run_planned(neuron: Any, x: Tensor, ends: bool, state: State, modes: Modes | None, row: int = 0) -> Any:
    """The spikes and state of a layer without a norm, if it has seen such a call. A ``row`` is ``[1, 1, row]``."""
    if modes is None or not x.is_cpu:
        return None
    shape, strides = ((1, 1, row), (row, row, 1)) if row else (x.shape, x.stride())
    if (direct := plan_of(neuron, shape, strides, x.dtype, modes)) is None or (row and not direct.keeps_layout):
        return None
    if x.grad_fn is not None:
        check_sequence(neuron, x)  # Its origin may show that it is one step.
    if state is not None and not (type(state) is tuple and len(state) == 2 and state[1] == ()):
        return None
    result = direct.run(neuron, x, ends, state and state[0])
    return result and (result[0], (result[1], ()))


def checked_plan(neuron: Any, x: Tensor) -> Plan:
    """The layer's plan for ``x``, which it has checked. Both are done once for each kind of input."""
    watch = neuron._watch_that_holds() if (modes := modes_of(x)) else None
    if watch is not None and (key := (x.shape, x.dtype, x.device, modes)) in watch.results:
        check_sequence(neuron, x)
        return watch.results[key]
    neuron._check_input(x)
    plan = neuron._plan(x if x.is_floating_point() else x.to(neuron.threshold.dtype))
    return plan if watch is None else watch.keep(key, plan)


def find(neuron: Any, x: Tensor, plan: Plan, affine: Tensors) -> "Direct | None":
    """The plan of a call that the layer has checked, if it can have one."""
    if plan.backend != "cpu" or plan.unpooled is not None or (modes := modes_of(x)) is None:
        return None
    if (watch := neuron._watch_that_holds()) is None:
        return None
    if (key := (x.shape, x.stride(), x.dtype, modes, plan.pool, plan.static, len(affine))) in watch.results:
        return watch.results[key]
    return watch.keep(key, Direct(neuron, x, plan, bool(affine)) if _suits(neuron, x, plan, bool(affine)) else None)


def _suits(neuron: Any, x: Tensor, plan: Plan, affine: bool) -> bool:
    axes, own = neuron._axes(), members(neuron)
    if plan.traced.draws or not neuron._has_usual_values() or not set(plan.traced.values) <= axes.keys():
        return False
    if not neuron.variables or not set(axes.values()) <= {"", "C"} or x.dim() < 3 or x.dtype == torch.float16:
        return False
    for name in plan.traced.values:  # The watch covers the layer's own tensors, and PLIF's leak follows from one.
        value = getattr(neuron, name)
        plain = type(value) in (Tensor, nn.Parameter) and value.is_cpu and value.dtype == working_dtype(x)
        if not (plain and value.dim() <= 1 and (own.get(name) is value or neuron._is_built_in())):
            return False
        if value.numel() != (x.shape[2] if axes[name] else 1):
            return False
    return stored(_rows(x, plan, affine)).data_ptr() == x.data_ptr()  # The kernel reads it as it lies.


def _rows(x: Tensor, plan: Plan, affine: bool) -> Tensor:
    alike = not (affine or plan.pool or any(parse(plan.traced.program).axes)) and x[0].is_contiguous()
    return to_rows(x.detach(), 1 if alike else x.shape[2], "cpu", not (alike or plan.pool) and is_planar(x, "cpu"))


class Direct:
    """It serves a layer whose state starts at 0, and whose values are the same at every step."""

    def __init__(self, neuron: Any, x: Tensor, plan: Plan, affine: bool) -> None:
        self.alone, self.plan, self.step = neuron.norm is None, plan, neuron._replayable()
        self.program = with_affine(plan.traced.program) if affine else plan.traced.program
        self.names, self.variables, working = plan.traced.values, neuron.variables, working_dtype(x)
        self.tables = {name: neuron._table(name, axes, x, 0) for name, axes in neuron._axes().items()}
        self.tables = {name: Table(value.detach(), axes) for name, (value, axes) in self.tables.items()}
        # Rounded, as they are where PyTorch compares a tensor with them.
        self.bounds = [tuple(x.new_tensor(neuron._bounds(name), dtype=working).tolist()) for name in self.names]
        rows, (self.pool, shape) = _rows(x, plan, affine), plan.pooled(x.shape)
        # In the shapes that the kernels know, these stand for the tensors that each call gives.
        self._x, self._grad_x = stored(rows).to("meta"), rows[: 1 if plan.static else None].to("meta")
        self._outputs = self._x.new_empty(len(x), Windows(*self.pool).outputs(rows.shape[1]), *rows.shape[2:])
        self._states = self._x.new_empty(self.variables, *rows.shape[1:], dtype=working)
        self.input, self.output = _layout(x), _layout(from_rows(self._outputs, shape))
        self.keeps_layout = self.input == self.output and x.numel() < SMALL
        self.gradient = _layout(from_rows(self._x.new_empty(rows.shape), x.shape)[: len(self._grad_x)])
        self.affine: Layout = (torch.Size([len(x), x.shape[2]]), (x.shape[2], 1), working)
        state = from_rows(self._states, (self.variables, *x.shape[1:]))
        self.one, self.state = _layout(state[0]), _layout(state.squeeze(0))  # A single variable needs no stack.
        own = {name: table for table in member_tables(neuron) for name in table}
        self._places = [(own.get(name), name) for name in self.names]  # getattr would take ten times as long.
        self._differentiable = [n for n, grad in enumerate(parse(self.program).grad_values) if grad is not None]
        self._latest: list[tuple[float, Any]] = [(math.nan, None)] * len(self.names)
        self._launches: dict[Any, Any] = {}

    def run(self, neuron: Any, x: Tensor, ends: bool, initial: State, affine: Tensors = ()) -> Any:
        """The spikes and the last variables, or ``None`` if those in ``initial`` are not as the layer leaves them."""
        if initial is not None and (initial := self._stacked(initial)) is None:
            return None
        values, copies = self.values(neuron)
        if torch.is_grad_enabled():
            initial = initial if initial is None or this_pass().leaves_state else initial.clone()
            spikes, final = _Direct.apply(self, copies, ends, x, initial, *values, *affine)
        else:
            spikes, final = self.forward(x, initial, copies, affine, ends)
        return spikes, neuron._for_stream((final,) if self.variables == 1 else final.unbind()) if ends else None

    def forward(self, x: Tensor, initial: Tensor | None, values: Tensors, affine: Tensors, ends: bool) -> Any:
        """The spikes, and the last state if it ``ends`` a piece of a stream."""
        values = [*values, *[_laid_out(tensor, self.affine) for tensor in affine]] if affine else values
        spikes = torch.empty_like(x) if self.keeps_layout else _empty(x, self.output)
        final = None if not ends else _empty(x, self.state) if initial is None else torch.empty_like(initial)
        if (launch := self._launches.get(key := (initial is not None, ends, torch.get_num_threads()))) is None:
            outputs = (self._outputs, self._state(ends))
            launch = self._prepare(key, kernels("cpu").scan, x, values, outputs, ("outputs", "final"))
        launch(x, initial, *values, spikes, final)
        return spikes, final

    def backward(self, inputs: Sequence[Any], grad: Tensor, grad_final: Any, needs: Sequence[bool]) -> list[Any]:
        (x, initial, *values), static, ends = inputs, self.plan.static, grad_final is not None
        if affine := values[len(self.names) :]:
            values[len(self.names) :] = [_laid_out(tensor, self.affine) for tensor in affine]
        learnt = [number for number in self._differentiable if needs[2 + number]]
        if (launch := self._launches.get(key := (initial is not None, ends, needs, torch.get_num_threads()))) is None:
            wanted = tuple(number in learnt for number in range(len(values)))
            grads = (self._outputs, self._state(ends), self._grad_x, self._state(needs[1]))
            names = ("grad_outputs", "grad_final", "grad_x", "grad_initial", *(f"totals{n}" for n in learnt))
            launch = self._prepare(key, kernels("cpu").scan_backward, x, values, (grads, wanted), names)
        grad_x, grad_initial = _empty(x, self.gradient), _empty(x, self.state) if needs[1] else None
        totals = [values[n].new_zeros(launch.shapes[f"totals{n}"]) for n in learnt]
        upstream = _laid_out(grad, self.output), _laid_out(grad_final, self.state) if ends else None
        launch(x, initial, *values, *upstream, grad_x, grad_initial, *totals)
        sums: list[Any] = [None] * len(values)
        for number, total in zip(learnt, totals, strict=True):
            value, by_channel = values[number], "C" in parse(self.program).axes[number] and total.dim() == 3
            sums[number] = total.sum(0 if by_channel else (0, -1)).view(value.shape)
            if number < len(self.names):
                sums[number] = _leading_back(sums[number], value, *self.bounds[number])
        return [grad_x.expand(x.shape) if static else grad_x, grad_initial, *sums]

    def replay(self, x: Tensor, initial: Tensor | None, *values: Tensor) -> tuple[Tensor, Tensor]:
        """By the reference loop, which can be differentiated twice."""
        tables, affine = dict(self.tables), values[len(self.names) :]
        for name, value, bounds in zip(self.names, values, self.bounds, strict=False):
            tables[name] = Table(bounded(value, *bounds).view(tables[name].tensor.shape), tables[name].axes)
        currents = reference.normalize(x, *affine) if affine else x.to(working_dtype(x))
        initial = _empty(x, self.state).zero_() if initial is None else initial
        first = (initial,) if self.variables == 1 else initial.unbind()
        outputs, _, last = reference.scan(self.step, currents, first, tables)
        spikes = torch.stack([self.plan.apply_pool(output) for output in outputs])
        return spikes.to(x.dtype), torch.stack(last).squeeze(0)

    def values(self, neuron: Any) -> tuple[list[Tensor], list[Tensor]]:
        """The layer's, and copies within the bounds. That of a single number serves for as long as it is the same."""
        values, copies = [], []
        for index, (table, name) in enumerate(self._places):
            values.append(value := table[name] if table else getattr(neuron, name))
            (before, copy), number = self._latest[index], math.nan if value.dim() else value.item()
            if number != before:
                self._latest[index] = number, (copy := value.detach().clamp(*self.bounds[index]))
            copies.append(copy)
        return values, copies

    def _stacked(self, state: State) -> Tensor | None:
        if type(state) is Tensor and self.variables == 1 and _layout(state) == self.state and state.is_cpu:
            return state
        variables = state if type(state) is tuple else (state,)
        alike = (type(v) is Tensor and (v.shape, v.dtype) == self.one[::2] and v.is_cpu for v in variables)
        if len(variables) != self.variables or not all(alike):
            return None
        return _laid_out(variables[0] if self.variables == 1 else torch.stack(variables), self.state)

    def _state(self, given: bool) -> Tensor:
        return self._states if given else self._states[:0]

    def _prepare(self, key: Any, function: Any, x: Tensor, values: Tensors, rest: Any, names: Sequence[str]) -> Any:
        inputs = (self._x, self._state(key[0]), x.new_empty(0, 0, dtype=self.one[2]), *values)
        names = ("x", "initial", *(f"value{number}" for number in range(len(values))), *names)
        arguments = (self.program, list(self.plan.traced.numbers), self.pool, inputs, *rest)
        self._launches[key] = kernels("cpu").prepared(function, arguments, names)
        return self._launches[key]


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, direct: Direct, copies: Tensors, ends: bool, x: Tensor, initial: Any, *others: Tensor) -> Any:
        values, affine = others[: len(copies)], others[len(copies) :]
        ctx.save_for_backward(x, initial, *affine)
        ctx.direct, ctx.values, ctx.copies = direct, values, copies
        ctx.set_materialize_grads(False)  # A last state that is detached then costs no zeros.
        return direct.forward(x, initial, copies, affine, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_final: Tensor | None) -> tuple[Tensor | None, ...]:
        (x, initial, *affine), direct, needs = ctx.saved_tensors, ctx.direct, ctx.needs_input_grad[3:]
        grad = _empty(x, direct.output).zero_() if grad is None else grad
        grads = (grad,) if grad_final is None else (grad, grad_final)
        kept = _layout(x) == direct.input and (initial is None or _layout(initial) == direct.state)  # despite .data
        if kept and not needs_replay(*grads):
            return None, None, None, *direct.backward((x, initial, *ctx.copies, *affine), grad, grad_final, needs)
        with torch.enable_grad():  # Each value as it was in forward, with the gradient of the one that was given.
            values = [copy + (value - value.detach()) for copy, value in zip(ctx.copies, ctx.values, strict=True)]
        inputs = (x, _empty(x, direct.state).zero_() if initial is None else initial, *values, *affine)
        return None, None, None, *replayed(lambda *leaves: direct.replay(*leaves)[: len(grads)], inputs, needs, grads)


def needs_replay(*grads: Tensor) -> bool:
    return not is_eager(grads[0]) or needs_plain_gradient(*grads)


def _leading_back(grad: Tensor, value: Tensor, low: float, high: float) -> Tensor:
    """The gradient of ``bounded``."""
    if (low, high) == UNBOUNDED or (not value.dim() and low < value.item() < high):
        return grad
    return grad.masked_fill(torch.where(grad > 0, value <= low, value >= high), 0)


def _layout(tensor: Tensor) -> Layout:
    return tensor.shape, tensor.stride(), tensor.dtype


def _empty(like: Tensor, layout: Layout) -> Tensor:
    tensor = like.new_empty_strided(layout[0], layout[1], dtype=layout[2])
    return tensor if like.numel() < SMALL else on_huge_pages(tensor)


def _laid_out(tensor: Tensor, layout: Layout) -> Tensor:
    return tensor if (tensor.shape, tensor.stride(), tensor.dtype) == layout else _empty(tensor, layout).copy_(tensor)
