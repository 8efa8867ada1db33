"""Ordinary PyTorch layers on sequences, and the dropout that suits them."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from snn.errors import InputError, check_range
from snn.layers.checks import check_sequence, check_state, check_tensor
from snn.layers.image_layers import run_alone
from snn.layers.introspection import has_hooks
from snn.layers.state import Carry, State, Streaming, has_state, scan
from snn.layers.synapses import Synapse
from snn.ops.backend import needs_plain_operations
from snn.surrogate import working_dtype


class OverTime(nn.Sequential):
    """Apply ordinary PyTorch layers to every time step, as a time-distributed ``nn.Sequential``.

    The layers see the time and batch axes flattened into one batch of ``T · B`` samples.

    Args:
        layers: Modules without state over time, such as ``nn.Conv2d``, ``nn.Linear`` and pooling. Neurons go beside an
            ``OverTime``, in an ``snn.Sequential``.

    Shape:
        The input is ``[T, B, ...]``. The output is ``[T, B, ...]``, with the further axes that the layers give.

    Example:
        ```python
        conv = snn.OverTime(nn.Conv2d(3, 16, 3, padding=1), nn.AvgPool2d(2))
        currents = conv(torch.randn(4, 2, 3, 8, 8))  # [4, 2, 16, 4, 4]
        ```
    """

    recompute = False
    """Inside ``snn.Sequential``: whether backward computes a synapse again, where a neuron would keep its output."""
    backend = "auto"
    """``reference`` keeps its synapses, norms and pools to PyTorch's own."""

    def __init__(self, *layers: Any) -> None:
        super().__init__(*layers)
        for layer in self.modules():
            if has_state(layer):
                raise InputError(
                    f"{type(layer).__name__} takes the whole sequence, and inside OverTime it would take the samples "
                    "for steps. Put it beside OverTime, in an snn.Sequential."
                )

    def forward(self, input: Tensor) -> Tensor:
        check_tensor(self, input)
        # A container runs these layers by itself, and so comes here only for the sake of a hook.
        in_vain = self.recompute and not torch.compiler.is_compiling() and torch.is_grad_enabled()
        if in_vain and any(isinstance(layer, Synapse) for layer in self) and not has_hooks(self):
            warnings.warn(
                "recompute saves no memory in layers that a forward method of your own calls. "
                "Put each run of synapses, neurons and pools in an snn.Sequential, and call that.",
                stacklevel=1,
            )
        if self.backend == "reference" or needs_plain_operations(input):
            return super().forward(as_batch(input)).unflatten(0, input.shape[:2])
        static = (
            input.dim() == 5 and input.stride(0) == 0 and not (input.requires_grad or torch.compiler.is_compiling())
        )
        x, repeats = (input[0].contiguous(), len(input)) if static and len(input) else (as_batch(input), 1)
        return run_alone(self, x, repeats).unflatten(0, input.shape[:2])


def as_batch(x: Tensor) -> Tensor:
    if x.dim() < 2:
        raise InputError(f"OverTime needs a sequence [T, B, ...], but got the shape {list(x.shape)}.")
    return x.flatten(0, 1)


class EachStep(nn.Sequential):
    """Calls its layers once for each step, so that a batch norm takes each step's own statistics."""

    def forward(self, input: Tensor) -> Tensor:
        return torch.stack([nn.Sequential.forward(self, step) for step in input.unbind()])


class BatchFirst(nn.Module):
    """Swap the first two axes going into a module and coming out, between ``[T, B, ...]`` and ``[B, T, ...]``.

    Around a neuron, it serves in a batch-first model. Around such a model, it serves ``snn.fit``, which gives time
    first. An output ``[B, K]`` has no axis of time and stays as it is, and of a tuple only the first item is swapped.

    Example:
        ```python
        net = nn.Sequential(nn.Linear(20, 16), snn.BatchFirst(snn.LIF()), nn.Linear(16, 10))
        batch_first = net(torch.randn(8, 4, 20))  # [8, 4, 10]
        time_first = snn.BatchFirst(net)(torch.randn(4, 8, 20))  # [4, 8, 10]
        ```
    """

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise InputError(f"BatchFirst takes a built module, such as snn.LIF(), but got {module!r}.")
        self.module = module

    def forward(self, x: Tensor, *args: Any, **keywords: Any) -> Any:
        return _swapped_back(self.module(_swapped(x), *args, **keywords), x)

    def scan(self, x: Tensor, state: State = None) -> tuple[Tensor, State]:
        """Run the steps in ``x`` after those that gave ``state``. Returns the output and the next state."""
        y, state = scan(self.module, _swapped(x), state)
        return _swapped_back(y, x), state


def _swapped(x: Tensor) -> Tensor:
    if not isinstance(x, Tensor) or x.dim() < 2:
        raise InputError(f"BatchFirst needs a tensor of two axes or more, but got {getattr(x, 'shape', type(x))}.")
    return x.transpose(0, 1).contiguous()  # The code on either side may count on .view().


def _swapped_back(y: Any, x: Tensor) -> Any:
    if isinstance(y, tuple):
        return _swapped_back(y[0], x), *y[1:]
    return y if isinstance(y, Tensor) and y.dim() < min(x.dim(), 3) else _swapped(y)


class Dropout(Streaming):
    """Dropout with one mask for all time steps of a sample (Lee et al., 2020).

    ```
    y[t] = x[t] · mask / (1 - p)        in training; eval mode returns x
    ```

    With a new mask at each step, as ``nn.Dropout`` draws, the mean over time would average the dropout away. A stream
    keeps its mask from one piece to the next.

    Args:
        p: The probability that a unit is dropped, in [0, 1).

    Shape:
        The input and the output are ``[T, B, ...]``.

    Example:
        ```python
        y = snn.Dropout(p=0.5)(torch.ones(4, 8, 16))  # [4, 8, 16]
        assert torch.equal(y[0], y[3])
        ```
    """

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        check_dropout("p", p)
        self.p = p

    def forward(self, x: Tensor, *, carry: Carry | None = None) -> Tensor:
        check_sequence(self, x, real=False)
        carry = carry or Carry()
        if not self.training:
            carry.state = () if carry.state is None else carry.state
            return x
        if not isinstance(carry.state, Tensor):
            carry.state = self._draw(x[0]) >= self.p
        check_state(carry.state, x)
        return x * carry.state / (1 - self.p)

    def _draw(self, step: Tensor) -> Tensor:
        return torch.rand_like(step, dtype=working_dtype(step))

    def extra_repr(self) -> str:
        return f"p={self.p}"


class ChannelDropout(Dropout):
    """Drops whole channels of images, with one mask for all time steps."""

    def _draw(self, step: Tensor) -> Tensor:
        return super()._draw(step[..., :1, :1]).expand_as(step)


def check_dropout(name: str, p: float) -> None:
    check_range(name, p, 0, 1)
    if p == 1:
        raise InputError(f"{name}={p} would drop everything: give a number in [0, 1).", key=name)
