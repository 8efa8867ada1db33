"""PyTorch's pools that halve an image or a line, which the kernels can compute."""

from collections.abc import Sequence

from torch import nn

from snn.layers.introspection import has_hooks

_NAMES = {
    nn.AvgPool1d: "avg_pool1d",
    nn.AvgPool2d: "avg_pool2d",
    nn.MaxPool1d: "max_pool1d",
    nn.MaxPool2d: "max_pool2d",
}


def pool_of(layer: nn.Module, sizes: Sequence[int]) -> str:
    """The name of the function that ``layer`` is on images of these ``sizes``, if its size and stride are 2."""
    name = _NAMES.get(type(layer), "")
    if not name.endswith(f"{len(sizes)}d") or has_hooks(layer):
        return ""
    settings = {"kernel_size": 2, "stride": 2, "padding": 0, "dilation": 1}
    usual = all(getattr(layer, key, n) in (n, (n,) * len(sizes), [n] * len(sizes)) for key, n in settings.items())
    plain = not getattr(layer, "return_indices", False) and getattr(layer, "divisor_override", None) is None
    return name if usual and plain and not (layer.ceil_mode and any(size % 2 for size in sizes)) else ""
