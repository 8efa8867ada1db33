"""Weights of a few bits. A parametrisation rounds a real weight at each call, so training goes on through it."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from snn.errors import InputError
from snn.graph.nodes import small_integers
from snn.layers.introspection import Model, copy_of, pruned_names
from snn.layers.norms import Norm
from snn.layers.synapses import Synapse, Transposed
from snn.neurons.base import Neuron
from snn.ops.fixed_point import through
from snn.ops.reference import bounded
from snn.surrogate import working_dtype

_log = logging.getLogger(__name__)

QUANTIZATION = "quantization"
"""The key by which the checkpoint and the results of ``snn quantize`` are known."""


class _Levels(nn.Module):
    """Whole numbers from ``-top`` to ``top``, times a scale for each output. ``axis`` holds the outputs."""

    top: Any

    def __init__(self, weight: Tensor, top: float, axis: int = 0) -> None:
        super().__init__()
        self.shape = tuple(size if number == axis else 1 for number, size in enumerate(weight.shape))
        self.register_buffer("top", weight.new_tensor(top))

    def _levels(self, steps: Tensor) -> Tensor:
        near = bounded(steps, -self.top - 0.5, self.top + 0.5)  # The largest weight may grow, too.
        return through(steps.round().clamp(-self.top, self.top), near)


class Rounded(_Levels):
    """The scale is a fixed ``share`` of the weights' root mean square, and so follows them as they grow or decay."""

    share: Tensor
    weight_mask: Tensor | None

    def __init__(self, weight: Tensor, top: float, axis: int = 0, mask: Tensor | None = None) -> None:
        super().__init__(weight, top, axis)
        rows = weight.detach().movedim(axis, 0).to(working_dtype(weight))
        share = best_scale(rows, top).view(self.shape).to(rows) / self._size(weight)
        self.register_buffer("share", share.where(rows.flatten(1).any(1).view(self.shape), 2 / top))
        self.register_buffer("weight_mask", None if mask is None else mask != 0)

    def forward(self, weight: Tensor) -> Tensor:
        weight = weight if self.weight_mask is None else weight * self.weight_mask
        scale = self.share * self._size(weight)
        return (self._levels(weight / scale) * scale).to(weight.dtype)

    def _size(self, weight: Tensor) -> Tensor:
        others = [axis for axis, size in enumerate(self.shape) if size == 1]
        return weight.detach().to(working_dtype(weight)).square().mean(others, keepdim=True).sqrt().clamp_min(1e-15)


class Whole(_Levels):
    """One ``step`` of the real weight counts ``scale``. No output's weights add up to more than ``limit`` in size."""

    step: Tensor
    scale: Tensor
    limit: Tensor

    def __init__(self, weight: Tensor, top: float, step: Any = 1, scale: Any = 1, limit: Any = 1) -> None:
        super().__init__(weight, top)
        for name, value, shape in (("step", step, self.shape), ("scale", scale, self.shape), ("limit", limit, ())):
            self.register_buffer(name, weight.new_ones(shape))
            self.get_buffer(name).view(-1)[:] = value

    def forward(self, weight: Tensor) -> Tensor:
        levels = self._levels(weight / self.step)
        fixed = levels.detach()
        total = fixed.abs().reshape(len(fixed), -1).sum(1).view(self.shape) * self.scale
        return through(fixed.where(total <= self.limit, (fixed * self.limit / total).trunc()), levels) * self.scale


def best_scale(weight: Tensor, top: float) -> Tensor:
    """For each output. Up to 4 bits it pays to clip the largest weights. Those that fit already stay as they are."""
    if (found := small_integers(weight)) is not None and found[0].abs().max() <= top:
        return found[1]
    shares = torch.logspace(0, -0.8, 32 if top < 8 else 1, dtype=torch.float64, device=weight.device)
    return closest(weight, shares[:, None] * peaks(weight) / top, top)


def peaks(weight: Tensor) -> Tensor:
    """Each output's largest magnitude in float64, or where that is 0 one that serves as a scale."""
    peak = weight.flatten(1).abs().amax(1).double()
    return peak.where(peak > 0, peak.max().item() or 1.0)


def rounded(weight: Tensor, scale: Tensor, top: float) -> Tensor:
    """To whole numbers up to ``top``, times each output's ``scale``."""
    scale = scale.to(weight).view(-1, *[1] * (weight.dim() - 1))
    return (weight / scale).round().clamp(-top, top) * scale


def closest(weight: Tensor, scales: Tensor, top: float) -> Tensor:
    """Of several ``scales`` for each output, ``[N, outputs]``, that with the least squared error."""
    errors = [(rounded(weight, scale, top) - weight).flatten(1).square().sum(1) for scale in scales]
    return scales.gather(0, torch.stack(errors).argmin(0, keepdim=True))[0]


def plain_copy(model: Model) -> Model:
    """A copy whose synapses hold the tensors in effect, in place of masks and parametrisations."""
    model = copy_of(model)
    for layer in [layer for layer in model.modules() if isinstance(layer, Synapse | Transposed)]:
        for name in pruned_names(dir(layer)):
            prune.remove(layer, name)
        if parametrize.is_parametrized(layer):  # PyTorch's own removal would change the class that the original shares.
            lists: Any = layer.parametrizations
            layer.__class__ = parametrize.type_before_parametrizations(layer)
            del layer.parametrizations
            for name, made in lists.items():
                learns = any(parameter.requires_grad for parameter in made.parameters())
                layer.register_parameter(name, nn.Parameter(made().detach().clone(), learns))
    return model


def with_rounded_weights(model: Model, top: int) -> Model:
    """A copy, in which pruned weights stay 0."""
    small = plain_copy(model)
    if not (layers := {name: each for name, each in small.named_modules() if isinstance(each, Synapse | Transposed)}):
        raise InputError(f"{type(model).__name__} has no linear layer or convolution, so there is nothing to quantise.")
    for name, layer in layers.items():
        if "weight" in vars(layer):
            raise InputError(f"A hook makes the weight of {name}. Use torch.nn.utils.parametrizations in its place.")
        masks = [mask for key, mask in model.get_submodule(name).named_buffers() if key.endswith("weight_mask")]
        rounding = Rounded(layer.weight, top, int(isinstance(layer, Transposed)), *masks[:1])
        parametrize.register_parametrization(layer, "weight", rounding)
    known = [layer for layer in small.modules() if isinstance(layer, Synapse | Transposed | Norm | Neuron)]
    taken = set(nn.ModuleList(known).parameters())
    if left := [name for name, tensor in small.named_parameters() if tensor.dim() > 1 and tensor not in taken]:
        _log.warning("These belong to no linear layer or convolution, and are not quantised: %s.", ", ".join(left))
    return small


def round_like(model: nn.Module, state_dict: Mapping[str, Any]) -> None:
    """Give ``model`` the rounding that a saved ``state_dict`` has, so that it loads into it."""
    tensors = model.state_dict()
    for key, top in state_dict.items():
        found = re.fullmatch(r"((.*?)parametrizations\.(\w+)\.0\.)top", key)
        if found and (weight := tensors.get(found[2] + found[3])) is not None:
            layer = model.get_submodule(found[2].removesuffix("."))
            mask = torch.ones_like(weight) if f"{found[1]}weight_mask" in state_dict else None
            whole, axis = f"{found[1]}step" in state_dict, int(isinstance(layer, Transposed))
            rounding = Whole(weight, float(top)) if whole else Rounded(weight, float(top), axis, mask)
            parametrize.register_parametrization(layer, found[3], rounding)
