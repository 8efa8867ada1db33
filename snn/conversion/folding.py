"""Folding a scale and a shift for each channel into the weights beside them."""

import torch
from torch import Tensor, nn

from snn.conversion.graph import Graph, Node, bypass, users
from snn.conversion.operations import ChannelAffine, Synapse, with_weights
from snn.layers.norms import Norm


def is_affine(norm: nn.Module) -> bool:
    """Whether it is one of our norms, which in eval mode are a scale and a shift."""
    return isinstance(norm, Norm) and type(norm).forward is Norm.forward


def as_affine(norm: Norm, like: Tensor) -> ChannelAffine:
    """What ``norm`` does in eval mode at the first step, in the type and on the device of ``like``."""
    training, norm.training = norm.training, False
    try:
        _, affine = norm.coefficients(like.new_zeros(1, 1, norm.channels), "reference", None)
    finally:
        norm.training = training
    return ChannelAffine(like.new_ones(norm.channels)) if affine is None else ChannelAffine(affine[0][0], affine[1][0])


@torch.no_grad()
def fold_backward(graph: Graph) -> None:
    """Move each ``ChannelAffine`` into the synapse or the other one before it, unless something else reads that."""
    for node in reversed(graph[1:]):  # A run of them becomes one first, so that the weights are rounded once.
        affine, source = node.layer, node.inputs[0]
        if not isinstance(affine, ChannelAffine) or users(graph, source) != [node]:
            continue
        if isinstance(layer := source.layer, ChannelAffine):
            source.layer = ChannelAffine(layer.scale * affine.scale, layer.shift * affine.scale + affine.shift)
        elif isinstance(layer, Synapse):
            weight = layer.weight * affine.scale.view(-1, *[1] * (layer.weight.dim() - 1))
            source.layer = with_weights(layer, weight, bias_of(layer) * affine.scale + affine.shift)
        else:
            continue
        bypass(graph, node)


@torch.no_grad()
def fold_forward(graph: Graph) -> None:
    """Move each ``ChannelAffine`` into the synapse after it. Padding is not shifted, so that must have none."""
    for node in graph[1:]:
        if isinstance(affine := node.layer, ChannelAffine) and (target := _next_synapse(graph, node)):
            layer: Synapse = target.layer  # type: ignore[assignment]
            repeats = target.inputs[0].shape[0] // node.shape[0]
            scale, shift = (values.repeat_interleave(repeats) for values in (affine.scale, affine.shift))
            bias = bias_of(layer) + scaled_inputs(layer, shift).flatten(1).sum(1)
            target.layer = with_weights(layer, scaled_inputs(layer, scale), bias)
            bypass(graph, node)


def scaled_inputs(layer: Synapse, scale: Tensor) -> Tensor:
    """The weight that does to ``x`` what ``layer``'s does to ``scale * x``."""
    weight, groups = layer.weight, getattr(layer, "groups", 1)
    by_group = weight.unflatten(0, (groups, -1)) * scale.view(groups, 1, -1, *[1] * (weight.dim() - 2))
    return by_group.flatten(0, 1)


def bias_of(layer: Synapse) -> Tensor:
    return layer.weight.new_zeros(len(layer.weight)) if layer.bias is None else layer.bias


def _next_synapse(graph: Graph, node: Node) -> Node | None:
    while len(following := users(graph, node)) == 1:
        (node,) = following
        layer = node.layer
        if isinstance(layer, Synapse):
            return node if getattr(layer, "padding", "valid") in ("valid", (0,), (0, 0)) else None
        if not isinstance(layer, nn.Flatten | nn.AdaptiveAvgPool1d | nn.AdaptiveAvgPool2d):
            break
    return None
