"""The steps of a conversion: the ANN's graph and its checks, and thresholds and biases after Li et al. (2021)."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset

from snn.activations import QCFS
from snn.conversion.spiking import assemble, spiking_graph
from snn.errors import InputError, check_count
from snn.graph import nodes
from snn.graph.linear import Call
from snn.graph.nodes import Graph, Merge, Node, Rectifier, Squashing, Unknown, as_affine, evaluate, fold, is_affine
from snn.graph.tracing import trace
from snn.layers.encoders import DirectEncoder
from snn.layers.introspection import evaluating
from snn.layers.norms import Norm
from snn.layers.over_time import Dropout
from snn.limits import check_size
from snn.models import Network
from snn.neurons.base import Activation, Neuron
from snn.neurons.lif import ConvertedIF, FusedQCFS

_log = logging.getLogger(__name__)

SAMPLES = 1024
_BATCH, _BINS, _ROUNDS = 32, 256, 3
_MOST_VALUES = 2**27  # In one layer's output over all steps and samples, while the biases are calibrated.
_CURE = (
    "A network converts if it is made of ReLU or QCFS, max pools, operations that are linear in each sample, and at "
    "most a softmax or a sigmoid at its end. Replace the others, and train it again."
)


@torch.no_grad()
def convert_network(
    ann: nn.Module, batches: Iterable[Any], timesteps: int, per_channel: bool, calibrate_bias: bool, samples: int
) -> Network:
    """The work of ``snn.convert``."""
    check_count("timesteps", timesteps)
    check_size("timesteps", timesteps)
    check_count("samples", samples)
    like = next(ann.parameters(), torch.empty(0))
    if like.dtype not in (torch.float32, torch.float64):
        raise InputError(f"ann has weights of {like.dtype}, too coarse to fold and calibrate. Give ann.float().")
    inputs = _gather(batches, samples).to(like)
    if isinstance(ann, Network):
        check_static(ann)
        if inputs.shape[1:] != ann.input_shape:
            raise InputError(f"ann takes samples of {list(ann.input_shape)}, not of {list(inputs.shape[1:])}.")
    graph = _checked_graph(ann, inputs[[0, len(inputs) // 2, -1]])
    if name := _drop_squashing(graph):
        _log.warning("The %s is left out: the spiking network gives the logits before it.", name)
    thresholds = find_thresholds(graph, inputs.split(_BATCH), timesteps, per_channel)
    per_channel = per_channel or any(len(threshold) > 1 for threshold in thresholds.values())

    def neuron_for(node: Node) -> ConvertedIF:
        neuron = ConvertedIF(node.shape[0], channels=node.shape[0] if per_channel else None).to(like)
        neuron.threshold.copy_(thresholds[node].squeeze(0))
        return neuron

    spiking = spiking_graph(graph, neuron_for)
    if calibrate_bias:
        calibrate_biases(graph, spiking, inputs, timesteps)
    model = assemble(spiking, timesteps, like).eval()
    spec = ann.spec if isinstance(ann, Network) else model.spec
    model.spec = spec.replace(input_shape=model.input_shape, sequence=False, config={}, layers=None)
    return model


def converted_form(ann: Network, neuron: Callable[[int], Any]) -> Network:
    """The layers that conversion gives ``ann``, to load a converted run into. ``neuron`` takes a number of channels."""
    check_static(ann)
    like = next(ann.parameters())
    graph = ann_graph(ann, like.new_zeros(2, *ann.input_shape))
    _drop_squashing(graph)
    return assemble(spiking_graph(graph, lambda node: neuron(node.shape[0])), ann.timesteps, like).train()


def ann_graph(ann: nn.Module, x: Tensor) -> Graph:
    """The graph of an artificial neural network (ANN) with its norms folded, if it can be converted."""
    graph = trace(ann, x)
    last = _last_squashing(graph)
    if last and isinstance(ann, Network) and ann.targets.mean:
        raise InputError(
            f"Cannot convert {last.name} ({type(last.layer).__name__}): no firing rate gives it, and without it a "
            "regression would predict other values. Train the model with a linear readout."
        )
    unknown: dict[str, list[str]] = {}
    for node in graph[1:]:
        node.layer = node.layer if node is last else _ordinary(node, x)
        if isinstance(node.layer, Unknown):
            unknown.setdefault(node.layer.operation, []).append(node.layer.description)
    if unknown:  # Each operation is named at its first place, so that one which is in every block hides no other.
        listed = (places[0] + " and elsewhere" * (len(set(places)) > 1) for places in unknown.values())
        raise InputError(f"Cannot convert {', '.join(listed)}. {_CURE}")
    if not any(isinstance(node.layer, Rectifier) for node in graph):
        raise InputError(f"{type(ann).__name__} has no ReLU or QCFS, so there is nothing to turn into spiking neurons.")
    fold(graph)
    return graph


def _last_squashing(graph: Graph) -> Node | None:
    """The softmax or sigmoid that nothing but reshaping follows."""
    node = graph[-1]
    while isinstance(node.layer, nn.Flatten) or (isinstance(node.layer, Call) and node.layer.name == "torch.reshape"):
        (node,) = node.inputs
    return node if isinstance(node.layer, Squashing) else None


def _drop_squashing(graph: Graph) -> str | None:
    """Returns its description. The mean of each step's probabilities would not be those of the mean logits."""
    if (node := _last_squashing(graph)) is None:
        return None
    nodes.bypass(graph, node)
    return f"{type(node.layer).__name__.lower()} in {node.name}"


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
        if layer.distinct_steps not in (None, 1):
            raise InputError(
                f"{node.name} is {type(layer).__name__}, with other values at each of {layer.distinct_steps} steps, "
                "which no weights can hold. Train with timesteps=1 or norm=bn, or keep the first step's with "
                "timesteps=1."
            )
        return as_affine(layer, like)
    if isinstance(layer, Neuron):
        raise InputError(
            f"{node.name} is a layer of {type(layer).__name__} neurons. Conversion takes a network without spikes or "
            "recurrence: train one with neuron=relu or neuron=qcfs."
        )
    if type(layer) is Dropout:
        return Dropout(layer.p).eval()
    known = isinstance(layer, nodes.Linear | nodes.MaxPool | Rectifier | Unknown) and getattr(layer, "min_val", 0) == 0
    return layer if known else unknown


