"""Fully connected networks, with or without recurrent connections."""

import math
from collections.abc import Callable, Sequence

from torch import nn

from snn.errors import check_count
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
) -> Network:
    """A neuron layer of ``width * size`` for each size in ``hidden``, then a linear readout.

    For vectors, give their length as ``in_channels``, and ``image_size=()``.
    """
    shape = sample_shape(in_channels, image_size)
    next_neuron = neuron_maker(neuron, norm, timesteps, len(hidden))
    layers = _layers(math.prod(shape), hidden, num_classes, width, next_neuron, dropout, init_gain)
    return network(finished(layers, init_gain, readout_leak), shape, timesteps, encoder, f"fc{len(hidden) + 1}")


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
) -> Network:
    """``mlp`` with every neuron layer recurrent, and a leaky readout (Cramer et al., 2022)."""
    shape = sample_shape(in_channels, image_size)
    next_neuron = neuron_maker(neuron, norm, timesteps, len(hidden))

    def recurrent(channels: int) -> nn.Module:
        layer = next_neuron(channels)
        return layer if isinstance(layer, Recurrent) else Recurrent(layer, channels)

    layers = _layers(math.prod(shape), hidden, num_classes, width, recurrent, dropout, init_gain)
    return network(finished(layers, init_gain, readout_leak), shape, timesteps, encoder, f"fc{len(hidden) + 1}")


def _layers(
    features: int,
    hidden: Sequence[int],
    num_classes: int,
    width: float,
    next_neuron: Callable[[int], nn.Module],
    dropout: float,
    init_gain: float | None,
) -> dict[str, nn.Module]:
    check_count("num_classes", num_classes)
    layers: dict[str, nn.Module] = {"flatten": OverTime(nn.Flatten())}
    for index, size in enumerate(hidden, 1):
        check_count("hidden", size)
        before, features = features, scaled(size, width)
        layers[f"fc{index}"] = synapse(nn.Linear(before, features, bias=False), init_gain)
        layers[f"neuron{index}"] = next_neuron(features)
        layers |= dropped(f"dropout{index}", dropout)
    layers[f"fc{len(hidden) + 1}"] = synapse(nn.Linear(features, num_classes, bias=False), init_gain)
    return layers
