"""The spiking ResNets, which differ in what their shortcuts carry."""

from collections.abc import Sequence
from functools import partial
from typing import Literal, get_args

import torch
from torch import nn

from snn.errors import check_choice, check_count
from snn.layers.batch_norms import BatchNorm, TdBN
from snn.layers.over_time import OverTime
from snn.models.blocks import (
    Layers,
    NeuronFactory,
    NormFactory,
    Parts,
    chain,
    global_pool,
    image_shape,
    not_for_plain_lif,
    scaled,
)
from snn.models.container import Residual
from snn.models.network import Network
from snn.neurons.lif import IF, LIF
from snn.registry import register
from snn.surrogate import ArcTan, Rectangle

Stem = Literal["auto", "small", "imagenet"]
BLOCKS_18 = (64, 64, 128, 128, 256, 256, 512, 512)
LARGEST_SMALL_IMAGE = 64

_IF = partial(IF, reset="hard", learn_threshold=False, surrogate=ArcTan())
_LIF = partial(LIF, leak=0.25, reset="hard", learn_threshold=False, surrogate=Rectangle(2.0))
"""That of both papers with tdBN, in units of their threshold of 0.5."""


@register("model", "sew_resnet18")
def sew_resnet18(
    in_channels: int = 3,
    image_size: int | Sequence[int] = 32,
    num_classes: int = 10,
    timesteps: int = 4,
    width: float = 1.0,
    *,
    stem: Stem = "auto",
    neuron: NeuronFactory | Sequence[NeuronFactory] = _IF,
    norm: NormFactory | None = BatchNorm,
    encoder: nn.Module | None = None,
    init_gain: float | None = None,
    readout_leak: float = 0.0,
) -> Network:
    """Build the spike-element-wise (SEW) ResNet-18 of Fang et al. (2021), whose residual connections add spikes.

    With C a 3 x 3 convolution and its norm, and N a layer of neurons, each of eight blocks computes
    ``N(C N(C x)) + x``. The default neuron and norm are the paper's. The other arguments are those of ``vgg9_bntt``.

    Args:
        stem: ``imagenet`` is the paper's 7 x 7 stem, which reduces each side to a quarter, and ``small`` is one
            3 x 3 convolution. ``auto`` takes ``imagenet`` if both sides are over 64 pixels.

    Shape:
        The model maps images ``[B, C, H, W]``, or frames ``[T, B, C, H, W]``, to logits ``[B, num_classes]``.

    Example:
        ```python
        model = snn.models.sew_resnet18(image_size=16, width=0.125)
        logits = model(torch.randn(2, 3, 16, 16))  # [2, 10]
        ```
    """
    shape = image_shape(in_channels, image_size)
    parts = Parts(shape, num_classes, timesteps, neuron, norm, encoder, init_gain, readout_leak)
    return _resnet18(parts, width, stem, sew=True)


@register("model", "ms_resnet18")
def ms_resnet18(
    in_channels: int = 3,
    image_size: int | Sequence[int] = 32,
    num_classes: int = 10,
    timesteps: int = 4,
    width: float = 1.0,
    *,
    stem: Stem = "auto",
    neuron: NeuronFactory | Sequence[NeuronFactory] = _LIF,
    norm: NormFactory | None = TdBN,
    encoder: nn.Module | None = None,
    init_gain: float | None = None,
    readout_leak: float = 0.0,
) -> Network:
    """Build the membrane-shortcut (MS) ResNet-18 of Hu et al. (2021), whose residual connections add input currents.

    In the notation of ``sew_resnet18``, whose arguments it has, each of eight blocks computes ``C N(C N(x)) + x``.
    The default neuron and norm are the paper's.

    Shape:
        The model maps images ``[B, C, H, W]``, or frames ``[T, B, C, H, W]``, to logits ``[B, num_classes]``.

    Example:
        ```python
        model = snn.models.ms_resnet18(image_size=16, width=0.125)
        logits = model(torch.randn(2, 3, 16, 16))  # [2, 10]
        ```
    """
    shape = image_shape(in_channels, image_size)
    parts = Parts(shape, num_classes, timesteps, neuron, norm, encoder, init_gain, readout_leak)
    model = _resnet18(parts, width, stem, sew=False)
    return not_for_plain_lif(model) if neuron is _LIF else model


