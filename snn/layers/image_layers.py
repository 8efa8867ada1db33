"""PyTorch's convolutions, batch norms and max pools by faster means, where each layer has to answer for itself."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from snn.layers.folding import Folded, is_large, is_norm, may_replace
from snn.layers.introspection import has_hooks
from snn.layers.synapses import run_linear
from snn.ops.convolution import convolve, winograd_wins
from snn.ops.images import has_kernels, in_planes, max_pool, rescale
from snn.private import convolution_of

_POOLS = {
    nn.AvgPool1d: "avg_pool1d",
    nn.AvgPool2d: "avg_pool2d",
    nn.MaxPool1d: "max_pool1d",
    nn.MaxPool2d: "max_pool2d",
}


def run_alone(layers: Iterable[nn.Module], x: Tensor, repeats: int = 1) -> Tensor:
    """The layers on ``repeats`` copies of a batch. Each result has the layout that PyTorch would give it."""
    waiting = list(layers)
    while waiting:
        layer: Any = waiting.pop(0)
        if type(layer) is nn.Conv2d and may_replace(layer, x) and has_kernels(x) and gives_much(layer, x, repeats):
            norm, stride = waiting.pop(0) if waiting and is_norm(waiting[0], x) else None, layer.stride[0]
            winograd, planes = suits_winograd(layer, x, stride), in_planes(x) and in_planes(layer.weight)
            if norm is None and not winograd:
                x = layer(x)
                continue
            x = x if crashes_channels_last(layer, x) else rescale(x, None, None, planes=False)
            x = convolve(x, layer.weight, None, stride) if winograd else convolution_of(layer)(x, layer.weight, None)
            x = Folded(layer.bias, norm).apply(x, planes, repeats)
            continue
        x, repeats = _repeated(x, repeats), 1
        if is_norm(layer, x) and has_kernels(x):
            x = Folded(None, layer).apply(x, in_planes(x))
        else:
            x = max_pool(x) if suits_max_pool(layer, x) else run_linear(layer, x)
    return _repeated(x, repeats)


def _repeated(x: Tensor, repeats: int) -> Tensor:
    return x if repeats == 1 else x.expand(repeats, *x.shape).contiguous().flatten(0, 1)


def suits_one_row(conv: Any, x: Tensor) -> bool:
    """Whether it is a large 1-d convolution on the CPU. PyTorch would copy the kernels' layout to a slower one."""
    if type(conv) is not nn.Conv1d or not may_replace(conv, x) or type(x) is not Tensor or not x.is_cpu or x.dim() != 3:
        return False
    crashes = conv.kernel_size == (1,) and conv.stride != (1,)  # as in crashes_channels_last
    fits = conv.padding_mode == "zeros" and x.shape[1] == conv.in_channels and not crashes
    return fits and is_large(len(x) * conv.out_channels * x.shape[2] // conv.stride[0])


def convolve_one_row(conv: Any, image: Tensor) -> Tensor:
    """From ``[N, C, 1, L]`` to ``[N, C, L]``."""
    if _is_usual(conv, 1) and winograd_wins(image, conv.weight.unsqueeze(2)):
        return convolve(image, conv.weight.unsqueeze(2), conv.bias).squeeze(2)
    padding = conv.padding if isinstance(conv.padding, str) else (0, *conv.padding)
    geometry: Any = (1, *conv.stride), padding, (1, *conv.dilation), conv.groups
    return nn.functional.conv2d(image, conv.weight.unsqueeze(2), conv.bias, *geometry).squeeze(2)


def gives_much(conv: Any, x: Tensor, repeats: int) -> bool:
    """Whether its output is large."""
    return is_large(repeats * len(x) * conv.out_channels * x.shape[2] * x.shape[3] // conv.stride[0] // conv.stride[1])


def crashes_channels_last(conv: nn.Module, x: Tensor) -> bool:
    """In PyTorch 2.14, oneDNN's backward of such a convolution corrupts the heap."""
    narrow = x.is_cpu and x.dtype == torch.float32 and 1 < x.shape[1] < 8
    return narrow and conv.kernel_size == (1, 1) and conv.stride != (1, 1)


def suits_winograd(conv: Any, x: Tensor, stride: int = 1) -> bool:
    """For a caller that gives ``convolve`` this ``stride``."""
    return _is_usual(conv, stride) and winograd_wins(x, conv.weight, stride)


def _is_usual(conv: Any, stride: int) -> bool:
    padded = conv.padding_mode == "zeros" and conv.padding in (tuple(size // 2 for size in conv.kernel_size), "same")
    return padded and conv.groups == max(conv.dilation) == 1 and min(conv.stride) == max(conv.stride) == stride


def pool_of(layer: nn.Module, sizes: Sequence[int]) -> str:
    """The name of the function that ``layer`` is on images of these ``sizes``, if its size and stride are 2."""
    name = _POOLS.get(type(layer), "")
    if not name.endswith(f"{len(sizes)}d") or has_hooks(layer):
        return ""
    settings = {"kernel_size": 2, "stride": 2, "padding": 0, "dilation": 1}
    usual = all(getattr(layer, key, n) in (n, (n,) * len(sizes), [n] * len(sizes)) for key, n in settings.items())
    plain = not getattr(layer, "return_indices", False) and getattr(layer, "divisor_override", None) is None
    return name if usual and plain and not (layer.ceil_mode and any(size % 2 for size in sizes)) else ""


def suits_max_pool(layer: nn.Module, x: Tensor) -> bool:
    if type(layer) not in (nn.MaxPool1d, nn.MaxPool2d) or not may_replace(layer, x) or not pool_of(layer, x.shape[2:]):
        return False
    # On any other line, PyTorch's layout depends on whether it needs a gradient.
    images = x[:, :, None] if x.dim() == 3 and x.is_contiguous() else x
    return has_kernels(images) and is_large(x.numel()) and min(x.shape[2:]) > 1
