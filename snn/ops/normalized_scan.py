"""A batch norm and a neuron as one node of autograd, on Triton: a GPU waits for the host at every small operation.

Forward takes three launches: the sums, the statistics with the running averages and the bounds, and the neuron.
Backward takes three as well. It serves whole sequences that start from zeros, and no compiler can see into it.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snn.ops import reference
from snn.ops.codegen.program import parse, with_affine
from snn.ops.reference import BatchNormTerms, Bounds, Replay, Step, Table, batch_norm, bounded, replayed
from snn.ops.rows import Plan, Windows, from_rows, kernels, needs_plain_gradient, stored, to_rows


class _Call(NamedTuple):
    plan: Plan
    plain: Replay
    shape: torch.Size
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

    def plain(rows: Tensor, *learnt: Tensor) -> tuple[Tensor]:
        currents, given = from_rows(batch_norm(rows, learnt[len(names) :], norm.eps, norm.span), shape), dict(tables)
        for name, value in zip(names, learnt, strict=False):
            given[name] = Table(bounded(value.to(currents.dtype), *bounds[name]), tables[name].axes)
        zeros = tuple(torch.zeros_like(currents[0]) for _ in parse(program).next_state)
        outputs = [plan.apply_pool(output) for output in reference.scan(step, currents, zeros, given)[0]]
        return (to_rows(torch.stack(outputs), shape[2], "triton").to(rows.dtype),)

    call = _Call(plan, plain, shape, [bounds[name] for name in names], norm, program, pool)
    values = [tables[name].tensor.contiguous() for name in names]
    outputs = _NormalizedScan.apply(call, to_rows(x, shape[2], "triton"), *values, *norm.affine)
    return from_rows(outputs, out_shape)


class _NormalizedScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, rows: Tensor, *learnt: Tensor) -> Tensor:
        (steps, samples, channels), count, launch = rows.shape, len(call.bounds), kernels("triton")
        x, bounds = stored(rows), [bound for pair in call.bounds for bound in pair]
        statistics, copies = launch.normalize(x, steps, call.norm, learnt[:count], bounds)
        if call.norm.offset is not None:
            call.norm.running[0].data.add_(call.norm.offset, alpha=call.norm.momentum)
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
            return None, *replayed(call.plain, (rows, *values, *affine), ctx.needs_input_grad[1:], (grad,))
        x, program, statistics, launch = stored(rows), parse(call.program), ctx.statistics, kernels("triton")
        learning = [n for n in range(len(copies)) if ctx.needs_input_grad[2 + n] and program.grad_values[n] is not None]
        wanted = (*[n in learning for n in range(len(copies))], True, True)
        grad_x = x.new_empty(1 if call.plan.static else rows.shape[0], *x.shape[1:])
        numbers, grads = list(call.plan.traced.numbers), (grad.contiguous(), nothing, grad_x, nothing)
        partials, _ = launch.scan_backward_in_parts(call.program, numbers, call.pool, (x, *ctx.inputs), grads, wanted)
        sums, samples = [partials[n] for n in sorted(partials)], rows.numel() // statistics.mean.numel()
        tables = [Table(copies[n], program.axes[n]) for n in learning]
        bounds = [bound for n in learning for bound in call.bounds[n]]
        grad_values, grad_affine, slopes = launch.totals(sums, tables, bounds, statistics, affine, samples)
        if ctx.needs_input_grad[1]:
            mean, span = statistics.mean, call.norm.span
            if mean.dim() == 2 and (call.plan.static or span == "all"):  # Its rows are then equal.
                mean, slopes = mean[0], slopes.mean(1)
            launch.moments_backward(grad_x, x, mean, slopes[0], slopes[1], span == "so far")
        by_number = dict(zip(learning, grad_values, strict=True))
        return None, grad_x.expand(rows.shape), *map(by_number.get, range(len(copies))), *grad_affine