def _resnet18(parts: Parts, width: float, stem: Stem, *, sew: bool) -> Network:
    check_choice("stem", stem, get_args(Stem))
    large = stem == "imagenet" or (stem == "auto" and min(parts.shape[1:]) > LARGEST_SMALL_IMAGE)
    strides = [2 if large and not sew else 1, 1, 2, 1, 2, 1, 2, 1]

    def block(before: int, channels: int, stride: int) -> Residual:
        branch = {} if sew else {"neuron0": parts.neuron(before, normalized=False)}
        branch |= parts.pair(before, channels, channels, sew, stride=stride)
        if isinstance(scale := getattr(branch.get("norm2"), "weight", None), nn.Parameter):
            nn.init.zeros_(scale)  # MS-ResNet's blocks start as the identity.
        if stride == 1:
            return Residual(chain(**branch), chain())
        projection = parts.conv(before, channels, 1, stride)
        return Residual(chain(**branch), chain(conv=projection, **parts.end("", channels, sew)))

    channels = scaled(BLOCKS_18[0], width)
    first = parts.conv(parts.shape[0], channels, *((7, 2) if large else (3, 1)))
    layers: Layers = {"conv1": first, **parts.end(1, channels, sew)}
    if large and sew:
        layers["pool1"] = OverTime(nn.MaxPool2d(3, 2, padding=1))
    for index, (size, stride) in enumerate(zip(BLOCKS_18, strides, strict=True), 1):
        before, channels = channels, scaled(size, width)
        layers[f"block{index}"] = block(before, channels, stride)
    if not sew:
        layers["neuron"] = parts.neuron(channels, normalized=False)
    return parts.classifier(layers, channels)


BLOCKS_19 = ((128, 1), (128, 1), (128, 1), (256, 2), (256, 1), (256, 1), (512, 2), (512, 1))
"""The channels and the stride of each."""
HIDDEN_19 = 256


@register("model", "resnet19")
def resnet19(
    in_channels: int = 3,
    image_size: int | Sequence[int] = 32,
    num_classes: int = 10,
    timesteps: int = 4,
    width: float = 1.0,
    *,
    stem_channels: int = 128,
    neuron: NeuronFactory | Sequence[NeuronFactory] = _LIF,
    norm: NormFactory | None = TdBN,
    encoder: nn.Module | None = None,
    init_gain: float | None = None,
    readout_leak: float = 0.0,
) -> Network:
    """Build the spiking ResNet-19 of Zheng et al. (2021), with threshold-dependent batch normalisation (tdBN).

    With C a 3 x 3 convolution and its norm, and N a layer of neurons, each of the eight blocks computes
    ``N(C N(C x) + x)``. Where the shape changes, the shortcut has a 1 x 1 convolution and a norm. Two linear layers
    follow a global average pool. The other arguments are those of ``vgg9_bntt``.

    Args:
        width: A factor on the number of channels in every hidden layer.
        stem_channels: The channels of the first convolution at a ``width`` of 1.

    Shape:
        The model maps small images ``[B, C, H, W]`` of any height and width to logits ``[B, num_classes]``.

    Example:
        ```python
        model = snn.models.resnet19(width=0.125)
        logits = model(torch.randn(2, 3, 16, 16))  # [2, 10]
        ```
    """
    check_count("stem_channels", stem_channels)
    shape = image_shape(in_channels, image_size)
    parts = Parts(shape, num_classes, timesteps, neuron, norm, encoder, init_gain, readout_leak)
    channels, hidden = scaled(stem_channels, width), scaled(HIDDEN_19, width)
    layers = {"conv0": parts.conv(in_channels, channels), "neuron0": parts.neuron(channels)}
    for index, (size, stride) in enumerate(BLOCKS_19, 1):
        before, channels = channels, scaled(size, width)
        branch, shortcut = chain(**parts.pair(before, channels, channels, spikes=False, stride=stride)), chain()
        if stride > 1 or before != channels:
            shortcut = chain(conv=parts.conv(before, channels, 1, stride), norm=parts.norm(channels))
        layers[f"block{index}"] = Residual(branch, shortcut)
        layers[f"neuron{index}"] = parts.neuron(channels, normalized=False)
    layers |= {"pool": global_pool(), "fc1": _centred(parts.linear(channels, hidden, bias=True))}
    layers[f"neuron{len(BLOCKS_19) + 1}"] = parts.neuron(hidden, normalized=False)
    layers["fc2"] = parts.linear(hidden, num_classes, bias=True)
    model = parts.network(layers, "fc2", any_image_size=True)
    return not_for_plain_lif(model) if neuron is _LIF else model


@torch.no_grad()
def _centred(hidden: OverTime) -> OverTime:
    """Start the neurons that follow at half the usual threshold, whatever the mean rate of the pooled spikes.

    They have no norm, and that mean outweighs what differs between images: most would never get a gradient.
    """
    weight, bias = hidden[0].parameters()
    if weight.shape[1] > 1:
        weight.sub_(weight.mean(1, keepdim=True))
    bias.fill_(0.5)
    return hidden
