"""Holding a neuron to the range of spikes that it declares, since bit packing would hide any other value."""

import math

import torch
from torch import Tensor

from snn.errors import InputError
from snn.neurons.base import Neuron

_ROUNDING = 1e-4  # A straight-through estimator such as (hard - soft).detach() + soft misses by less.


def check_spike_range(layer: Neuron) -> None:
    bounds = layer.spike_range
    if bounds is None:
        return
    whole = isinstance(bounds, tuple) and len(bounds) == 2 and all(isinstance(bound, int) for bound in bounds)
    if not whole or bounds[0] >= bounds[1]:
        raise InputError(f"{type(layer).__name__}.spike_range={bounds!r} is refused: give two integers such as (0, 4).")


def held_to(bounds: tuple[int, int], spikes: Tensor) -> Tensor:
    """``spikes`` as exact whole numbers, and NaN where they are not what was declared. The gradient passes."""
    values = spikes.detach()
    error = values.round().clamp(*bounds) - values
    return spikes + torch.where(error.abs() <= _ROUNDING, error, math.nan)
