"""Dense layers on a small input, where no fusion would save as much time as it takes to look for one."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from snn.layers.introspection import has_hooks
from snn.layers.over_time import OverTime
from snn.layers.state import Carry
from snn.models.fusions import Flow, behaves_as
from snn.neurons.direct import Modes, run_planned
from snn.neurons.step import StepNeuron
from snn.private import member_tables

_MOST = 1 << 14  # elements
_USUAL = {"weight", "bias"}


def run_small(layer: Any, flow: Flow, carry: Carry | None, modes: Modes) -> bool:
    """Take ``flow`` through a linear layer or through neurons that have a plan for it. Returns whether it did."""
    x, kind = flow.x, type(layer)
    if type(x) is not Tensor or x.dim() != 3 or x.numel() > _MOST:
        return False
    if flow.steps or flow.compact or flow.rearranged or flow.pooled or flow.folded:
        return False
    if kind is OverTime and len(layer) == 1 and x.is_contiguous() and not (layer.recompute or has_hooks(layer)):
        (layer,) = layer
        if (kind := type(layer)) is not nn.Linear:
            return False
    if kind is nn.Linear:
        if has_hooks(layer):
            return False
        own = member_tables(layer)[0]  # Reading them as attributes would add a third to the time.
        flow.x = functional.linear(x, own["weight"], own["bias"]) if own.keys() == _USUAL else layer.forward(x)
        if carry is not None:
            carry.state = ()
        return True
    if not behaves_as(layer, StepNeuron) or (spikes := run_planned(layer, x, carry, modes)) is None:
        return False
    flow.x = spikes
    return True
