"""Ordinary PyTorch layers on sequences."""

from typing import Any

from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod

from snn.errors import InputError
from snn.layers.convolution import ChannelsLastConv2d
from snn.layers.state import Stateful, has_hooks
from snn.ops import saving


class OverTime(nn.Sequential):
    """Apply ordinary layers to every step of ``[T, B, ...]``, as one batch of ``T * B`` samples."""

    recompute = False
    """Whether backward computes a lone convolution or linear layer again, where a neuron would keep its output."""

    def __init__(self, *layers: Any) -> None:
        super().__init__(*layers)
        for layer in self.modules():
            if isinstance(layer, Stateful):
                raise InputError(
                    f"{type(layer).__name__} takes the whole sequence, and inside OverTime it would take the samples "
                    "for steps. Put it beside OverTime, in an nn.Sequential."
                )

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() < 2:
            raise InputError(f"OverTime needs a sequence [T, B, ...], but got the shape {list(input.shape)}.")
        x = input.flatten(0, 1)
        watched = any(has_hooks(module, harmless=(BasePruningMethod,)) for module in self.modules())
        if watched:
            saving.forget(x)
        with saving.compactly(x):
            y = super().forward(x)
        if len(self) == 1 and not watched and not has_hooks(layer := self[0]):
            # A convolution of an image's few channels is always cheaper to repeat than to keep.
            if type(layer) in (nn.Conv2d, ChannelsLastConv2d) and (self.recompute or x.shape[-3] <= 3):
                saving.note_origin(y, layer._conv_forward, x, layer.weight, layer.bias)  # type: ignore[arg-type]
            elif type(layer) is nn.Linear and self.recompute:
                saving.note_origin(y, nn.functional.linear, x, layer.weight, layer.bias)
        return y.unflatten(0, input.shape[:2])
