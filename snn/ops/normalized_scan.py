"""A batch norm in training as one node of autograd, where PyTorch's operations on its tables would take dozens.

On Triton the node has the neuron inside, since a GPU waits for the host at every small operation. Forward takes three
launches: the sums, the statistics with the running averages and the bounds, and the neuron. Backward takes three as
well. That serves whole sequences that start from zeros. No compiler can see into either node.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snn.ops import reference
from snn.ops.codegen.program import parse, with_affine
from snn.ops.reference import Affine, BatchNormTerms, Bounds, Step, Table, batch_coefficients, bounded
from snn.ops.rows import (
    Plan,
    Windows,
    add_moments_gradient,
    from_rows,
    is_planar,
    kernels,
    needs_plain_gradient,
    stored,
    to_rows,
)
from snn.ops.scan import replayed
from snn.surrogate import working_dtype


def standardized(x: Tensor, norm: BatchNormTerms, repeats: int = 1) -> tuple[Tensor, Affine]:
    """On the CPU: the ``x`` to go on with, as from ``moments``, and the scale and the shift that normalise it."""
    rows = to_rows(x, x.shape[2], "cpu", is_planar(x, "cpu"))
    rows, scale, shift = _Standardized.apply(norm, repeats, rows, *norm.affine)
    return from_rows(rows, x.shape), (scale, shift)


class _Standardized(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, norm: BatchNormTerms, repeats: int, rows: Tensor, *affine: Tensor) -> tuple[Tensor, ...]:
        mean, inverse, scale, shift = kernels("cpu").standardize(stored(rows), rows.shape[0], norm, repeats)
        ctx.save_for_backward(rows, *affine)
        ctx.eps, ctx.tables = norm.eps, (mean, inverse, scale.detach())
        return rows.view_as(rows), scale, shift

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (rows, *affine), needs, (mean, inverse, scale) = ctx.saved_tensors, ctx.needs_input_grad[2:], ctx.tables
        if needs_plain_gradient(*grads):
            plain = lambda x, *learnt: (x, *batch_coefficients(x, learnt, ctx.eps))  # noqa: E731
            return None, None, *replayed(plain, (rows, *affine), needs, grads)
        grad, grad_scale, grad_bias = grads
        grad_weight = grad_scale.addcmul(mean, grad_bias, value=-1) * inverse
        if affine[0].dim() == 1:
            grad_weight, grad_bias = grad_weight.sum(0), grad_bias.sum(0)
        if needs[0]:
            share = scale * (-affine[0].numel() / rows.numel())
            grad = add_moments_gradient(grad, rows, mean, share * grad_bias, share * inverse * grad_weight, "cpu")
        return None, None, grad, *(grad_weight, grad_bias)[: len(affine)]


class _Call(NamedTuple):
    plan: Plan
    step: Step
    shape: torch.Size
    tables: Mapping[str, Table]
    bounds: Sequence[Bounds]
    norm: BatchNormTerms
    program: str
    pool: list[int]


def normalized_scan(
    plan: Plan, step: Step, x: Tensor, tables: Mapping[str, Table], bounds: Mapping[str, Bounds], norm: BatchNormTerms
) -> Tensor:
    """As ``snn.ops.scan.scan`` of the normalised ``x``. The ``tables`` are yet to be held within their ``bounds``."""
    names, shape = plan.traced.values, x.shape
    program = with_affine(plan.traced.program, "TC" if norm.affine[0].dim() == 2 else "C")
    pool, out_shape = plan.pooled(shape)
    call = _Call(plan, step, shape, tables, [bounds[name] for name in names], norm, program, pool)
    values = [tables[name].tensor.contiguous() for name in names]
    outputs = _NormalizedScan.apply(call, to_rows(x, shape[2], "triton"), *values, *norm.affine)
    return from_rows(outputs, out_shape)


class _NormalizedScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, rows: Tensor, *learnt: Tensor) -> Tensor:
        (steps, samples, channels), count, launch = rows.shape, len(call.bounds), kernels("triton")
        x, bounds = stored(rows), [bound for pair in call.bounds for bound in pair]
        statistics, copies = launch.normalize(x, steps, call.norm, learnt[:count], bounds)
        nothing = statistics.mean.new_empty(0, 0)
        inputs = (nothing, nothing, *copies, statistics.scale, statistics.shift)

        def scan(pool: list[int]) -> Tensor:
            outputs = x.new_empty(steps, Windows(*pool).outputs(samples), channels)
            launch.scan(call.program, list(call.plan.traced.numbers), pool, (x, *inputs), outputs, nothing)
            return outputs

        if call.plan.unpooled is not None:
            call.plan.unpooled.append(lambda: from_rows(scan([]), call.shape))
        ctx.save_for_backward(rows, *learnt[count:])
        ctx.call, ctx.statistics, ctx.inputs, ctx.values = call, statistics, inputs, learnt[:count]
        return scan(call.pool)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, *affine), call, (nothing, _, *copies, _, _) = ctx.saved_tensors, ctx.call, ctx.inputs
        if needs_plain_gradient(grad):
            # Each value as it was in forward, with the gradient of the one that was given.
            values = [copy + (value - value.detach()) for copy, value in zip(copies, ctx.values, strict=True)]
            inputs = (rows, *values, *affine)
            return None, *replayed(lambda *leaves: (_plain(call, *leaves),), inputs, ctx.needs_input_grad[1:], (grad,))
        x, program, statistics, steps = stored(rows), parse(call.program), ctx.statistics, rows.shape[0]
        launch = kernels("triton")
        learning = [n for n in range(len(copies)) if ctx.needs_input_grad[2 + n] and program.grad_values[n] is not None]
        wanted = (*[n in learning for n in range(len(copies))], True, True)
        grad_x = x.new_empty(1 if call.plan.static else steps, *x.shape[1:])
        numbers, grads = list(call.plan.traced.numbers), (grad.contiguous(), nothing, grad_x, nothing)
        partials, _ = launch.scan_backward_in_parts(call.program, numbers, call.pool, (x, *ctx.inputs), grads, wanted)
        sums, samples = [partials[n] for n in sorted(partials)], rows.numel() // statistics.mean.numel()
        tables = [Table(copies[n], program.axes[n]) for n in learning]
        bounds = [bound for n in learning for bound in call.bounds[n]]
        grad_values, grad_affine, slopes = launch.totals(sums, tables, bounds, statistics, affine, samples)
        if ctx.needs_input_grad[1]:
            slopes = slopes.mean(1, keepdim=True) if call.plan.static and slopes.dim() == 3 else slopes
            launch.moments_backward(grad_x, x, statistics.mean, slopes[0], slopes[1])
        by_number = dict(zip(learning, grad_values, strict=True))
        return None, grad_x.expand(rows.shape), *map(by_number.get, range(len(copies))), *grad_affine


def _plain(call: _Call, rows: Tensor, *learnt: Tensor) -> Tensor:
    """The node's output by the reference loop, which can be differentiated twice."""
    names, working = call.plan.traced.values, working_dtype(rows)
    currents = from_rows(reference.batch_norm(rows, learnt[len(names) :], call.norm.eps), call.shape)
    tables = dict(call.tables)
    for name, value, bounds in zip(names, learnt, call.bounds, strict=False):
        tables[name] = Table(bounded(value.to(working), *bounds), tables[name].axes)
    zeros = tuple(torch.zeros_like(currents[0]) for _ in parse(call.program).next_state)
    outputs = [call.plan.apply_pool(output) for output in reference.scan(call.step, currents, zeros, tables)[0]]
    return to_rows(torch.stack(outputs), rows.shape[2], "triton").to(rows.dtype)
