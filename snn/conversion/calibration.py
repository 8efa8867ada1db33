"""Thresholds and biases from sample inputs, after Li et al. (2021)."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from snn.activations import QCFS
from snn.conversion.ann import Rectifier
from snn.conversion.graph import Graph, Node, evaluate
from snn.conversion.operations import Merge
from snn.neurons.families.converted import ConvertedIF

_BINS = 256
_ROUNDS = 3
_MOST_VALUES = 2**27
"""In one layer's output over all steps and samples, while the biases are calibrated."""


def find_thresholds(ann: Graph, batches: Sequence[Tensor], timesteps: int, per_channel: bool) -> dict[Node, Tensor]:
    """For each rectifier, one threshold or one for each channel. That of QCFS is the one that it has learnt."""
    found = {node: node.layer.threshold.detach().flatten() for node in ann if isinstance(node.layer, QCFS)}
    peaks: dict[Node, Tensor] = {}
    counts: dict[Node, Tensor] = {}

    def find_peaks(node: Node, y: Tensor) -> None:
        peak = y.transpose(0, 1).flatten(1).amax(1)
        peaks[node] = peak.maximum(peaks.get(node, peak))

    def count(node: Node, y: Tensor) -> None:
        rows, peak = y.transpose(0, 1).flatten(1), peaks[node][:, None]
        bins = (rows / peak.where(peak > 0, 1) * _BINS).ceil().long().clamp(0, _BINS)  # The first is for 0 alone.
        bins += torch.arange(len(rows), device=y.device)[:, None] * (_BINS + 1)
        new = bins.flatten().bincount(minlength=len(rows) * (_BINS + 1)).view(len(rows), -1)[:, 1:]
        counts[node] = new + counts.get(node, 0)

    for watcher in (find_peaks, count):
        for x in batches:
            _watch(ann, x, lambda node, y, watcher=watcher: node in found or watcher(node, y))  # type: ignore[misc]
    return found | {node: _best_threshold(counts[node], peaks[node], timesteps, per_channel) for node in peaks}


def _best_threshold(counts: Tensor, peaks: Tensor, timesteps: int, per_channel: bool) -> Tensor:
    """That with the least squared error of clipping and of rounding to T levels, on histograms ``[C, bins]``."""
    values = peaks[:, None] * (torch.arange(_BINS, device=peaks.device) + 0.5) / _BINS

    def error(threshold: Tensor) -> Tensor:
        rounding = values.square().minimum((threshold / timesteps).square() / 12)
        return (counts * (values - threshold).square().where(values > threshold, rounding)).sum(1)

    shares = torch.logspace(0, -2, 64, device=peaks.device)
    highest = peaks.max().where(peaks.max() > 0, 1)
    shared = highest * shares[torch.stack([error(highest * share).sum() for share in shares]).argmin()]
    if not per_channel:
        return shared[None]
    own = peaks * shares[torch.stack([error(peaks[:, None] * share) for share in shares]).argmin(0)]
    return own.where(peaks > 0, shared)  # A channel that stayed silent tells nothing.


def calibrate_biases(ann: Graph, spiking: Graph, inputs: Tensor, timesteps: int) -> None:
    """From the first layer to the last, shift each channel's input until its mean output is the ANN's."""
    most = max(2, _MOST_VALUES // (timesteps * max(torch.Size(node.shape).numel() for node in ann)))
    inputs, wanted = inputs[:: -(-len(inputs) // most)], {}
    _watch(ann, inputs, lambda node, y: wanted.update({node.name: _channel_means(y)}))

    def call(node: Node, *sequences: Tensor) -> Tensor:
        layer, x = node.layer, sequences[0]
        if isinstance(layer, Merge):
            return layer(*(each.expand(timesteps, *each.shape[1:]) for each in sequences))
        if not isinstance(layer, ConvertedIF):
            return layer(x)
        x = x.expand(timesteps, *x.shape[1:])
        for _ in range(_ROUNDS):
            layer.bias += wanted[node.name] - layer.effective_threshold() * _channel_means(layer(x).mean(0))
        return layer(x)

    evaluate(spiking, inputs[None], call)


def _watch(ann: Graph, x: Tensor, watcher: Callable[[Node, Tensor], object]) -> None:
    def call(node: Node, *inputs: Tensor) -> Tensor:
        y = node.layer(*inputs)
        if isinstance(node.layer, Rectifier):
            watcher(node, y)
        return y

    evaluate(ann, x, call)


def _channel_means(y: Tensor) -> Tensor:
    return y.mean([0, *range(2, y.dim())])
