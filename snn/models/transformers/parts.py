"""The layers that the three transformers share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from snn.errors import InputError, check_count, check_positive
from snn.layers.norms import Norm
from snn.layers.over_time import OverTime
from snn.models.blocks import NormFactory, chain, convolution, scaled
from snn.models.container import Sequential
from snn.models.residual import Residual
from snn.models.transformers.attention import SelfAttention
from snn.neurons.families.lif_variants import PLIF
from snn.neurons.threshold import ThresholdNeuron
from snn.surrogate import Sigmoid

PAPER_NEURON = partial(
    PLIF, learn_leak=False, learn_threshold=False, surrogate=Sigmoid(4.0), relative=False, inclusive=True
)
"""That of all three papers: ``h = u + (x - u) / 2``, which fires at ``h >= 1`` and is reset to 0."""

Layers = dict[str, nn.Module]


@dataclass(frozen=True)
class Parts:
    """Builds a transformer's layers. Neurons must be asked for in the order in which the network holds them."""

    next_neuron: Callable[..., nn.Module]
    make_norm: NormFactory | None
    timesteps: int
    init_gain: float | None

    def conv(self, before: int, channels: int, kernel: int = 1, stride: int = 1, bias: bool = False) -> nn.Module:
        return convolution(before, channels, self.init_gain, kernel, stride, bias)

    def norm(self, channels: int) -> nn.Module:
        """One that no neuron follows directly."""
        return (self.make_norm or Norm)(channels, self.timesteps)

    def unit(self, before: int, channels: int, kernel: int = 1, stride: int = 1, bias: bool = False) -> Sequential:
        """A convolution, a norm and a neuron."""
        return chain(conv=self.conv(before, channels, kernel, stride, bias), neuron=self.next_neuron(channels))

    def attention_neuron(self, channels: int) -> nn.Module:
        """It has no norm, and half the threshold of the others."""
        neuron = self.next_neuron(channels, normalized=False)
        with torch.no_grad():
            for layer in neuron.modules():
                if isinstance(layer, ThresholdNeuron):
                    layer.threshold.mul_(0.5)
        return neuron

    def self_attention(self, channels: int, heads: int, scale: float, bias: bool) -> Residual:
        check_positive("attention_scale", scale)
        q, k, v = (self.unit(channels, channels, bias=bias) for _ in range(3))
        neuron = self.attention_neuron(channels)
        return added(SelfAttention(q, k, v, neuron, self.unit(channels, channels, bias=True), heads, scale))

    def mlp(self, channels: int, ratio: float) -> Residual:
        hidden = hidden_channels(channels, ratio)
        branch = chain(
            conv1=self.conv(channels, hidden, bias=True),
            neuron1=self.next_neuron(hidden),
            conv2=self.conv(hidden, channels, bias=True),
            neuron2=self.next_neuron(channels),
        )
        return added(branch)

    def stem(self, before: int, channels: int, patch_size: int, ends_in_spikes: bool) -> Layers:
        """Four 3 x 3 convolutions that double the channels. A pool follows as many of the last as make a patch."""
        if patch_size not in (1, 2, 4, 8, 16):
            raise InputError(f"patch_size={patch_size!r} is not what up to four pools make: give 1, 2, 4, 8 or 16.")
        layers: Layers = {}
        for index, share in enumerate((8, 4, 2, 1), 1):
            after = max(1, channels // share)
            layers[f"conv{index}"], before = self.conv(before, after, 3), after
            if share > 1 or ends_in_spikes:
                layers[f"neuron{index}"] = self.next_neuron(after)
            else:
                layers[f"norm{index}"] = self.norm(after)
            if share < patch_size:
                layers[f"pool{index}"] = max_pool()
        return layers


def added(branch: nn.Module) -> Residual:
    """``x + branch(x)``."""
    return Residual(branch, Sequential())


def max_pool() -> OverTime:
    """It halves each side, rounding up as a convolution of stride 2 does."""
    return OverTime(nn.MaxPool2d(3, 2, padding=1))


def hidden_channels(channels: int, ratio: float) -> int:
    check_positive("mlp_ratio", ratio)
    return scaled(channels, ratio)


def head_count(heads: int | None, channels: int, usual: int) -> int:
    """By default the ``usual`` number, or the next lower one that divides the channels."""
    if heads is None:
        return max(count for count in range(1, usual + 1) if channels % count == 0)
    check_count("heads", heads)
    if channels % heads:
        fitting = ", ".join(str(count) for count in range(1, min(channels, 32) + 1) if channels % count == 0)
        raise InputError(f"heads={heads} does not divide attention's {channels} channels. These do: {fitting}.")
    return heads
