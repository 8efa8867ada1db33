"""The equations in plain PyTorch: the back end of last resort, and the oracle for every kernel."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from snn.private import in_func_transform
from snn.surrogate import apply_function, in_forward_mode, working_dtype

Affine = tuple[Tensor, Tensor]
Tensors = Sequence[Tensor]
Variables = tuple[Tensor, ...]
Replay = Callable[..., tuple[Tensor, ...]]
Step = Callable[[Tensor, Variables, dict[str, Tensor]], tuple[Tensor, Tensor, Variables]]
"""From one step's input, the state and the values by name, to the output, the charge and the next state."""


class Table(NamedTuple):
    """A value that a step reads: ``[]``, ``[C]``, ``[T]`` or ``[T, C]``."""

    tensor: Tensor
    axes: str


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance of ``[T, B, C, ...]`` for each step and channel, as ``[T, C]``."""
    var, mean = torch.var_mean(x, dim=(1, *range(3, x.dim())), correction=0)
    return mean, var


def normalize(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Apply a scale and a shift of shape ``[T, C]`` to ``[T, B, C, ...]``."""
    shape = (scale.shape[0], 1, scale.shape[1]) + (1,) * (x.dim() - 3)
    return x.to(scale.dtype) * scale.reshape(shape) + shift.reshape(shape)


def scan(
    step: Step, x: Tensor, state: Variables, tables: Mapping[str, Table]
) -> tuple[list[Tensor], list[Tensor], Variables]:
    """Run ``[T, B, C, ...]`` from ``state``: each step's output and charge, and the last state."""
    shaped = broadcasting(tables, x)
    timed = {name: shaped[name].unbind() for name, table in tables.items() if "T" in table.axes}
    outputs, charges = [], []
    for index, current in enumerate(x.unbind()):
        output, charge, state = step(current, state, shaped | {name: rows[index] for name, rows in timed.items()})
        outputs.append(output)
        charges.append(charge)
    return outputs, charges, state


def broadcasting(tables: Mapping[str, Table], x: Tensor) -> dict[str, Tensor]:
    pixels = (1,) * (x.dim() - 3)  # By itself, a vector would broadcast along the width.
    return {name: t.reshape(*t.shape, *pixels) if "C" in axes else t for name, (t, axes) in tables.items()}


def stacked(outputs: list[Tensor] | Tensor, dtype: torch.dtype) -> Tensor:
    return outputs if isinstance(outputs, Tensor) else torch.stack([output.to(dtype) for output in outputs])


def gradients(
    results: Tensors, upstream: Tensors, leaves: Tensors, needs: Sequence[bool], create_graph: bool = False
) -> list[Tensor | None]:
    """Autograd's gradient for each leaf, or ``None`` where none is needed or no result depends on it."""
    pairs = [(result, grad) for result, grad in zip(results, upstream, strict=True) if result.requires_grad]
    if not pairs:
        return [None] * len(leaves)
    outputs, incoming = zip(*pairs, strict=True)
    learning = [leaf for leaf, need in zip(leaves, needs, strict=True) if need]
    grads = iter(torch.autograd.grad(outputs, learning, incoming, create_graph=create_graph, allow_unused=True))
    return [next(grads) if need else None for need in needs]


