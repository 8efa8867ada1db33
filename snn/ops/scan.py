"""A program over all steps in one kernel, with its gradient.

The operators take the input as rows ``[T, N, C]``, and the rest in the working type: the state ``[S, N, C]``, or
``[0, N, C]`` to start from zeros; the matrix of a recurrent program ``[C, C]``, on the CPU also a convolution's
weight, or else an empty one; and the values as the program's axes say.
A ``pool`` is empty, or holds the fields of ``Windows``.
Backward keeps only these inputs, and recomputes the states.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snn.hardware import allocate
from snn.ops import reference
from snn.ops.codegen.program import parse, with_affine, with_feedback
from snn.ops.reference import Affine, Replay, Step, Table, Variables, replayed
from snn.ops.rows import Plan, Windows, from_rows, is_planar, kernels, needs_plain_gradient, operator, stored, to_rows
from snn.private import constant_result
from snn.surrogate import working_dtype


class _Settings(NamedTuple):
    program: str
    numbers: list[float]
    backend: str
    pool: list[int]
    final: int
    """The number of variables to return, from the first on."""


def scan(
    plan: Plan,
    step: Step,
    x: Tensor,
    state: Variables | None,
    tables: Mapping[str, Table],
    *,
    variables: int,
    final: bool,
    affine: Affine | None = None,
    matrix: Tensor | None = None,
) -> tuple[Tensor, Variables]:
    """As ``reference.scan`` of ``step``, which ``plan`` has traced: the outputs, and if ``final`` the last state.

    Without a ``state``, all variables start at 0. With a ``matrix``, the last of them is the output of the step before.
    """
    if state and state[0].dim() >= 3 and not state[0].is_contiguous():  # It stays channels-last.
        stacked: Tensor | None = torch.stack([variable.movedim(1, -1) for variable in state]).movedim(-1, 2)
    else:
        stacked = torch.stack(state) if state else None
    outputs, last = scan_stacked(plan, step, x, stacked, tables, variables, variables * final, affine, matrix)
    return outputs, () if last is None else last.unbind()


def scan_stacked(
    plan: Plan,
    step: Step,
    x: Tensor,
    state: Tensor | None,
    tables: Mapping[str, Table],
    variables: int,
    final: int,
    affine: Affine | None = None,
    matrix: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """``scan`` with the state as one tensor ``[S, B, C, ...]``, which passes from call to call without a copy.

    Of the last state it returns the first ``final`` variables.
    """
    backend, names, working, shape = plan.backend, plan.traced.values, working_dtype(x), x.shape
    alike = affine is None and matrix is None and not plan.pool and not any("C" in tables[n].axes for n in names)
    alike = alike and not plan.traced.draws  # Noise goes by a neuron's place in the rows.
    channels = 1 if x.dim() == 2 or (alike and x[0].is_contiguous()) else shape[2]  # Spare it going channels-last.
    planar = not alike and matrix is None and not plan.pool and is_planar(x, backend)
    pool, out_shape = plan.pooled(shape)
    filters = () if matrix is None or matrix.dim() == 2 else tuple(matrix.shape[1:])

    def replay(rows: Tensor, initial: Tensor, weight: Tensor, *values: Tensor) -> tuple[Tensor, Tensor]:
        currents = from_rows(rows, shape).to(working)
        currents = reference.normalize(currents, *values[len(names) :]) if values[len(names) :] else currents
        initial = initial if len(initial) else initial.new_zeros(variables, *initial.shape[1:])
        given = {name: Table(value, tables[name].axes) for name, value in zip(names, values, strict=False)}
        feedback = partial(reference.over_channels, lambda spikes: spikes @ weight.T)
        feedback = partial(torch.conv2d, weight=weight, padding="same") if filters else feedback
        whole = reference.with_feedback(step, feedback, plan.detached) if weight.numel() else step
        first = from_rows(initial, (variables, *shape[1:])).unbind() if variables else ()
        outputs, _, last = reference.scan(whole, currents, first, {**tables, **given})
        outputs = [plan.apply_pool(output) for output in outputs]
        last_rows = to_rows(torch.stack(last[:final]), channels, backend, planar) if final else initial[:0]
        return to_rows(torch.stack(outputs), channels, backend, planar).to(rows.dtype), last_rows

    rows = to_rows(x, channels, backend, planar)
    initial = (
        x.new_empty(0, *rows.shape[1:], dtype=working) if state is None else to_rows(state, channels, backend, planar)
    )
    program = _composed(plan.traced.program, affine is not None, matrix is not None, filters, plan.detached)
    settings = _Settings(
        program, [*plan.traced.numbers, *(map(float, shape[3:]) if filters else ())], backend, pool, final
    )
    weight = initial.new_empty(0, 0) if matrix is None else matrix.to(working)
    values = [*(tables[name].tensor.to(working) for name in names), *(affine or ())]
    outputs, last = _Scan.apply(settings, plan.static, replay, rows, initial, weight, *values)
    if plan.unpooled is not None:
        again = partial(_scan, rows, initial, weight, values, *settings._replace(pool=[], final=0))
        plan.unpooled.append(lambda: from_rows(again()[0], shape))
    return from_rows(outputs, out_shape), from_rows(last, (final, *shape[1:])) if final else None


@constant_result
def _composed(program: str, affine: bool, recurrent: bool, filters: tuple[int, ...], detached: bool) -> str:
    """The norm covers the input and not the feedback."""
    program = with_feedback(program, filters, detached) if recurrent else program
    return with_affine(program) if affine else program


@constant_result
def _have_gradients(program: str) -> tuple[bool, ...]:
    return tuple(grad is not None for grad in parse(program).grad_values)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: _Settings, static: bool, replay: Replay, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*inputs)
        ctx.settings, ctx.static, ctx.replay = settings, static, replay
        if not torch.compiler.is_compiling():  # A last state that is detached then costs no zeros.
            ctx.set_materialize_grads(False)
        return _scan(inputs[0], inputs[1], inputs[2], list(inputs[3:]), *settings)

    @staticmethod
    def backward(ctx: Any, grad_outputs: Tensor | None, grad_final: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, needs = ctx.saved_tensors, ctx.needs_input_grad[3:]
        x, initial, matrix, *values = inputs
        grad_outputs = x.new_zeros(_output_shape(x, ctx.settings.pool)) if grad_outputs is None else grad_outputs
        upstream = (grad_outputs,) if grad_final is None else (grad_outputs, grad_final)
        if needs_plain_gradient(*upstream):
            replay = ctx.replay
            return None, None, None, *replayed(lambda *at: replay(*at)[: len(upstream)], inputs, needs, upstream)
        grad_final = initial.new_empty(0, *x.shape[1:]) if grad_final is None else grad_final
        wanted = [need and has for need, has in zip(needs[3:], _have_gradients(ctx.settings.program), strict=True)]
        grad_x, grad_initial, grad_matrix, *sums = _scan_backward(
            grad_outputs, grad_final, x, initial, matrix, values, *ctx.settings[:4], ctx.static, wanted, needs[1]
        )
        grads = [total if want else None for total, want in zip(sums, wanted, strict=True)]
        return None, None, None, grad_x.expand(x.shape), grad_initial if needs[1] else None, grad_matrix, *grads


def _dense(x: Tensor, *others: Tensor) -> list[Tensor]:
    return [stored(x), *(tensor.contiguous() for tensor in others)]


def _output_shape(x: Tensor, pool: list[int]) -> tuple[int, ...]:
    return x.shape[0], Windows(*pool).outputs(x.shape[1]), *x.shape[2:]


@operator("scan")
def _scan(
    x: Tensor, initial: Tensor, matrix: Tensor, values: list[Tensor],
    program: str, numbers: list[float], backend: str, pool: list[int], final: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    outputs, last = allocate(x, _output_shape(x, pool)), allocate(initial, (final, *x.shape[1:]))
    kernels(backend).scan(program, numbers, pool, _dense(x, initial, matrix, *values), outputs, last)
    return outputs, last


@torch.library.register_fake(_scan)
def _(x: Tensor, initial: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    pool, final = args[-2:]
    return x.new_empty(_output_shape(x, pool)), initial.new_empty(final, *x.shape[1:])


@operator("scan_backward")
def _scan_backward(
    grad_outputs: Tensor, grad_final: Tensor, x: Tensor, initial: Tensor, matrix: Tensor, values: list[Tensor],
    program: str, numbers: list[float], backend: str, pool: list[int],
    static: bool, wanted: list[bool], to_initial: bool,
) -> list[Tensor]:  # fmt: skip
    grad_x = allocate(x, (x[:1] if static else x).shape)
    grad_initial = allocate(initial, (initial if to_initial else initial[:0]).shape)
    grads = (grad_outputs.contiguous(), grad_final.contiguous(), grad_x, grad_initial)
    inputs = _dense(x, initial, matrix, *values)
    grad_matrix, sums = kernels(backend).scan_backward(program, numbers, pool, inputs, grads, tuple(wanted))
    totals = (sums[n].view(value.shape) if wanted[n] else value.new_empty(0) for n, value in enumerate(values))
    return [grad_x, grad_initial, grad_matrix.contiguous(), *totals]


@torch.library.register_fake(_scan_backward)
def _(grad_outputs: Tensor, grad_final: Tensor, x: Tensor, *args: Any) -> list[Tensor]:
    (initial, matrix, values), (static, wanted, to_initial) = args[:3], args[-3:]
    sums = [value.new_empty(value.shape if want else 0) for value, want in zip(values, wanted, strict=True)]
    alike = (x[:1] if static else x, initial if to_initial else initial[:0], matrix)
    return [*(tensor.new_empty(tensor.shape) for tensor in alike), *sums]
