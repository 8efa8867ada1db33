"""Convolutional networks: the VGGs, the network of the PLIF paper, a shallow one that learns fast, and a U-Net."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from snn.errors import check_choice, check_count
from snn.layers.batch_norms import BNTT, BatchNorm
from snn.layers.over_time import OverTime
from snn.models.blocks import (
    Layers,
    NeuronFactory,
    NormFactory,
    Parts,
    chain,
    dropped,
    image_shape,
    sample_shape,
    scaled,
)
from snn.models.container import Residual
from snn.models.network import Network
from snn.neurons.lif import LIF, PLIF
from snn.registry import register
from snn.surrogate import ArcTan


def _feature_layers(
    parts: Parts, stages: Sequence[Sequence[int]], pool: type[nn.Module], global_pool: bool = False
) -> tuple[Layers, int]:
    """Stages of 3 x 3 convolutions of these channels, each with a pool, and the number of features that they give."""
    before, rows, columns = parts.shape
    layers: Layers = {}
    index = 1
    for number, stage in enumerate(stages, 1):
        for channels in stage:
            layers[f"conv{index}"] = parts.conv(before, channels)
            layers[f"neuron{index}"] = parts.neuron(channels)
            before, index = channels, index + 1
        if global_pool and number == len(stages):
            layers[f"pool{number}"], rows, columns = OverTime(nn.AdaptiveAvgPool2d(1)), 1, 1
        elif min(rows, columns) > 1:  # A small image runs out of pixels to pool.
            layers[f"pool{number}"], rows, columns = OverTime(pool(2)), rows // 2, columns // 2
    return layers | {"flatten": OverTime(nn.Flatten())}, before * rows * columns


@dataclass(frozen=True)
class VGG:
    """One member of the family, as a table of widths. Calling it builds the network."""

    stages: tuple[tuple[int, ...], ...]
    """The channels of each 3 x 3 convolution. A pool ends each stage."""
    hidden: tuple[int, ...]
    global_pool: bool = False

    def __call__(
        self,
        in_channels: int = 3,
        image_size: int | Sequence[int] = 32,
        num_classes: int = 10,
        timesteps: int = 4,
        width: float = 1.0,
        *,
        dropout: float = 0.0,
        neuron: NeuronFactory | Sequence[NeuronFactory] = LIF,
        norm: NormFactory | None = BNTT,
        encoder: nn.Module | None = None,
        init_gain: float | None = None,
        readout_leak: float = 0.0,
    ) -> Network:
        """Build a spiking VGG network: 3 x 3 convolutions with average pooling, then fully connected layers.

        ``vgg9_bntt`` (7 convolutions) and ``vgg11_bntt`` (8) are the networks of the paper on batch normalisation
        through time (BNTT; Kim and Panda, 2021). ``vgg16`` (13) is that of Simonyan and Zisserman (2015). A norm and a
        layer of neurons follow each synapse but the last, which is the readout. No synapse has a bias.

        Args:
            in_channels: The number of input channels C.
            image_size: The side of a square image, or ``(H, W)``.
            num_classes: The number of outputs.
            timesteps: The number of time steps T.
            width: A factor on the number of channels in every hidden layer.
            dropout: The probability of ``snn.Dropout`` after each hidden fully connected layer.
            neuron: A class or a ``functools.partial`` that builds each layer of neurons as ``neuron(norm=...)``. It
                also gets ``features`` and ``timesteps`` if it has no default for them. A list gives one for each layer.
            norm: A class that builds each norm as ``norm(channels, timesteps)``, or ``None`` for no normalisation.
            encoder: The input encoder, such as ``snn.PoissonEncoder()``. The default is ``snn.DirectEncoder``.
            init_gain: The gain of the Xavier-uniform initialisation. The default is 1, and 2 for a synapse that feeds
                spiking neurons with no norm.
            readout_leak: Above 0, the outputs pass through an ``snn.LeakyIntegrator`` with this decay per step.

        Shape:
            The model maps images ``[B, C, H, W]``, or frames ``[T, B, C, H, W]``, to logits ``[B, num_classes]``.

        Example:
            ```python
            model = snn.models.vgg9_bntt(in_channels=1, image_size=28, width=0.125, neuron=snn.PLIF)
            logits = model(torch.randn(2, 1, 28, 28))  # [2, 10]
            ```
        """
        shape = image_shape(in_channels, image_size)
        parts = Parts(shape, num_classes, timesteps, neuron, norm, encoder, init_gain, readout_leak)
        stages = [[scaled(size, width) for size in stage] for stage in self.stages]
        layers, features = _feature_layers(parts, stages, nn.AvgPool2d, self.global_pool)
        for number, size in enumerate(self.hidden, 1):
            before, features = features, scaled(size, width)
            layers[f"fc{number}"] = parts.linear(before, features)
            layers[f"neuron{sum(map(len, stages)) + number}"] = parts.neuron(features)
            layers |= dropped(f"dropout{number}", dropout)
        readout = f"fc{len(self.hidden) + 1}"
        layers[readout] = parts.linear(features, num_classes)
        return parts.network(layers, readout)


vgg9_bntt = register("model", "vgg9_bntt")(VGG(((64, 64), (128, 128), (256, 256, 256)), hidden=(1024,)))
vgg11_bntt = register("model", "vgg11_bntt")(
    VGG(((64,), (128,), (256, 256), (512, 512), (512, 512)), hidden=(4096,), global_pool=True)
)
vgg16 = register("model", "vgg16")(
    VGG(((64, 64), (128, 128), (256, 256, 256), (512, 512, 512), (512, 512, 512)), hidden=(4096, 4096))
)

VOTERS = 10
"""The output neurons of each class."""

Votes = Literal["sum", "mean"]

_PLIF = partial(PLIF, learn_threshold=False, surrogate=ArcTan())


class _Vote(nn.Module):
    """The paper takes the mean, for a squared error. Cross-entropy learns badly from scores that end at 1."""

    def __init__(self, votes: Votes) -> None:
        super().__init__()
        check_choice("votes", votes, get_args(Votes))
        self.divisor = VOTERS if votes == "mean" else 1

    def forward(self, spikes: Tensor) -> Tensor:
        return spikes.unflatten(-1, (-1, VOTERS)).sum(-1) / self.divisor


@register("model", "plif_net")
def plif_net(
    in_channels: int = 3,
    image_size: int | Sequence[int] = 32,
    num_classes: int = 10,
    timesteps: int = 4,
    width: float = 1.0,
    *,
    channels: int = 256,
    stages: Sequence[int] = (3, 3),
    hidden: int = 2048,
    votes: Votes = "sum",
    dropout: float = 0.5,
    neuron: NeuronFactory | Sequence[NeuronFactory] = _PLIF,
    norm: NormFactory | None = BatchNorm,
    encoder: nn.Module | None = None,
    init_gain: float | None = None,
    readout_leak: float = 0.0,
) -> Network:
    """Build the convolutional network of the paper on parametric leaky integrate-and-fire (PLIF) neurons.

    Stages of 3 x 3 convolutions, each with a max pool, lead to two fully connected layers of neurons, of which the
    last has 10 voting neurons for each class. The default sizes, neuron and norm are those of Fang et al. (2021) for
    CIFAR-10, whose network also has ``votes="mean"``. The other arguments are those of ``vgg9_bntt``.

    Args:
        channels: The channels of every convolution, which ``width`` multiplies.
        stages: The number of convolutions before each max pool.
        hidden: The neurons of the hidden fully connected layer, which ``width`` multiplies.
        votes: Whether a class's score is the ``sum`` or the ``mean`` of its neurons' spikes. Cross-entropy learns badly
            from the mean, which is at most 1.
        dropout: The probability of ``snn.Dropout`` before each fully connected layer.
        init_gain: As in ``vgg9_bntt``, but the default for the fully connected layers, which have no norm, is 2 with
            PLIF neurons and otherwise 0.5.

    Shape:
        The model maps images ``[B, C, H, W]``, or frames ``[T, B, C, H, W]``, to scores ``[B, num_classes]``.

    Example:
        ```python
        model = snn.models.plif_net(image_size=16, width=0.0625)
        scores = model(torch.randn(2, 3, 16, 16))  # [2, 10]
        ```
    """
    check_count("channels", channels)
    check_count("hidden", hidden)
    for count in stages:
        check_count("stages", count)
    shape = image_shape(in_channels, image_size)
    channels, hidden = scaled(channels, width), scaled(hidden, width)
    parts = Parts(shape, num_classes, timesteps, neuron, norm, encoder, init_gain, readout_leak)
    layers, before = _feature_layers(parts, [[channels] * count for count in stages], nn.MaxPool2d)
    parts.strengthen(layers)
    # Max pools and dropout make the linear layers' input large, and they have no norm to undo that. A PLIF halves
    # its input and fires less, and would leave them silent.
    usual = 2.0 if any(isinstance(layer, PLIF) for layer in layers.values()) else 0.5
    parts.init_gain = usual if init_gain is None else init_gain
    for number, size in enumerate((hidden, VOTERS * num_classes), 1):
        layers |= dropped(f"dropout{number}", dropout)
        layers[f"fc{number}"] = parts.linear(before, size)
        layers[f"neuron{sum(stages) + number}"] = parts.neuron(size, normalized=False)
        before = size
    layers["vote"] = OverTime(_Vote(votes))
    return parts.network(layers, "fc2")


STEM, STAGES = 32, (64, 256, 256)


@register("model", "fast_cnn")
def fast_cnn(
    in_channels: int = 3,
    image_size: int | Sequence[int] = 32,
    num_classes: int = 10,
    timesteps: int = 4,
    width: float = 1.0,
    *,
    neuron: NeuronFactory | Sequence[NeuronFactory] = LIF,
    norm: NormFactory | None = BNTT,
    encoder: nn.Module | None = None,
    init_gain: float | None = None,
    readout_leak: float = 0.0,
) -> Network:
    """Seven convolutions that learn in few epochs, for small images ``[B, C, H, W]`` of any height and width.

    With C a 3 x 3 convolution, P a 2 x 2 max pool, and N a norm and its neurons, a stem computes ``N(C x)``, and each
    of three stages ``N(C N(P C x))``. A global average pool and a linear readout follow. The pools take input
    currents, so every convolution but the first gets spikes, and the neurons run on a quarter of the pixels.

    The stages, and filters that start as the identity, are those of Jordan (2024). That network whitens its input
    with a fixed layer and ends in a max pool, where this one learns its stem and averages.

    Args:
        width: Multiplies every layer's channels: 32 in the stem, then 64, 256 and 256.

    Example:
        ```python
        model = snn.models.fast_cnn(width=0.125, timesteps=1, neuron=snn.ILIF)
        logits = model(torch.randn(8, 3, 32, 32))  # [8, 10]
        ```
    """
    shape = image_shape(in_channels, image_size)
    parts = Parts(shape, num_classes, timesteps, neuron, norm, encoder, init_gain, readout_leak)
    channels = scaled(STEM, width)
    layers = {"conv1": parts.conv(in_channels, channels), "neuron1": parts.neuron(channels)}
    for stage, size in enumerate(STAGES, 1):
        before, channels = channels, scaled(size, width)
        layers[f"conv{2 * stage}"] = _passing_on(parts, before, channels)
        layers[f"pool{stage}"] = OverTime(nn.MaxPool2d(2, ceil_mode=True))  # An odd side keeps its last pixel.
        layers[f"neuron{2 * stage}"] = parts.neuron(channels)
        layers[f"conv{2 * stage + 1}"] = _passing_on(parts, channels, channels)
        layers[f"neuron{2 * stage + 1}"] = parts.neuron(channels)
    return parts.classifier(layers, channels, any_image_size=True)


@torch.no_grad()
def _passing_on(parts: Parts, before: int, channels: int) -> OverTime:
    """A convolution whose first filters each start as a copy of one input channel."""
    layer = parts.conv(before, channels)
    (weight,) = layer.parameters()
    nn.init.dirac_(weight[:before]).mul_(parts.init_gain or 1)
    return layer


@register("model", "unet")
def unet(
    in_channels: int = 3,
    image_size: int | Sequence[int] = 32,
    num_classes: int = 10,
    timesteps: int = 4,
    width: float = 1.0,
    *,
    depth: int = 3,
    output_size: tuple[int, int] | None = None,
    neuron: NeuronFactory | Sequence[NeuronFactory] = LIF,
    norm: NormFactory | None = BNTT,
    encoder: nn.Module | None = None,
    init_gain: float | None = None,
    readout_leak: float = 0.0,
) -> Network:
    """Build a small spiking U-Net, which gives a map for each output: for segmentation and image-to-image regression.

    From 16 channels, each level halves the image and doubles the channels with a strided convolution. On the way up,
    a level's spikes are added to those that skipped it. The other arguments are those of ``vgg9_bntt``.

    Args:
        depth: The number of levels.
        output_size: The maps' ``(H, W)``, if that is not the image's.

    Shape:
        The model maps images ``[B, C, H, W]``, or frames ``[T, B, C, H, W]``, to ``[B, num_classes, H, W]``.

    Example:
        ```python
        model = snn.models.unet(in_channels=1, image_size=28, num_classes=3, width=0.5)
        logits = model(torch.randn(2, 1, 28, 28))  # [2, 3, 28, 28]
        ```
    """
    check_count("depth", depth)
    shape = image_shape(in_channels, image_size)
    parts = Parts(shape, num_classes, timesteps, neuron, norm, encoder, init_gain, readout_leak)

    def level(channels: int, size: tuple[int, ...], left: int) -> Residual:
        layers = {"conv1": parts.conv(channels, 2 * channels, stride=2), "neuron1": parts.neuron(2 * channels)}
        if left > 1:
            layers["level"] = level(2 * channels, tuple(-(-side // 2) for side in size), left - 1)
        layers |= {"conv2": parts.conv(2 * channels, channels), "neuron2": parts.neuron(channels)}
        return Residual(chain(**layers, up=OverTime(nn.Upsample(size))), chain())

    first = scaled(16, width)
    layers = {"conv1": parts.conv(in_channels, first), "neuron1": parts.neuron(first)}
    layers["level"] = level(first, shape[1:], depth)
    if output_size is not None:
        layers["resize"] = OverTime(nn.Upsample(sample_shape(1, output_size)[1:]))
    layers |= {"conv2": parts.conv(first, first), "neuron2": parts.neuron(first)}
    return parts.network(layers | {"head": parts.conv(first, num_classes, bias=True)}, "head")
