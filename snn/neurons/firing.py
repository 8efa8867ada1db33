"""What counts as a spike: the one definition behind every firing rate.

An output of the whole number ``n`` is ``|n|`` spikes, as the cost of the next layer counts it. Where a layer's outputs
are not all whole, or it does not spike, each output other than 0 is one spike.
"""

from typing import Literal

import torch
from torch import Tensor

from snn.layers.hooks import Observer
from snn.neurons.alif import ALIF
from snn.neurons.base import Activation, Neuron
from snn.neurons.cuba_lif import CubaLIF
from snn.neurons.lif import LIF
from snn.neurons.psn import PSN
from snn.neurons.recurrent import Recurrent

Kind = Literal["binary", "spikes", "activations"]


def kind_of(layer: Neuron) -> Kind:
    """What its outputs are. ``binary`` only saves time, and is for code that we know: a subclass may give anything."""
    if isinstance(layer, Activation):
        return "activations"
    if not all(isinstance(hook, Observer) for hook in layer._forward_hooks.values()):
        return "spikes"
    if isinstance(layer, Recurrent) and type(layer).forward is Recurrent.forward:
        return kind_of(layer.neuron)
    return "binary" if type(layer).forward is LIF.forward or type(layer) in (ALIF, CubaLIF, PSN) else "spikes"


def spikes_in(output: Tensor, kind: Kind) -> Tensor:
    """The number of spikes in each value, with the gradient of its magnitude. It reads nothing from the device."""
    if kind == "binary":
        return output
    output = output.to(torch.promote_types(output.dtype, torch.float32))
    values = output.detach()
    sizes = values.abs()
    counts = sizes.sign()
    if kind == "spikes":
        counts = torch.where(sizes.frac().amax() == 0, sizes, counts)
    if not (output.requires_grad and torch.is_grad_enabled()):
        return counts
    # A lower charge takes a silent neuron further from firing, unless its layer has negative spikes too.
    slopes = torch.where(values.amin() < 0, values.sign(), 1)
    return counts + slopes * (output - values)
