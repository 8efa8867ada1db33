"""Spikformer (Zhou et al., 2023)."""

from collections.abc import Sequence

from torch import nn

from snn.errors import check_count
from snn.layers.batch_norms import BatchNorm
from snn.models.blocks import (
    NeuronFactory,
    NormFactory,
    finished,
    global_pool,
    image_shape,
    network,
    neuron_maker,
    scaled,
    synapse,
)
from snn.models.network import Network
from snn.models.transformers.parts import PAPER_NEURON, Parts, added, head_count
from snn.registry import register

CHANNELS = 384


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
    """Spikformer, by default the paper's Spikformer-4-384. It takes images ``[B, C, H, W]`` of any height and width.

    With C a 1 x 1 convolution and its norm, N a neuron and N½ one of half the threshold, each block computes

    ```
    q, k, v = N(C x), N(C x), N(C x)
    x = x + N(C N½(attention_scale · q kᵀ v))    for each head and step
    x = x + N(C N(C x))
    ```

    Args:
        width: Multiplies the 384 channels.
        depth: The number of blocks.
        heads: By default 12, or the next lower number that divides the channels.
        mlp_ratio: The hidden channels of each block's multi-layer perceptron, over its input's.
        patch_size: The pixels along a token's side: 1, 2, 4, 8 or 16.
        neuron: By default the paper's: ``h = u + (x - u) / 2``, which fires at ``h >= 1``.

    Example:
        ```python
        model = snn.models.spikformer(width=0.25, depth=2)
        logits = model(torch.randn(8, 3, 32, 32))  # [8, 10]
        ```
    """
    check_count("num_classes", num_classes)
    check_count("depth", depth)
    shape, channels = image_shape(in_channels, image_size), scaled(CHANNELS, width)
    heads = head_count(heads, channels, 12)
    parts = Parts(neuron_maker(neuron, norm, timesteps, 5 + 7 * depth), norm, timesteps, init_gain)
    layers = parts.stem(in_channels, channels, patch_size, ends_in_spikes=True)
    layers["position"] = added(parts.unit(channels, channels, 3))
    for index in range(1, depth + 1):
        layers[f"attention{index}"] = parts.self_attention(channels, heads, attention_scale, bias=True)
        layers[f"mlp{index}"] = parts.mlp(channels, mlp_ratio)
    layers |= {"pool": global_pool(), "fc": synapse(nn.Linear(channels, num_classes), init_gain)}
    layers = finished(layers, init_gain, readout_leak)
    return network(layers, shape, timesteps, encoder, "fc", any_image_size=True, skips_weight_decay=("position",))
