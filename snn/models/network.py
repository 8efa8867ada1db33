"""A classifier: an encoder, then layers over time, then the mean over the steps."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from snn.errors import InputError, check_count
from snn.layers.encoders import DirectEncoder
from snn.layers.norms import Norm
from snn.layers.over_time import OverTime
from snn.layers.state import State, Stateful, has_hooks, scan
from snn.models.shortcuts import run_layers, same_at_every_step
from snn.neurons.base import neuron_layers


class Network(nn.Module):
    """Runs ``layers`` in order. Each maps ``[T, B, ...]`` to another sequence, and the last gives class scores.

    Attributes:
        input_shape: The shape of one sample at one step.
        timesteps: The number of steps that a static input is encoded to.
        classes: The class names, on a model from ``snn.load``.
        preprocess: From uint8 images to this model's input, on a model from ``snn.load``.
    """

    def __init__(
        self,
        layers: Mapping[str, nn.Module],
        input_shape: Sequence[int],
        timesteps: int,
        encoder: nn.Module | None = None,
    ) -> None:
        super().__init__()
        check_count("timesteps", timesteps)
        if encoder is not None and not isinstance(encoder, nn.Module):
            raise InputError(f"encoder={encoder!r} is no module: give one such as snn.PoissonEncoder().")
        if isinstance(encoder, Stateful):  # It codes a sequence, as delta coding does, so it runs as the first layer.
            layers, encoder = {"coding": encoder, **layers}, None
        self.input_shape, self.timesteps = tuple(input_shape), timesteps
        self.classes: tuple[str, ...] | None = None
        self.preprocess: Callable[[Tensor], Tensor] | None = None
        self.encoder = DirectEncoder() if encoder is None else encoder
        self._layer_names = tuple(layers)  # A module that someone attaches later is no layer.
        for name, layer in layers.items():
            if hasattr(self, name):
                raise InputError(f"A layer cannot be named {name!r}: the network has an attribute of that name.")
            self.add_module(name, layer)
        if {getattr(layer, "backend", None) for layer in neuron_layers(self).values()} == {"reference"}:
            self.use_reference()

    def use_reference(self) -> None:
        """Run every layer in plain PyTorch from now on, the convolutions too."""
        for module in self.modules():
            if hasattr(module, "backend"):
                module.backend = "reference"  # type: ignore[assignment]

    @property
    def recompute(self) -> bool:
        """Set it to keep only bit-packed spikes for backward, which then computes each synapse's output again."""
        return any(layer.recompute for layer in self.modules() if isinstance(layer, OverTime))

    @recompute.setter
    def recompute(self, value: bool) -> None:
        for layer in self.modules():
            if isinstance(layer, OverTime):
                layer.recompute = value

    @property
    def max_steps(self) -> int | None:
        """The most steps that its norms have values for, or ``None`` when there is no limit."""
        limits = [norm.max_steps for norm in self.modules() if isinstance(norm, Norm) and norm.max_steps is not None]
        return min(limits) if limits else None

    def forward(self, x: Tensor, per_step: bool = False) -> Tensor:
        """Logits ``[B, classes]``, or ``[T, B, classes]`` with ``per_step``, for a static batch or a sequence."""
        layers, static = self._layers(), False
        if self._is_static(x):
            if type(self.encoder) is DirectEncoder and not has_hooks(self.encoder):
                static = True
                while layers and same_at_every_step(layers[0]):
                    x = layers.pop(0)(x[None]).squeeze(0)
            x = self.encoder(x, self.timesteps)
        x = run_layers(layers, x, static)
        steps = self._widen(x)
        return steps if per_step else steps.mean(0)

    def scan(self, x: Tensor, state: State = None) -> tuple[Tensor, State]:
        """Run a piece of a sequence after the steps that gave ``state``: ``[T, B, classes]`` and the next state."""
        if self._is_static(x):
            x = self.encoder(x, self.timesteps)
        layers, states = self._layers(), []
        for layer, before in zip(layers, [None] * len(layers) if state is None else state, strict=True):
            x, after = scan(layer, x, before)
            states.append(after)
        return self._widen(x), tuple(states)

    def _layers(self) -> list[nn.Module]:
        return [getattr(self, name) for name in self._layer_names]

    def _widen(self, x: Tensor) -> Tensor:
        """To the weights' type, so that under autocast the steps are not averaged in the lower precision."""
        for parameter in self.parameters():
            return x.to(torch.promote_types(x.dtype, parameter.dtype))
        return x

    def _is_static(self, x: Tensor) -> bool:
        leading = x.dim() - len(self.input_shape)
        sample = ", ".join(str(size) for size in self.input_shape)
        if leading not in (1, 2) or tuple(x.shape[leading:]) != self.input_shape:
            raise InputError(f"The model expects [B, {sample}] or [T, B, {sample}], but got the shape {list(x.shape)}.")
        if not x.is_floating_point():
            raise InputError(f"The model expects floating-point input, but got {x.dtype}: normalise or convert it.")
        if leading == 2 and (limit := self.max_steps) is not None and len(x) > limit:
            raise InputError(
                f"The model's norms have values for {limit} steps, [{limit}, B, {sample}], but got the shape "
                f"{list(x.shape)}. Use {limit} steps or fewer, or train with tdBN, which serves any number."
            )
        return leading == 1
