"""A synapse whose weight's gradient takes another tensor for its input."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from snn.layers.introspection import Observer
from snn.ops.compact import Compact, Restore, may_save_less, saving

Function = Callable[[Tensor], Tensor]


class Rewiring(Observer):
    """A synapse's forward hook. Its function gives that tensor from the input, or ``None`` to leave the gradient."""

    def __call__(self, layer: nn.Module, args: tuple[Tensor], y: Tensor) -> Tensor:
        other = self.func(*args)
        return y if other is None else _again(layer.forward, args[0], other, y)

    def run(self, layer: nn.Module, synapse: Function, x: Tensor, compact: Compact | None) -> Tensor:
        """For a container, in place of the hook. The synapse runs only once, unless autograd saves a copy of ``x``."""
        other = self.func(x)
        alike = other is not None and (other.stride(), other.storage_offset()) == (x.stride(), x.storage_offset())
        zeros = getattr(layer, "padding_mode", "zeros") == "zeros"  # Other padding saves x, but for its own backward.
        swap = _Swap(x, other) if other is not None and alike and zeros and may_save_less(x) else None
        with saving(swap or compact):
            y = synapse(x)
        return y if other is None or (swap and swap.done) else _again(synapse, x, other, y)


class _Swap(Compact):
    """Backward finds ``other`` where the tensor was saved."""

    def __init__(self, tensor: Tensor, other: Tensor) -> None:
        super().__init__(tensor)
        self._other, self.done = other, False

    @property
    def restore(self) -> Restore:  # type: ignore[override]
        self.done = True
        return self._other.detach


def _again(synapse: Function, x: Tensor, other: Tensor, y: Tensor) -> Tensor:
    return _WithValues.apply(synapse(_WithValues.apply(x, other)), y.detach())


class _WithValues(torch.autograd.Function):
    """The second tensor's values, whose gradient goes to the first."""

    @staticmethod
    def forward(ctx: Any, receiver: Tensor, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
