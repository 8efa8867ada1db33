"""Diehl and Cook's unsupervised network: a competitive layer, whose neurons vote for the classes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from snn.layers.encoders import NormalizedPoissonEncoder
from snn.layers.over_time import OverTime
from snn.models.blocks import sample_shape
from snn.models.network import Network
from snn.neurons.competitive import Competitive
from snn.registry import register

_MEMORY = 40  # samples for each neuron, over which its responses fade to 1/e


class Vote(nn.Linear):
    """Each class gets the mean of its neurons' spikes, scaled so that over ``timesteps`` a spike adds about 1."""

    responses: Tensor
    seen: Tensor

    def __init__(self, neurons: int, classes: int, timesteps: int) -> None:
        super().__init__(neurons, classes, bias=False)
        nn.init.zeros_(self.weight)
        self.scale = timesteps * neurons / classes
        self.register_buffer("responses", torch.zeros(classes, neurons))
        self.register_buffer("seen", torch.zeros(classes, 1))

    @torch.no_grad()
    def label(self, spikes: Tensor, targets: Tensor) -> None:
        """Give each neuron the class that it has lately answered most. One that has never fired has no vote."""
        classes, counts = self.out_features, spikes.sum(0, dtype=self.seen.dtype)
        shares = (nn.functional.one_hot(targets, classes) if targets.dim() == 1 else targets).to(counts).T
        kept = math.exp(-len(counts) / (_MEMORY * self.in_features))
        self.responses.mul_(kept).add_(shares @ counts)
        self.seen.mul_(kept).add_(shares.sum(1, keepdim=True))
        most, labels = (self.responses / self.seen.clamp_min(1e-30)).max(0)
        members = nn.functional.one_hot(labels, classes).T * (most > 0)
        self.weight.copy_(self.scale * members / members.sum(1, keepdim=True).clamp_min(1))


@register("model", "diehl_cook")
def diehl_cook(
    in_channels: int = 1,
    image_size: int | Sequence[int] = 28,
    num_classes: int = 10,
    timesteps: int = 12,
    *,
    neurons: int = 400,
    encoder: nn.Module | None = None,
    threshold: float = 12.0,
    leak: float = 0.99,
    inhibition: float = 1.0,
    trace_leak: float = 0.9,
    rate: float = 0.025,
    adaptation: float = 0.35,
    anneal: float = 10.0,
) -> Network:
    """Build the unsupervised network of Diehl and Cook (2015): Poisson inputs, one ``snn.Competitive``, and a vote.

    ``rule=competitive`` trains it, and labels its neurons. The class whose neurons have the highest mean spike count
    wins. The arguments are those of ``mlp`` and ``snn.Competitive``.

    Example:
        ```python
        votes = snn.models.diehl_cook(neurons=100)(torch.rand(8, 1, 28, 28))  # [8, 10]
        ```
    """
    shape = sample_shape(in_channels, image_size)
    layer = Competitive(math.prod(shape), neurons, threshold, leak, inhibition, trace_leak, rate, adaptation, anneal)
    layers = {"flatten": OverTime(nn.Flatten()), "neuron1": layer, "vote": Vote(neurons, num_classes, timesteps)}
    return Network(layers, shape, timesteps, NormalizedPoissonEncoder() if encoder is None else encoder)
