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
from snn.ops.reference import Affine, BatchNormTerms, Bounds, Step, Table, batch_coefficients, bounded, fold_statistics
from snn.ops.rows import (
    Plan,
    Windows,
    add_moments_gradient,
    from_rows,
    is_planar,
    kernels,
    mean_and_variance,
    needs_plain_gradient,
    stored,
    to_rows,
)
from snn.ops.scan import replayed
from snn.surrogate import working_dtype


def standardized(x: Tensor, norm: BatchNormTerms, backend: str, repeats: int = 1) -> tuple[Tensor, Affine]:
    """The ``x`` to go on with, as from ``moments``, and its scale and shift. It stands for ``repeats`` of itself."""
    rows = to_rows(x, x.shape[2], backend, is_planar(x, backend))
    rows, scale, shift = _Standardized.apply(norm, backend, repeats, rows, *norm.affine)
    return from_rows(rows, x.shape), (scale, shift)


class _Standardized(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, norm: BatchNormTerms, backend: str, repeats: int, rows: Tensor, *affine: Tensor) -> Any:
        shape, steps, samples = affine[0].shape, rows.shape[0], rows.numel() * repeats // affine[0].numel()
        x = rows if len(shape) == 2 else stored(rows).view(1, -1, *rows.shape[2:])
        mean, var = (t.expand(shape) if len(shape) == 2 else t.view(shape) for t in mean_and_variance(x, backend))
        inverse = var.add(norm.eps).rsqrt_()
        scale, shift = fold_statistics(affine, mean, inverse)
        batch = mean if norm.offset is None else mean + norm.offset, var * (samples / (samples - 1))
        for running, new in zip(norm.running, batch, strict=True):
            old = running.data[: shape[0]]  # PyTorch's own update leaves their versions too, which its backward checks.
            old.lerp_(new, norm.momentum) if old.dtype == new.dtype else old.copy_(old.to(new).lerp(new, norm.momentum))
        ctx.save_for_backward(rows, *affine)
        ctx.eps, ctx.backend, ctx.tables = norm.eps, backend, (mean, inverse, scale)
        return rows.view_as(rows), scale.expand(steps, -1), shift.expand(steps, -1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (rows, *affine), needs, (mean, inverse, scale) = ctx.saved_tensors, ctx.needs_input_grad[3:], ctx.tables
        if needs_plain_gradient(*grads):
            plain = replayed(lambda x, *own: (x, *batch_coefficients(x, own, ctx.eps)), (rows, *affine), needs, grads)
            return None, None, None, *plain
        grad, grad_scale, grad_bias = grads if mean.dim() == 2 else (grads[0], grads[1].sum(0), grads[2].sum(0))
        grad_weight = grad_scale.addcmul(mean, grad_bias, value=-1) * inverse
        if needs[0]:
            share = scale * (-mean.numel() / rows.numel())
            grad = add_moments_gradient(grad, rows, mean, share * grad_bias, share * inverse * grad_weight, ctx.backend)
        return None, None, None, grad, *(grad_weight, grad_bias)[: len(affine)]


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
            mean, span = statistics.mean, call.norm.span
            if mean.dim() == 2 and (call.plan.static or span == "all"):  # Its rows are then equal.
                mean, slopes = mean[0], slopes.mean(1)
            launch.moments_backward(grad_x, x, mean, slopes[0], slopes[1], span == "so far")
        by_number = dict(zip(learning, grad_values, strict=True))
        return None, grad_x.expand(rows.shape), *map(by_number.get, range(len(copies))), *grad_affine


def _plain(call: _Call, rows: Tensor, *learnt: Tensor) -> Tensor:
    """The node's output by the reference loop, which can be differentiated twice."""
    names, working = call.plan.traced.values, working_dtype(rows)
    currents = from_rows(reference.batch_norm(rows, learnt[len(names) :], call.norm.eps, call.norm.span), call.shape)
    tables = dict(call.tables)
    for name, value, bounds in zip(names, learnt, call.bounds, strict=False):
        tables[name] = Table(bounded(value.to(working), *bounds), tables[name].axes)
    zeros = tuple(torch.zeros_like(currents[0]) for _ in parse(call.program).next_state)
    outputs = [call.plan.apply_pool(output) for output in reference.scan(call.step, currents, zeros, tables)[0]]
    return to_rows(torch.stack(outputs), rows.shape[2], "triton").to(rows.dtype)