def replayed(replay: Replay, inputs: Tensors, needs: Sequence[bool], upstream: Tensors) -> list[Tensor | None]:
    """The gradients by way of the reference loop."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        leaves = [tensor.view_as(tensor) for tensor in inputs]  # One input may come from another.
        results = replay(*leaves)
    return gradients(results, upstream, leaves, needs, create_graph=again)


def with_feedback(step: Step, feedback: Callable[[Tensor], Tensor], detached: bool = False) -> Step:
    """``step`` with its last output as one more variable, whose ``feedback`` joins the input."""

    def recurrent(x: Tensor, state: Variables, values: dict[str, Tensor]) -> tuple[Tensor, Tensor, Variables]:
        output, charge, own = step(x + feedback(state[-1].detach() if detached else state[-1]), state[:-1], values)
        return output, charge, (*own, output.to(x.dtype))

    return recurrent


def over_channels(linear: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """``linear``, which acts on the last axis, at each pixel of ``[B, C, ...]``."""
    return linear(x.movedim(1, -1)).movedim(-1, 1)


class BatchNormTerms(NamedTuple):
    """The tensors are contiguous: ``[T, C]`` for values of each step, or ``[C]`` for those of all steps."""

    affine: tuple[Tensor, ...]
    """The weight, and the bias if there is one."""
    running: tuple[Tensor, Tensor]
    """The mean and the variance. They may have rows for more steps."""
    eps: float
    momentum: float
    offset: Tensor | None = None
    """A bias that the input lacks. It cancels, and shows only in the running mean."""
    span: str = "own"
    """The steps whose statistics a row of the weight takes: its ``"own"``, ``"all"``, or those ``"so far"``."""


def fold_statistics(weight_and_bias: Iterable[Tensor], mean: Tensor, inverse: Tensor) -> Affine:
    """The scale and the shift of ``weight · (x - mean) · inverse + bias``. The bias may be left out."""
    weight, *bias = [value.to(inverse.dtype) for value in weight_and_bias]
    scale = weight * inverse
    return scale, bias[0] - mean * scale if bias else -mean * scale


def accumulated(mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From each step's mean and variance to those of the steps so far, and their number."""
    steps = torch.arange(1, mean.shape[0] + 1, dtype=mean.dtype, device=mean.device)[:, None]
    offsets = mean - mean[0]  # Squares of the means themselves would cancel, and lose digits.
    offset = offsets.cumsum(0) / steps
    return mean[0] + offset, (var + offsets.square()).cumsum(0) / steps - offset.square(), steps


def batch_coefficients(x: Tensor, affine: Tensors, eps: float, span: str = "own") -> Affine:
    """The scale and the shift of a batch norm, as ``[T, C]``. It tracks nothing."""
    axes = (*range(0 if span == "all" else affine[0].dim() - 1, 2), *range(3, x.dim()))
    var, mean = torch.var_mean(x.to(working_dtype(x)), dim=axes, correction=0)
    mean, var = accumulated(mean, var)[:2] if span == "so far" else (mean, var)
    return fold_statistics(affine, mean, (var + eps).rsqrt().expand(x.shape[0], -1))


def batch_norm(x: Tensor, affine: Tensors, eps: float, span: str = "own") -> Tensor:
    return normalize(x, *batch_coefficients(x, affine, eps, span))


Bounds = tuple[float, float]
UNBOUNDED = (-math.inf, math.inf)


class _Bounded(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, low: float, high: float) -> Tensor:
        return value.clamp(low, high)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, float, float], output: Tensor) -> None:
        value, low, high = inputs
        ctx.save_for_backward(value <= low, value >= high)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        under, over = ctx.saved_tensors
        return grad.masked_fill(torch.where(grad > 0, under, over), 0), None, None


def bounded(value: Tensor, low: float, high: float) -> Tensor:
    """``value`` clamped. At or past a bound only a gradient that leads back passes, so that it can leave again."""
    learns = (value.requires_grad and torch.is_grad_enabled()) or in_func_transform()
    return apply_function(_Bounded, value, low, high) if learns and not in_forward_mode() else value.clamp(low, high)


class _AvgPool2x2(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return nn.functional.avg_pool2d(x, 2)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.size = inputs[0].shape[-2:]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        height, width = ctx.size
        spread = nn.functional.interpolate(grad / 4, scale_factor=2)
        return nn.functional.pad(spread, (0, width % 2, 0, height % 2)) if width % 2 or height % 2 else spread


def avg_pool_2x2(x: Tensor) -> Tensor:
    """Of ``[N, C, H, W]``. PyTorch's own holds on to its whole input, only to read its shape in backward."""
    return nn.functional.avg_pool2d(x, 2) if in_forward_mode() else apply_function(_AvgPool2x2, x)
