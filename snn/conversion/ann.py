"""The graph of an artificial neural network (ANN) that can be converted, or the reason why it cannot."""

import logging

import torch
from torch import Tensor, nn

from snn.activations import QCFS
from snn.errors import InputError
from snn.graph.nodes import (
    AveragePool,
    Call,
    ChannelAffine,
    Graph,
    MaxPool,
    Merge,
    Node,
    Unknown,
    as_affine,
    bypass,
    fold_backward,
    fold_forward,
    is_affine,
)
from snn.graph.tracing import trace
from snn.layers.norms import Norm
from snn.layers.over_time import Dropout
from snn.layers.synapses import PlainSynapse
from snn.neurons.base import Activation, Neuron
from snn.neurons.converted import FusedQCFS

_log = logging.getLogger(__name__)

Rectifier = nn.ReLU | nn.Hardtanh | QCFS
"""What becomes a layer of neurons. A ``Hardtanh`` here begins at 0."""

_OTHERS = PlainSynapse | AveragePool | MaxPool | ChannelAffine | Merge | Call | nn.Flatten | Dropout
_CURE = (
    "A network converts if it is made of convolutions, linear layers on [B, features], batch norm with running "
    "statistics, ReLU or QCFS, pools, dropout, reshaping, and sums or concatenations of paths."
)


def ann_graph(ann: nn.Module, x: Tensor) -> Graph:
    """With its norms folded. Every node's layer takes a batch ``[B, ...]``."""
    graph = trace(ann, x)
    if isinstance(graph[-1].layer, nn.Softmax):
        _log.warning("The softmax in %s is left out: the spiking network gives the logits before it.", graph.pop().name)
    for node in graph[1:]:
        node.layer = _ordinary(node, x)
    _check_known(graph)
    if not any(isinstance(node.layer, Rectifier) for node in graph):
        raise InputError(f"{type(ann).__name__} has no ReLU or QCFS, so there is nothing to turn into spiking neurons.")
    for node in graph[1:]:
        if isinstance(node.layer, nn.Identity):
            bypass(graph, node)
    fold_backward(graph)
    fold_forward(graph)
    return graph


def _check_known(graph: Graph) -> None:
    """Every operation is named, at its first place, so that one which is in each block hides no other."""
    places: dict[str, list[str]] = {}
    for node in graph:
        if isinstance(node.layer, Unknown):
            places.setdefault(node.layer.operation, []).append(node.layer.description)
    if listed := [each[0] + " and elsewhere" * (len(set(each)) > 1) for each in places.values()]:
        raise InputError(f"Cannot convert {', '.join(listed)}. {_CURE}")


def _ordinary(node: Node, like: Tensor) -> nn.Module:
    """The layer on batches that does what a network's layer does at each step."""
    layer = node.layer
    if type(layer) is Activation:
        layer = layer.function
    if type(layer) is FusedQCFS:
        plain = QCFS(levels=layer.levels)
        threshold = layer.effective_threshold().detach().to(like)
        plain.threshold = nn.Parameter(threshold.view(-1, *[1] * (len(node.shape) - 1)))
        return plain
    unknown = Unknown(type(layer).__name__, f"{node.name} ({type(layer).__name__})")
    if node.is_norm:
        if not (isinstance(layer, Norm) and is_affine(layer)):
            return unknown
        if layer.max_steps not in (None, 1):
            raise InputError(
                f"{node.name} is {type(layer).__name__}, with other values at each of {layer.max_steps} steps, which "
                "no weights can hold. Train with timesteps=1 or norm=bn, or keep the first step's with timesteps=1."
            )
        with torch.no_grad():
            return as_affine(layer, like)
    if isinstance(layer, Neuron):
        raise InputError(
            f"{node.name} is a layer of {type(layer).__name__} neurons. Conversion takes a network without spikes or "
            "recurrence: train one with neuron=relu or neuron=qcfs."
        )
    if type(layer) is Dropout:
        return Dropout(layer.p).eval()
    known = isinstance(layer, Rectifier | _OTHERS | Unknown | nn.Identity) and getattr(layer, "min_val", 0) == 0
    return layer if known else unknown