def inputs_in(batches: Iterable[Any], samples: int, axis: int = 0) -> list[Tensor]:
    """So many ``samples``, along this ``axis``. It reads no further than it must, so the batches may be endless."""
    # A sample's first axis would pass for the batch, which a model that flattens its input does not notice.
    unbatched = isinstance(batches, Tensor | Dataset) and not isinstance(batches, IterableDataset)
    if unbatched or (not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__")):
        raise InputError(f"batches is a {type(batches).__name__}: give a DataLoader, or a list such as [images].")
    parts: list[Tensor] = []
    for batch in batches:
        x = batch[0] if isinstance(batch, Sequence) and batch else batch
        if not isinstance(x, Tensor) or not x.is_floating_point() or x.dim() < max(2, -axis):
            found = f"{x.dtype} of shape {list(x.shape)}" if isinstance(x, Tensor) else f"a {type(x).__name__}"
            raise InputError(
                f"batches holds {found}. Give floating-point inputs [B, ...], normalised as in training, or "
                "(inputs, labels) pairs."
            )
        if x.numel():  # A loader may fill the same tensor again.
            parts.append(x.narrow(axis, 0, min(samples, x.shape[axis])).detach().clone())
        if (samples := samples - x.shape[axis]) <= 0:
            break
    if not parts:
        raise InputError("batches is empty: give some inputs from the training set. A generator serves only once.")
    if not all(x.isfinite().all() for x in parts):
        raise InputError("batches holds values that are not finite. Leave those samples out.")
    return parts


def _gather(batches: Iterable[Any], samples: int) -> Tensor:
    first, *parts = inputs_in(batches, samples)
    if others := [list(x.shape[1:]) for x in parts if x.shape[1:] != first.shape[1:]]:
        raise InputError(f"batches has samples of {list(first.shape[1:])} and {others[0]}: give one.")
    return torch.cat([first, *parts])


def check_static(ann: Network) -> None:
    if ann.sequence or ann.targets.each_step:
        raise InputError(
            "The model was trained on sequences, but conversion takes the steps to code one static input as rates. "
            "Train a spiking network on them directly, as with neuron=lif."
        )
    if type(encoder := getattr(ann, "coding", ann.encoder)) is not DirectEncoder:
        raise InputError(
            f"The model has a {type(encoder).__name__}, but a converted network gets the input itself at every step. "
            "Train it with encoder=direct."
        )


def _checked_graph(ann: nn.Module, x: Tensor) -> Graph:
    """The graph of ``ann``, if both give the same outputs for ``x``."""
    try:
        with evaluating(ann), _without_rounding(ann.modules()):
            wanted = ann(x.clone())
    except (RuntimeError, ValueError, TypeError, IndexError, AssertionError) as error:
        raise InputError(f"ann fails on the samples in batches, of shape {list(x.shape[1:])}: {error}") from error
    graph = ann_graph(ann, x[:2])  # Another number of samples than it is checked on.
    if not wanted.isfinite().all():
        raise InputError(f"{type(ann).__name__} gives outputs that are not finite. Check its weights.")
    with _without_rounding(node.layer for node in graph):
        found = dict(evaluate(graph, x))[graph[-1]]
    if isinstance(ann, Network) and ann.targets.mean:
        wanted = ann._standardized(wanted)
    if found.shape == wanted.shape and (found - wanted).norm() <= 0.02 * wanted.norm():  # With room for a GPU's TF32.
        return graph
    raise InputError(
        f"Cannot convert {type(ann).__name__}: the calls that it was seen to make give other outputs than it does. "
        "It may mix samples, draw random numbers in eval mode, or change a tensor in place through a view."
    )


def _without_rounding(layers: Iterable[nn.Module]) -> ExitStack:
    """One value that QCFS rounds the other way, once the norms are folded, changes many in the layers after it."""
    undo = ExitStack()
    for layer in layers:
        if isinstance(layer, QCFS | FusedQCFS):
            undo.callback(setattr, layer, "levels", layer.levels)
            layer.levels = 2**24
    return undo


def find_thresholds(ann: Graph, batches: Sequence[Tensor], timesteps: int, per_channel: bool) -> dict[Node, Tensor]:
    """For each rectifier, one threshold or one for each channel. That of QCFS is the one that it has learnt."""
    learnt = {node: node.layer.threshold.detach().flatten() for node in ann if isinstance(node.layer, QCFS)}

    def by_channel() -> Iterator[tuple[Node, Tensor]]:
        for x in batches:
            for node, y in evaluate(ann, x):
                if isinstance(node.layer, Rectifier) and node not in learnt:
                    yield node, y.transpose(0, 1).flatten(1)

    peaks: dict[Node, Tensor] = {}
    for node, rows in by_channel():
        peak = rows.amax(1)
        peaks[node] = peak.maximum(peaks.get(node, peak))
    counts: dict[Node, Tensor] = {}
    for node, rows in by_channel():
        peak = peaks[node][:, None]
        bins = (rows / peak.where(peak > 0, 1) * _BINS).ceil().long().clamp(0, _BINS)  # The first is for 0 alone.
        new = bins.new_zeros(len(rows), _BINS + 1).scatter_add(1, bins, torch.ones_like(bins))
        counts[node] = new[:, 1:] + counts.get(node, 0)
    return learnt | {node: _best_threshold(counts[node], peaks[node], timesteps, per_channel) for node in peaks}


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
    inputs = inputs[:: -(-len(inputs) // most)]
    wanted = {node.name: _channel_means(y) for node, y in evaluate(ann, inputs) if isinstance(node.layer, Rectifier)}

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

    for _ in evaluate(spiking, inputs[None], call):
        pass


def _channel_means(y: Tensor) -> Tensor:
    return y.mean([0, *range(2, y.dim())])
