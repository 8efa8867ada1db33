"""Fully connected networks: plain, recurrent, or with synapses that learn their delays."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import nn

from snn.errors import check_count, check_range
from snn.layers.batch_norms import BNTT, BatchNorm
from snn.layers.integrator import LeakyIntegrator, check_leak
from snn.layers.over_time import OverTime
from snn.layers.synapses import DelayedLinear
from snn.models.blocks import (
    Layers,
    NeuronFactory,
    NormFactory,
    Parts,
    dropped,
    not_for_plain_lif,
    sample_shape,
    scaled,
)
from snn.models.container import Sequential
from snn.models.network import Network
from snn.neurons.lif import LIF
from snn.neurons.recurrent import Recurrent
from snn.registry import register
from snn.surrogate import ArcTan

_RECURRENT_LIF = partial(LIF, detach_reset=False)
_DELAY_LIF = partial(LIF, leak=0.005, reset="hard", learn_threshold=False, surrogate=ArcTan(5.0))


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
    bias: bool | None = None,
    learn_readout_leak: bool | None = None,
    readout_unit_gain: bool | None = None,
) -> Network:
    """Build a spiking multi-layer perceptron (MLP): fully connected layers of neurons, then a linear readout.

    For feature vectors, give their length as ``in_channels``, and ``image_size=()``. Images are flattened. The other
    arguments are those of ``vgg9_bntt``.

    Args:
        hidden: The number of neurons in each hidden layer, which ``width`` multiplies.
        bias: Whether the linear layers have biases. By default they have none.
        learn_readout_leak: Whether each output of the leaky readout learns its time constant, from ``readout_leak`` on.
        readout_unit_gain: Whether the leaky readout scales its input by ``1 - leak``. See ``snn.LeakyIntegrator``.

    Shape:
        The model maps a static batch ``[B, ...]``, or a sequence ``[T, B, ...]``, to logits ``[B, num_classes]``.

    Example:
        ```python
        model = snn.models.mlp(in_channels=20, image_size=(), num_classes=3, hidden=[32, 32])
        logits = model(torch.randn(8, 20))  # [8, 3]
        ```
    """
    shape = sample_shape(in_channels, image_size)
    parts = Parts(shape, num_classes, timesteps, neuron, norm, encoder, init_gain, readout_leak)
    connect = partial(parts.linear, bias=bool(bias))
    return _dense(parts, hidden, width, dropout, connect, learn_readout_leak, readout_unit_gain)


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
    neuron: NeuronFactory | Sequence[NeuronFactory] = _RECURRENT_LIF,
    norm: NormFactory | None = BatchNorm,
    encoder: nn.Module | None = None,
    init_gain: float | None = None,
    readout_leak: float = 0.9,
    bias: bool | None = None,
    learn_readout_leak: bool | None = None,
    readout_unit_gain: bool | None = None,
) -> Network:
    """Build a recurrent spiking neural network (RSNN) with a leaky integrator as its readout (Cramer et al., 2022).

    It is ``mlp`` with every layer of neurons inside an ``snn.Recurrent``, and its arguments are those of ``mlp``.
    The default neuron has ``detach_reset=False``: the reset's gradient keeps the feedback's from exploding.

    Shape:
        The model maps a sequence ``[T, B, ...]``, or a static batch ``[B, ...]``, to logits ``[B, num_classes]``.

    Example:
        ```python
        model = snn.models.rsnn(12, (), num_classes=3, timesteps=20, hidden=[32], neuron=snn.SEAdLIF)
        logits = model(torch.randn(20, 8, 12))  # [8, 3]
        ```
    """
    shape = sample_shape(in_channels, image_size)
    parts = Parts(shape, num_classes, timesteps, neuron, norm, encoder, init_gain, readout_leak)
    connect = partial(parts.linear, bias=bool(bias))
    return _dense(parts, hidden, width, dropout, connect, learn_readout_leak, readout_unit_gain, recurrent=True)


def _dense(
    parts: Parts,
    hidden: Sequence[int],
    width: float,
    dropout: float,
    connect: Callable[[int, int], Any],
    learn_leak: bool | None,
    unit_gain: bool | None,
    recurrent: bool = False,
) -> Network:
    """``connect`` builds a synapse from its numbers of inputs and outputs."""
    layers: Layers = {"flatten": OverTime(nn.Flatten())}
    features, unit_gain = math.prod(parts.shape), bool(unit_gain)
    for index, size in enumerate(hidden, 1):
        check_count("hidden", size)
        before, features = features, scaled(size, width)
        layers[f"fc{index}"], neuron = connect(before, features), parts.neuron(features)
        if recurrent and not isinstance(neuron, Recurrent):
            neuron = Recurrent(neuron, features)
        layers |= {f"neuron{index}": neuron} | dropped(f"dropout{index}", dropout)
    name, readout = f"fc{len(hidden) + 1}", connect(features, parts.num_classes)
    if learn_leak:  # It is then as large as the last synapse, and joins it in the readout's module.
        leak, parts.readout_leak = parts.readout_leak, 0
        check_leak("readout_leak", leak, True, unit_gain)
        # A linear layer takes a sequence as it is, and so keeps its keys.
        readout = Sequential(readout[0] if isinstance(readout, OverTime) else readout)
        readout.integrator = LeakyIntegrator(leak, channels=parts.num_classes, learn_leak=True, unit_gain=unit_gain)
    return parts.network(layers | {name: readout}, name, unit_gain)


@register("model", "delay_mlp")
def delay_mlp(
    in_channels: int = 3,
    image_size: int | Sequence[int] = 32,
    num_classes: int = 10,
    timesteps: int = 4,
    width: float = 1.0,
    *,
    hidden: Sequence[int] = (256, 256),
    dropout: float = 0.0,
    neuron: NeuronFactory | Sequence[NeuronFactory] = _DELAY_LIF,
    norm: NormFactory | None = BatchNorm,
    encoder: nn.Module | None = None,
    init_gain: float | None = None,
    readout_leak: float = 0.0,
    bias: bool = False,
    learn_readout_leak: bool = False,
    readout_unit_gain: bool = False,
    max_delay: int = 24,
    delay_readout: bool = True,
    learn_delays: bool = True,
    final_sigma: float = 0.5,
    anneal_epochs: float = 0.25,
) -> Network:
    """Build a spiking multi-layer perceptron with learnable synaptic delays (Hammouamri et al., 2024).

    It is ``mlp`` with an ``snn.DelayedLinear`` for each synapse. The initial delays are short enough that the first
    step reaches the output within ``timesteps`` by every path. The default neuron is the paper's, which keeps almost
    nothing of the last step, so that the delays are the network's memory. The other arguments are those of ``mlp``.

    Args:
        max_delay: The longest delay of each layer, in time steps. 0 gives a plain ``mlp``.
        delay_readout: Whether the readout's synapses have delays too.
        learn_delays: Whether the delays are learnt. Otherwise they stay as drawn.
        final_sigma: The final width of the Gaussian that gives the delays a gradient. See ``snn.DelayedLinear``.
        anneal_epochs: The number of epochs until that width is reached, or if under 1 their fraction of all epochs.

    Shape:
        The model maps a sequence ``[T, B, ...]``, or a static batch ``[B, ...]``, to logits ``[B, num_classes]``.

    Example:
        ```python
        model = snn.models.delay_mlp(12, (), num_classes=3, timesteps=20, hidden=[32], max_delay=4)
        logits = model(torch.randn(20, 8, 12))  # [8, 3]
        ```
    """
    check_range("max_delay", max_delay, 0)
    shape = sample_shape(in_channels, image_size)
    parts = Parts(shape, num_classes, timesteps, neuron, norm, encoder, init_gain, readout_leak)
    delayed = len(hidden) + delay_readout if max_delay else 0
    synapses = iter(range(len(hidden) + 1))

    def connect(before: int, features: int) -> nn.Module:
        if next(synapses) >= delayed:
            return parts.linear(before, features, bias)
        schedule = {"final_sigma": final_sigma, "anneal_epochs": anneal_epochs}
        layer = DelayedLinear(before, features, max_delay, bias, learn_delays=learn_delays, **schedule)
        layer.delay.detach().mul_(min(1, (timesteps - 1) // delayed / max_delay))
        return parts.with_gain(layer)

    model = _dense(parts, hidden, width, dropout, connect, learn_readout_leak, readout_unit_gain)
    return not_for_plain_lif(model) if neuron is _DELAY_LIF else model
