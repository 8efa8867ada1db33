"""The norm's statistics and the neuron, on a back end that has been chosen."""

import torch
from torch import Tensor

from snn.ops import fused, reference
from snn.ops.rule import Fusion, Rule
from snn.surrogate import working_dtype


def moments(x: Tensor, backend: str) -> tuple[Tensor, Tensor, Tensor]:
    """The ``x`` to go on with, and its mean and biased variance for each step and channel."""
    if backend != "reference":
        return fused.moments(x, backend)
    x = x.to(working_dtype(x))
    return x, *reference.moments(x)


def lif(
    x: Tensor,
    affine: tuple[Tensor, Tensor] | None,
    threshold: Tensor,
    leak: Tensor,
    membrane: Tensor | None,
    rule: Rule,
    backend: str,
    fusion: Fusion = Fusion(),
) -> tuple[Tensor, Tensor | None]:
    """Scale and shift, charge, fire and reset: the spikes, and the last membrane if a first one was given."""
    if backend != "reference":
        return fused.lif(x, affine, threshold, leak, membrane, rule, backend, fusion)
    spikes, _, last = reference.lif(x, affine, threshold, leak, membrane, rule)
    return torch.stack(spikes), None if membrane is None else last
