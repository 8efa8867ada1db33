"""What the model families are built from."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from snn.errors import InputError, check_count, check_positive
from snn.layers.integrator import LeakyIntegrator, check_leak
from snn.layers.norms import Norm
from snn.layers.over_time import Dropout, OverTime, check_dropout
from snn.layers.synapses import DelayedLinear, Synapse
from snn.models.container import Sequential
from snn.models.network import Network
from snn.neurons.base import Activation, neuron_layers

NeuronFactory = Callable[..., nn.Module]
"""Called as ``neuron(norm=norm)``. It also gets ``features`` and ``timesteps`` if it has no default for them."""

NormFactory = Callable[[int, int], nn.Module]
"""Called as ``norm(channels, timesteps)``."""

Layers = dict[str, nn.Module]


class Parts:
    """Builds one model's layers. Its ``count`` neurons must be asked for in the order in which it holds them."""

    def __init__(
        self,
        count: int,
        neuron: NeuronFactory | Sequence[NeuronFactory],
        norm: NormFactory | None,
        timesteps: int,
        init_gain: float | None,
    ) -> None:
        check_count("timesteps", timesteps)
        self._neurons = list(neuron) if isinstance(neuron, Sequence) else [neuron] * count
        self._norm, self.timesteps, self.init_gain = Norm if norm is None else norm, timesteps, init_gain
        if len(self._neurons) != count:
            raise InputError(f"neuron has {len(self._neurons)} entries, but the model has {count} neuron layers.")
        for name, factory in (("norm", self._norm), *(("neuron", factory) for factory in self._neurons)):
            if isinstance(factory, nn.Module) or not callable(factory):
                raise InputError(
                    f"{name} must build a module for each layer: give a class, or a functools.partial of one."
                )

    def neuron(self, channels: int, normalized: bool = True) -> nn.Module:
        factory, sizes = self._neurons.pop(0), {"features": channels, "timesteps": self.timesteps}
        required = {p.name for p in inspect.signature(factory).parameters.values() if p.default is p.empty}
        sizes = {name: size for name, size in sizes.items() if name in required}
        return factory(norm=self.norm(channels) if normalized else Norm(channels), **sizes)

    def norm(self, channels: int) -> nn.Module:
        return self._norm(channels, self.timesteps)

    def conv(self, before: int, channels: int, kernel: int = 3, stride: int = 1, bias: bool = False) -> OverTime:
        return OverTime(self.with_gain(nn.Conv2d(before, channels, kernel, stride, padding=kernel // 2, bias=bias)))

    def linear(self, before: int, features: int, bias: bool = False) -> OverTime:
        return OverTime(self.with_gain(nn.Linear(before, features, bias)))

    def with_gain(self, layer: nn.Conv2d | nn.Linear | DelayedLinear) -> nn.Module:
        """``layer`` with Xavier-uniform weights."""
        gain = 1.0 if self.init_gain is None else self.init_gain
        check_positive("init_gain", gain)
        nn.init.xavier_uniform_(layer.weight, gain)
        return layer

    def finished(self, layers: Layers, readout_leak: float = 0, unit_gain: bool = False) -> Layers:
        """``layers`` with their default gains, and a leaky integrator for the scores unless it would keep nothing."""
        check_leak("readout_leak", readout_leak, False, unit_gain)
        if self.init_gain is None:
            _strengthen_where_no_norm_follows(nn.Sequential(*layers.values()))
        return layers | ({"integrator": LeakyIntegrator(readout_leak, unit_gain=unit_gain)} if readout_leak else {})


def sample_shape(in_channels: int, image_size: int | Sequence[int]) -> tuple[int, ...]:
    check_count("in_channels", in_channels)
    sides = tuple(image_size) if isinstance(image_size, Sequence) else (image_size, image_size)
    for side in sides:
        check_count("image_size", side)
    return in_channels, *sides


def image_shape(in_channels: int, image_size: int | Sequence[int]) -> tuple[int, int, int]:
    shape = sample_shape(in_channels, image_size)
    if len(shape) != 3:
        raise InputError(
            f"image_size={image_size!r} is neither one side nor (height, width). A convolutional model needs images, "
            f"but the input has the shape {list(shape)}: for that, give model=mlp or model=rsnn."
        )
    return shape[0], shape[1], shape[2]


def scaled(channels: int, width: float) -> int:
    check_positive("width", width)
    return max(1, round(channels * width))


def global_pool() -> OverTime:
    """From ``[T, B, C, H, W]`` to each channel's mean."""
    return OverTime(nn.AdaptiveAvgPool2d(1), nn.Flatten())


def chain(**layers: nn.Module) -> Sequential:
    return Sequential(OrderedDict(layers))


def dropped(name: str, dropout: float) -> Layers:
    """A dropout layer, unless it would drop nothing."""
    check_dropout("dropout", dropout)
    return {name: Dropout(dropout)} if dropout else {}


def network(
    layers: Layers, shape: Sequence[int], timesteps: int, encoder: nn.Module | None, readout: str, **facts: Any
) -> Network:
    """``facts`` are further keywords of ``Network``."""
    model = Network(layers, shape, timesteps, encoder, readout_name=readout, **facts)
    model._any_layout = True  # Activations then stay channels-last throughout, whichever the neuron.
    return model


@torch.no_grad()
def _strengthen_where_no_norm_follows(layers: nn.Module) -> None:
    """At a gain of 1 the spikes die out within a few such layers, and then no gradient passes."""
    spiking = [layer for layer in neuron_layers(layers).values() if not isinstance(layer, Activation)]
    before: Synapse | None = None
    for module in layers.modules():
        if isinstance(module, OverTime) and isinstance(module[0], Synapse):  # Not a neuron's own feedback.
            before = module[0]
        elif isinstance(module, DelayedLinear):
            before = module
        elif module in spiking:
            if before is not None and type(module.norm) is Norm:
                before.weight.mul_(2)
            before = None
        elif isinstance(module, Norm) and type(module) is not Norm:
            before = None
