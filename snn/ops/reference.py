"""The equations in plain PyTorch: the back end of last resort, and the oracle for every kernel."""

import torch
from torch import Tensor

from snn.ops.rule import Reset, Rule
from snn.surrogate import Surrogate, spike


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance of ``[T, B, C, ...]`` for each step and channel, as ``[T, C]``."""
    var, mean = torch.var_mean(x, dim=(1, *range(3, x.dim())), correction=0)
    return mean, var


def normalize(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Apply a scale and a shift of shape ``[T, C]`` to ``[T, B, C, ...]``."""
    shape = (scale.shape[0], 1, scale.shape[1]) + (1,) * (x.dim() - 3)
    return x.to(scale.dtype) * scale.reshape(shape) + shift.reshape(shape)


def along_channels(value: Tensor, x: Tensor) -> Tensor:
    """A vector shaped to broadcast along the channels of a step of ``x``, where by itself it would take the width."""
    return value.reshape(-1, *(1,) * (x.dim() - 3)) if value.dim() == 1 else value


def fire(charge: Tensor, threshold: Tensor, surrogate: Surrogate, relative: bool) -> Tensor:
    # Subtracting first keeps the sign exact, where charge / threshold could round to 1.
    distance = charge - threshold
    return spike(distance / threshold if relative else distance, surrogate)


def discharge(charge: Tensor, spikes: Tensor, threshold: Tensor, reset: Reset, detach: bool) -> Tensor:
    """The membrane that the reset leaves."""
    fired = spikes.detach() if detach else spikes
    if reset == "soft":
        return charge - threshold * fired
    return charge * (1 - fired) if reset == "hard" else charge


def lif(
    x: Tensor,
    affine: tuple[Tensor, Tensor] | None,
    threshold: Tensor,
    leak: Tensor,
    membrane: Tensor | None,
    rule: Rule,
) -> tuple[list[Tensor], list[Tensor], Tensor]:
    """Run ``[T, B, C, ...]`` from ``membrane``, or from rest: each step's spikes and charge, and the last membrane."""
    currents = x.to(leak.dtype) if affine is None else normalize(x, *affine)
    threshold, leak = along_channels(threshold, x), along_channels(leak, x)
    if membrane is None:
        membrane = torch.zeros_like(currents[0])
    spikes, charges = [], []
    for current in currents.unbind():
        charge = leak * membrane + current
        fired = fire(charge, threshold, rule.derivative.surrogate, rule.relative)
        membrane = discharge(charge, fired, threshold, rule.reset, rule.detach_reset)
        spikes.append(fired)
        charges.append(charge)
    return spikes, charges, membrane
