"""Fully connected networks, with or without recurrent connections."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import nn

from snn.errors import check_count
from snn.layers.integrator import LeakyIntegrator, check_leak
from snn.layers.norms import BNTT
from snn.layers.over_time import OverTime
from snn.models.blocks import (
    NeuronFactory,
    NormFactory,
    dropped,
    finished,
    network,
    neuron_maker,
    sample_shape,
    scaled,
    synapse,
)
from snn.models.container import Sequential
from snn.models.network import Network
from snn.neurons.lif import LIF
from snn.neurons.recurrent import Recurrent
from snn.registry import register


@register("model", "mlp")
def mlp(
    in_channels: int = 3,
    image_size: int | Sequence[int] = 32,
    num_classes: int = 10,
    timesteps: int = 4,
    width: float = 1.0,
    *,
    hidden: Sequence[int] = (512, 512),
    dropout: float = 0.0,
    neuron: NeuronFactory | Sequence[NeuronFactory] = LIF,
    norm: NormFactory | None = BNTT,
    encoder: nn.Module | None = None,
    init_gain: float | None = None,
    readout_leak: float = 0.0,
    bias: bool | None = None,
    learn_readout_leak: bool | None = None,
    readout_unit_gain: bool | None = None,
) -> Network:
    """A neuron layer of ``width * size`` for each size in ``hidden``, then a linear readout.

    For vectors, give their length as ``in_channels``, and ``image_size=()``. ``learn_readout_leak`` and
    ``readout_unit_gain`` are the options of the readout's ``LeakyIntegrator``. They and ``bias`` are off by default.
    """
    shape = sample_shape(in_channels, image_size)
    next_neuron = neuron_maker(neuron, norm, timesteps, len(hidden))
    connect = partial(_linear, bias, init_gain)
    layers = dense_layers(math.prod(shape), hidden, num_classes, width, connect, next_neuron, dropout)
    layers = with_readout(layers, init_gain, readout_leak, learn_readout_leak, readout_unit_gain)
    return network(layers, shape, timesteps, encoder, f"fc{len(hidden) + 1}")


@register("model", "rsnn")
def rsnn(
    in_channels: int = 3,
    image_size: int | Sequence[int] = 32,
    num_classes: int = 10,
    timesteps: int = 4,
    width: float = 1.0,
    *,
    hidden: Sequence[int] = (128,),
    dropout: float = 0.0,
    neuron: NeuronFactory | Sequence[NeuronFactory] = LIF,
    norm: NormFactory | None = BNTT,
    encoder: nn.Module | None = None,
    init_gain: float | None = None,
    readout_leak: float = 0.9,
    bias: bool | None = None,
    learn_readout_leak: bool | None = None,
    readout_unit_gain: bool | None = None,
) -> Network:
    """``mlp`` with every neuron layer recurrent, and a leaky readout (Cramer et al., 2022)."""
    shape = sample_shape(in_channels, image_size)
    next_neuron = neuron_maker(neuron, norm, timesteps, len(hidden))

    def recurrent(channels: int) -> nn.Module:
        layer = next_neuron(channels)
        return layer if isinstance(layer, Recurrent) else Recurrent(layer, channels)

    connect = partial(_linear, bias, init_gain)
    layers = dense_layers(math.prod(shape), hidden, num_classes, width, connect, recurrent, dropout)
    layers = with_readout(layers, init_gain, readout_leak, learn_readout_leak, readout_unit_gain)
    return network(layers, shape, timesteps, encoder, f"fc{len(hidden) + 1}")


def dense_layers(
    features: int,
    hidden: Sequence[int],
    num_classes: int,
    width: float,
    connect: Callable[[int, int], nn.Module],
    next_neuron: Callable[[int], nn.Module],
    dropout: float,
) -> dict[str, nn.Module]:
    """``connect`` builds a synapse from its numbers of inputs and outputs."""
    check_count("num_classes", num_classes)
    layers: dict[str, nn.Module] = {"flatten": OverTime(nn.Flatten())}
    for index, size in enumerate(hidden, 1):
        check_count("hidden", size)
        before, features = features, scaled(size, width)
        layers[f"fc{index}"] = connect(before, features)
        layers[f"neuron{index}"] = next_neuron(features)
        layers |= dropped(f"dropout{index}", dropout)
    layers[f"fc{len(hidden) + 1}"] = connect(features, num_classes)
    return layers


def with_readout(
    layers: dict[str, nn.Module], init_gain: float | None, leak: float, learn: bool | None, unit_gain: bool | None
) -> dict[str, nn.Module]:
    """``finished``. A learnt leak is as large as the last synapse, and joins it in the readout's module."""
    if not learn:
        return finished(layers, init_gain, leak, bool(unit_gain))
    check_leak("readout_leak", leak, True, bool(unit_gain))
    *_, (name, last) = finished(layers, init_gain, 0).items()
    weights: Any = last[0] if isinstance(last, OverTime) else last
    readout = Sequential(weights)  # A linear layer takes a sequence as it is, and so keeps its keys.
    readout.integrator = LeakyIntegrator(
        leak, channels=weights.out_features, learn_leak=True, unit_gain=bool(unit_gain)
    )
    return layers | {name: readout}


def _linear(bias: bool | None, init_gain: float | None, before: int, features: int) -> nn.Module:
    return synapse(nn.Linear(before, features, bool(bias)), init_gain)
