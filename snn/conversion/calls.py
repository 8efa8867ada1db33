"""From a call of one of PyTorch's functions to the layers that do the same.

A reader takes the call's result and then its arguments, under PyTorch's own names. It returns the layers to apply one
after another, or ``None`` if those arguments have no such form.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from snn.conversion.operations import Call, ChannelAffine, Merge, synapse

Layers = list[nn.Module] | None


def _convolution(
    y: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Layers:
    return [synapse(weight, bias, stride, padding, dilation, groups)] if input.dim() == weight.dim() else None


def _linear(y: Tensor, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Layers:
    return [synapse(weight, bias)] if input.dim() == weight.dim() == 2 else None


def _batch_norm(
    y: Tensor,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Layers:
    if training or running_mean is None or running_var is None:
        return None
    scale = (running_var + eps).rsqrt() * (1 if weight is None else weight)
    return [ChannelAffine(scale, (0 if bias is None else bias) - running_mean * scale)]


def _clamp(y: Tensor, input: Tensor, min: Any = None, max: Any = None) -> Layers:
    if isinstance(min, Tensor) or isinstance(max, Tensor) or min != 0:
        return None
    return [nn.ReLU() if max is None else nn.Hardtanh(0, max)]


def _hardtanh(y: Tensor, input: Tensor, min_val: float = -1, max_val: float = 1, inplace: bool = False) -> Layers:
    return _clamp(y, input, min_val, max_val)


def _pool(kind: Any, y: Tensor, input: Tensor, *arguments: Any, **keywords: Any) -> Layers:
    if "MaxPool" in kind.__name__ and arguments[4:]:  # The function and the module have it at different positions.
        arguments, keywords = arguments[:4], keywords | {"ceil_mode": arguments[4]}
    return [kind(*arguments, **keywords)] if input.dim() == int(kind.__name__[-2]) + 2 else None


def _reshape(y: Tensor, input: Tensor, *arguments: Any, **keywords: Any) -> Layers:
    if y.shape == input.shape:
        return []
    return [nn.Flatten() if y.dim() == 2 else Call("reshape", (-1, *y.shape[1:]))]


def _reduce(name: str, y: Tensor, input: Tensor, dim: Any = (), keepdim: bool = False) -> Layers:
    axes = sorted(axis % input.dim() for axis in ([dim] if isinstance(dim, int) else dim or [0]))
    if name != "sum" and input.dim() in (3, 4) and axes == [*range(2, input.dim())]:
        pool = getattr(nn, f"Adaptive{'Avg' if name == 'mean' else 'Max'}Pool{len(axes)}d")(1)
        return [pool] if keepdim else [pool, nn.Flatten()]
    return None if name == "amax" or 0 in axes else [Call(name, axes, keepdim)]


def _pad(y: Tensor, input: Tensor, pad: Any, mode: str = "constant", value: float | None = None) -> Layers:
    return None if value else [Call("pad", tuple(pad), mode)]


def _index(y: Tensor, input: Tensor, index: Any) -> Layers:
    parts = index if isinstance(index, tuple) else (index,)
    plain = all(part is None or part is ... or isinstance(part, int | slice) for part in parts)
    return [Call("__getitem__", index)] if plain and parts[0] in (slice(None), ...) else None


def _arithmetic(function: Callable[[Any, Any], Any], y: Tensor, input: Tensor, other: Any) -> Layers:
    """``function`` of the input and a constant, which may have a value for each channel."""
    constant = torch.as_tensor(other, dtype=y.dtype, device=y.device)
    sizes = (1,) * (y.dim() - constant.dim()) + tuple(constant.shape)
    if input.shape != y.shape or constant.numel() != sizes[1]:
        return None
    scale, shift = function(torch.ones(y.shape[1], dtype=y.dtype, device=y.device), constant.flatten())
    return [ChannelAffine(scale, shift)]


def _unchanged(y: Tensor, input: Tensor, *arguments: Any, **keywords: Any) -> Layers:
    return [] if y.dtype == input.dtype else None


def _dropout(y: Tensor, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Layers:
    return None if training and p else []


def _softmax(y: Tensor, input: Tensor, dim: int | None = None, *arguments: Any, **keywords: Any) -> Layers:
    return [nn.Softmax(1)] if y.dim() == 2 and dim in (None, 1, -1) else None


READERS: dict[str, Callable[..., Layers]] = {
    "conv1d": _convolution,
    "conv2d": _convolution,
    "linear": _linear,
    "matmul": lambda y, input, other: _linear(y, input, other.t()) if other.dim() == 2 else None,
    "batch_norm": _batch_norm,
    "relu": lambda y, input, inplace=False: [nn.ReLU()],
    "relu6": lambda y, input, inplace=False: [nn.Hardtanh(0, 6)],
    "hardtanh": _hardtanh,
    **dict.fromkeys(("clamp", "clip", "clamp_min"), _clamp),
    **{
        f"{function}_pool{axes}d": partial(_pool, getattr(nn, f"{function.title().replace('_', '')}Pool{axes}d"))
        for function in ("avg", "max", "adaptive_avg", "adaptive_max")
        for axes in (1, 2)
    },
    **dict.fromkeys(("flatten", "unflatten", "view", "reshape", "squeeze", "unsqueeze"), _reshape),
    **{name: partial(_reduce, name) for name in ("mean", "sum", "amax")},
    "pad": _pad,
    "getitem": _index,
    "permute": lambda y, input, *dims: [Call("permute", *dims)],
    "transpose": lambda y, input, dim0, dim1: [Call("transpose", dim0, dim1)],
    "add": partial(_arithmetic, lambda one, c: (one, one * c)),
    "sub": partial(_arithmetic, lambda one, c: (one, -one * c)),
    "mul": partial(_arithmetic, lambda one, c: (one * c, 0 * one)),
    "div": partial(_arithmetic, lambda one, c: (one / c, 0 * one)),
    **dict.fromkeys(("contiguous", "clone", "detach", "to", "cpu", "cuda", "float", "double", "type_as"), _unchanged),
    **dict.fromkeys(("dropout", "dropout1d", "dropout2d", "alpha_dropout"), _dropout),
    **dict.fromkeys(("softmax", "log_softmax"), _softmax),
}
"""For calls in which only the first argument depends on the model's input. Names have no underscores at their ends."""


def _add(y: Tensor, input: Tensor, other: Tensor) -> Layers:
    return [Merge()] if input.shape == other.shape else None


def _cat(y: Tensor, tensors: Any, dim: int = 0) -> Layers:
    return [Merge(side_by_side=True)] if dim % y.dim() == 1 else None


MERGERS: dict[str, Callable[..., Layers]] = {"add": _add, "cat": _cat, "concat": _cat, "concatenate": _cat}
"""For calls in which all tensors do."""
