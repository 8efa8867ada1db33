"""The reference of a competitive layer, whose equations ``snn.Competitive`` gives."""

from typing import NamedTuple

import torch
from torch import Tensor


class Constants(NamedTuple):
    leak: float
    inhibition: float
    trace_leak: float
    rate: float
    adaptation: float
    anneal: float


class Tensors(NamedTuple):
    """All are changed in place: the first three by learning, and the two that have a row for each sample always."""

    weight: Tensor
    """``[inputs, neurons]``"""
    threshold: Tensor
    fired: Tensor
    potentials: Tensor
    traces: Tensor


def reference(x: Tensor, given: Tensors, constants: Constants, learns: bool) -> tuple[Tensor, Tensor]:
    """The spikes, and the potentials before the reset. A potential that is not finite shows in the spikes."""
    weight, threshold, fired, v, trace = given
    if learns and len(v) > 1:  # Each sample meets the weights that the one before has left.
        own = (Tensors(weight, threshold, fired, *state) for state in zip(v.split(1), trace.split(1), strict=True))
        turns = [reference(x[:, [n]], tensors, constants, True) for n, tensors in enumerate(own)]
        return torch.cat([turn[0] for turn in turns], 1), torch.cat([turn[1] for turn in turns], 1)
    outputs, charges, places = [], [], torch.arange(len(threshold), device=x.device)
    for step in x:
        trace.copy_(constants.trace_leak * trace + step)
        charges.append(charge := constants.leak * v + step @ weight)
        excess, winner = (charge - threshold).max(1, keepdim=True)
        spikes = ((places == winner) & (excess > 0)).to(x.dtype)
        outputs.append(spikes + (charge - charge))
        v.copy_((1 - spikes) * (charge - constants.inhibition * (spikes * charge).sum(1, keepdim=True)))
        if learns and excess > 0:
            plasticity = constants.anneal / (constants.anneal + fired[int(winner)])
            column = weight[:, int(winner)].add_(plasticity * constants.rate * trace[0])
            column /= column.norm()
            threshold += plasticity * constants.adaptation * (spikes[0] - 1 / len(threshold))
            fired += spikes[0]
    return torch.stack(outputs), torch.stack(charges)
