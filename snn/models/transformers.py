"""Spiking transformers. Their tokens are the pixels of a feature map, so no weight depends on the image's size."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import nn

from snn.errors import InputError, check_count, check_positive
from snn.layers.batch_norms import BatchNorm
from snn.layers.over_time import OverTime
from snn.models.attention import SelfAttention, SpikeDrivenAttention, TokenAttention
from snn.models.blocks import Layers, NeuronFactory, NormFactory, Parts, chain, global_pool, image_shape, scaled
from snn.models.container import Residual
from snn.models.network import Network
from snn.neurons.base import ThresholdNeuron
from snn.neurons.lif import PLIF
from snn.registry import register
from snn.surrogate import Sigmoid

PAPER_NEURON = partial(
    PLIF, learn_leak=False, learn_threshold=False, surrogate=Sigmoid(4.0), relative=False, inclusive=True
)
"""That of all three papers: ``h = u + (x - u) / 2``, which fires at ``h >= 1`` and is reset to 0."""

SPIKFORMER_CHANNELS = 384


class _Parts(Parts):
    """With those that the transformers share."""

    def unit(self, before: int, channels: int, kernel: int = 1, stride: int = 1, bias: bool = False) -> nn.Module:
        """A convolution, a norm and a neuron."""
        return chain(conv=self.conv(before, channels, kernel, stride, bias), neuron=self.neuron(channels))

    def attention_neuron(self, channels: int) -> nn.Module:
        """It has no norm, and half the threshold of the others."""
        neuron = self.neuron(channels, normalized=False)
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

    def mlp(self, channels: int, ratio: float, spikes: bool = True) -> Residual:
        """It takes and gives ``spikes``, or else currents."""
        check_positive("mlp_ratio", ratio)
        first = {} if spikes else {"neuron0": self.neuron(channels, normalized=False)}
        return added(chain(**first, **self.pair(channels, scaled(channels, ratio), channels, spikes, 1, bias=True)))

    def stem(self, before: int, channels: int, patch_size: int, ends_in_spikes: bool) -> Layers:
        """Four 3 x 3 convolutions that double the channels. A pool follows as many of the last as make a patch."""
        if patch_size not in (1, 2, 4, 8, 16):
            raise InputError(
                f"patch_size={patch_size!r} is not what up to four pools make: give 1, 2, 4, 8 or 16.", key="patch_size"
            )
        layers: Layers = {}
        for index, share in enumerate((8, 4, 2, 1), 1):
            after = max(1, channels // share)
            layers[f"conv{index}"], before = self.conv(before, after), after
            layers |= self.end(index, after, spikes=share > 1 or ends_in_spikes)
            if share < patch_size:
                layers[f"pool{index}"] = max_pool()
        return layers


def added(branch: nn.Module) -> Residual:
    """``x + branch(x)``."""
    return Residual(branch, chain())


def max_pool() -> OverTime:
    """It halves each side, rounding up as a convolution of stride 2 does."""
    return OverTime(nn.MaxPool2d(3, 2, padding=1))


def head_count(heads: int | None, channels: int, usual: int) -> int:
    """By default the ``usual`` number, or the next lower one that divides the channels."""
    if heads is None:
        return max(count for count in range(1, usual + 1) if channels % count == 0)
    check_count("heads", heads)
    if channels % heads:
        fitting = ", ".join(str(count) for count in range(1, min(channels, 32) + 1) if channels % count == 0)
        raise InputError(
            f"heads={heads} does not divide attention's {channels} channels. These do: {fitting}.", key="heads"
        )
    return heads


@register("model", "spikformer")
def spikformer(
    in_channels: int = 3,
    image_size: int | Sequence[int] = 32,
    num_classes: int = 10,
    timesteps: int = 4,
    width: float = 1.0,
    *,
    depth: int = 4,
    heads: int | None = None,
    mlp_ratio: float = 4.0,
    patch_size: int = 4,
    attention_scale: float = 0.125,
    neuron: NeuronFactory | Sequence[NeuronFactory] = PAPER_NEURON,
    norm: NormFactory | None = BatchNorm,
    encoder: nn.Module | None = None,
    init_gain: float | None = None,
    readout_leak: float = 0.0,
) -> Network:
    """Build Spikformer (Zhou et al., 2023), a vision transformer with spiking self-attention and no softmax.

    The default is the paper's Spikformer-4-384. With C a 1 x 1 convolution and its norm, N a layer of neurons and N½
    one with half the threshold, each block computes

    ```
    q, k, v = N(C x), N(C x), N(C x)
    x = x + N(C N½(attention_scale · q kᵀ v))    for each head and time step
    x = x + N(C N(C x))
    ```

    The other arguments are those of ``vgg9_bntt``.

    Args:
        width: A factor on the embedding dimension of 384 channels.
        depth: The number of blocks.
        heads: The number of attention heads. The default is 12, or the next lower number that divides the channels.
        mlp_ratio: The hidden channels of each block's multi-layer perceptron (MLP), over the embedding dimension.
        patch_size: The side of a token's patch in pixels: 1, 2, 4, 8 or 16.
        attention_scale: The factor on ``q kᵀ v``. As in the authors' code, it does not depend on the size of a head.
        neuron: The default is the paper's leaky integrate-and-fire neuron, ``h = u + (x - u) / 2``, which fires at
            ``h >= 1`` and is reset to 0.

    Shape:
        The model maps images ``[B, C, H, W]`` of any height and width to logits ``[B, num_classes]``.

    Example:
        ```python
        model = snn.models.spikformer(width=0.125, depth=1)
        logits = model(torch.randn(2, 3, 16, 16))  # [2, 10]
        ```
    """
    check_count("depth", depth)
    shape, channels = image_shape(in_channels, image_size), scaled(SPIKFORMER_CHANNELS, width)
    heads = head_count(heads, channels, 12)
    parts = _Parts(shape, num_classes, timesteps, neuron, norm, encoder, init_gain, readout_leak)
    layers = parts.stem(in_channels, channels, patch_size, ends_in_spikes=True)
    layers["position"] = added(parts.unit(channels, channels, 3))
    for index in range(1, depth + 1):
        layers[f"attention{index}"] = parts.self_attention(channels, heads, attention_scale, bias=True)
        layers[f"mlp{index}"] = parts.mlp(channels, mlp_ratio)
    return parts.classifier(layers, channels, any_image_size=True, skips_weight_decay=("position",))


@register("model", "qkformer")
def qkformer(
    in_channels: int = 3,
    image_size: int | Sequence[int] = 32,
    num_classes: int = 10,
    timesteps: int = 4,
    width: float = 1.0,
    *,
    depth: int = 4,
    heads: int | None = None,
    mlp_ratio: float = 4.0,
    attention_scale: float = 0.125,
    neuron: NeuronFactory | Sequence[NeuronFactory] = PAPER_NEURON,
    norm: NormFactory | None = BatchNorm,
    encoder: nn.Module | None = None,
    init_gain: float | None = None,
    readout_leak: float = 0.0,
) -> Network:
    """Build QKFormer (Zhou et al., 2024), a hierarchical spiking transformer with query-key (Q-K) attention.

    The default is the paper's model for CIFAR. Its three stages have a quarter, a half and all of the channels, and
    the last two begin by halving each side. The third has Spikformer's blocks. The others have one block each, whose
    attention is, in the notation of ``spikformer``,

    ```
    q, k = N(C x), N(C x)
    x = x + N(C(k · N½(Σ q)))    summing a head's channels at each token
    ```

    The other arguments are those of ``spikformer``.

    Args:
        width: A factor on the last stage's 384 channels.
        depth: The number of blocks in all three stages together, at least 3.
        heads: The number of attention heads. The default is 8, or the next lower number that divides a stage's
            channels.
        attention_scale: The factor on ``q kᵀ v`` in the third stage.

    Shape:
        The model maps images ``[B, C, H, W]`` of any height and width to logits ``[B, num_classes]``.

    Example:
        ```python
        model = snn.models.qkformer(width=0.125, depth=3)
        logits = model(torch.randn(2, 3, 16, 16))  # [2, 10]
        ```
    """
    check_count("depth", depth)
    if depth < 3:
        raise InputError(
            f"depth={depth} leaves one of QKFormer's three stages without a block: give 3 or more.", key="depth"
        )
    shape, last = image_shape(in_channels, image_size), scaled(384, width)
    parts = _Parts(shape, num_classes, timesteps, neuron, norm, encoder, init_gain, readout_leak)
    channels = max(1, last // 8)
    layers: Layers = {"conv1": parts.conv(in_channels, channels), "neuron1": parts.neuron(channels)}
    for stage, share in enumerate((4, 2, 1), 1):
        before, channels = channels, max(1, last // share)
        layers[f"embedding{stage}"] = _embedding(parts, before, channels, halves=stage > 1)
        count = head_count(heads, channels, 8)
        for index in (stage,) if stage < 3 else range(3, depth + 1):
            if stage < 3:
                layers[f"attention{index}"] = _token_attention(parts, channels, count)
            else:
                layers[f"attention{index}"] = parts.self_attention(channels, count, attention_scale, bias=False)
            layers[f"mlp{index}"] = parts.mlp(channels, mlp_ratio)
    return parts.classifier(layers, channels, any_image_size=True)


def _embedding(parts: _Parts, before: int, channels: int, halves: bool) -> Residual:
    """What opens a stage: 3 x 3 convolutions beside a 1 x 1 one."""
    if not halves:
        return Residual(parts.unit(before, channels, 3), parts.unit(before, channels))
    currents = parts.pair(before, channels, channels, spikes=False)
    branch = chain(**currents, pool=max_pool(), neuron2=parts.neuron(channels, normalized=False))
    return Residual(branch, parts.unit(before, channels, stride=2))


def _token_attention(parts: _Parts, channels: int, heads: int) -> Residual:
    q, k, neuron = parts.unit(channels, channels), parts.unit(channels, channels), parts.attention_neuron(heads)
    return added(TokenAttention(q, k, neuron, parts.unit(channels, channels, bias=True), heads))


@register("model", "spike_driven_transformer")
def spike_driven_transformer(
    in_channels: int = 3,
    image_size: int | Sequence[int] = 32,
    num_classes: int = 10,
    timesteps: int = 4,
    width: float = 1.0,
    *,
    depth: int = 2,
    mlp_ratio: float = 4.0,
    patch_size: int = 4,
    neuron: NeuronFactory | Sequence[NeuronFactory] = PAPER_NEURON,
    norm: NormFactory | None = BatchNorm,
    encoder: nn.Module | None = None,
    init_gain: float | None = None,
    readout_leak: float = 0.0,
) -> Network:
    """Build the Spike-driven Transformer (Yao et al., 2023), whose attention needs only masks and additions.

    The default is the paper's model of 2 blocks and 512 channels. Its residual connections are membrane shortcuts,
    which add input currents, so every synapse but the first gets spikes. In the notation of ``spikformer``, each block
    computes

    ```
    s = N(x);  q, k, v = N(C s), N(C s), N(C s)
    x = x + C(q · N½(Σ k · v))    summing each channel's tokens
    x = x + C N(C N(x))
    ```

    The products are elementwise, so attention heads would change nothing. ``width`` multiplies the 512 channels, and
    the other arguments are those of ``spikformer``.

    Shape:
        The model maps images ``[B, C, H, W]`` of any height and width to logits ``[B, num_classes]``.

    Example:
        ```python
        model = snn.models.spike_driven_transformer(width=0.125, depth=1)
        logits = model(torch.randn(2, 3, 16, 16))  # [2, 10]
        ```
    """
    check_count("depth", depth)
    shape, channels = image_shape(in_channels, image_size), scaled(512, width)
    parts = _Parts(shape, num_classes, timesteps, neuron, norm, encoder, init_gain, readout_leak)
    layers = parts.stem(in_channels, channels, patch_size, ends_in_spikes=False)
    spikes = parts.neuron(channels, normalized=False)
    layers["position"] = added(chain(neuron=spikes, conv=parts.conv(channels, channels), norm=parts.norm(channels)))
    for index in range(1, depth + 1):
        layers[f"attention{index}"] = _attention(parts, channels)
        layers[f"mlp{index}"] = parts.mlp(channels, mlp_ratio, spikes=False)
    layers |= {"pool": global_pool(), "neuron": parts.neuron(channels, normalized=False)}
    return parts.classifier(layers, channels, any_image_size=True, skips_weight_decay=("position",))


def _attention(parts: _Parts, channels: int) -> Residual:
    spikes = parts.neuron(channels, normalized=False)
    q, k, v = (parts.unit(channels, channels) for _ in range(3))
    out = chain(conv=parts.conv(channels, channels, 1, bias=True), norm=parts.norm(channels))
    return added(SpikeDrivenAttention(spikes, q, k, v, parts.attention_neuron(channels), out))
