"""Weights of a few bits. A parametrisation rounds a real weight at each call, so training goes on through it."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune

from snn.errors import InputError
from snn.graph.nodes import small_integers
from snn.layers.introspection import Model, copy_of, pruned_names
from snn.layers.synapses import Synapse, Transposed
from snn.ops.fixed_point import through
from snn.ops.reference import bounded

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

    def __init__(self, weight: Tensor, top: float, axis: int = 0) -> None:
        super().__init__(weight, top, axis)
        rows = weight.detach().movedim(axis, 0)
        share = best_scale(rows, top).view(self.shape).to(weight) / self._size(weight)
        self.register_buffer("share", share.where(rows.flatten(1).any(1).view(self.shape), 2 / top))

    def forward(self, weight: Tensor) -> Tensor:
        scale = self.share * self._size(weight)
        return self._levels(weight / scale) * scale

    def _size(self, weight: Tensor) -> Tensor:
        others = [axis for axis, size in enumerate(self.shape) if size == 1]
        return weight.detach().square().mean(others, keepdim=True).sqrt().clamp_min(1e-15)


class Whole(_Levels):
    """One ``step`` of the real weight counts ``scale``. No output's weights add up to more than ``limit`` in size."""

    step: Tensor
    scale: Tensor
    limit: Tensor

    def __init__(self, weight: Tensor, top: float, axis: int = 0) -> None:
        super().__init__(weight, top, axis)
        for name, shape in (("step", self.shape), ("scale", self.shape), ("limit", ())):
            self.register_buffer(name, weight.new_ones(shape))

    def hold(self, *values: Any) -> "Whole":
        for buffer, value in zip((self.step, self.scale, self.limit), values, strict=True):
            buffer.view(-1)[:] = value
        return self

    def forward(self, weight: Tensor) -> Tensor:
        levels = self._levels(weight / self.step)
        fixed = levels.detach()
        total = fixed.abs().reshape(len(fixed), -1).sum(1).view(self.shape) * self.scale
        return through(fixed.where(total <= self.limit, (fixed * self.limit / total).trunc()), levels) * self.scale


def best_scale(weight: Tensor, top: float) -> Tensor:
    """For each output. Up to 4 bits it pays to clip the largest weights. Those that fit already stay as they are."""
    if (found := small_integers(weight)) is not None and found[0].abs().max() <= top:
        return found[1]
    peak = weight.flatten(1).abs().amax(1).double()
    shares = torch.logspace(0, -0.8, 32 if top < 8 else 1, dtype=peak.dtype, device=peak.device)
    return closest(weight, shares[:, None] * peak.where(peak > 0, peak.max()) / top, top)


def closest(weight: Tensor, scales: Tensor, top: float) -> Tensor:
    """Of several ``scales`` for each output, ``[N, outputs]``, that with the least squared error."""
    rows = weight.flatten(1)
    errors = [((rows / s).round().clamp(-top, top) * s - rows).square().sum(1) for s in scales.to(rows)[..., None]]
    return scales.gather(0, torch.stack(errors).argmin(0, keepdim=True))[0]


def plain_copy(model: Model) -> Model:
    """A copy whose synapses hold the tensors in effect, in place of masks and parametrisations."""
    model = copy_of(model)
    for layer in [layer for layer in model.modules() if isinstance(layer, Synapse | Transposed)]:
        for name in pruned_names(
            dict(layer.named_parameters(recurse=False)) | dict(layer.named_buffers(recurse=False))
        ):
            prune.remove(layer, name)
        if parametrize.is_parametrized(layer):  # PyTorch's own removal would change the class that the original shares.
            tensors = {name: getattr(layer, name) for name in layer.parametrizations}  # type: ignore[union-attr]
            layer.__class__ = parametrize.type_before_parametrizations(layer)
            del layer.parametrizations
            for name, tensor in tensors.items():
                layer.register_parameter(name, nn.Parameter(tensor.detach().clone()))
    return model


def round_weights(model: nn.Module, top: int) -> None:
    if not (layers := [layer for layer in model.modules() if isinstance(layer, Synapse | Transposed)]):
        raise InputError(f"{type(model).__name__} has no linear layer or convolution, so there is nothing to quantise.")
    for layer in layers:
        _add(Rounded, layer, "weight", top)


def round_like(model: nn.Module, state_dict: Mapping[str, Any]) -> None:
    """Give ``model`` the rounding that a saved ``state_dict`` has, so that it loads into it."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for key, top in state_dict.items():
        found = re.fullmatch(r"(.*?)parametrizations\.(\w+)\.0\.top", key)
        if found and found[1] + found[2] in parameters:
            kind = Whole if f"{key.removesuffix('top')}step" in state_dict else Rounded
            _add(kind, model.get_submodule(found[1].removesuffix(".")), found[2], float(top))


def _add(kind: type[_Levels], layer: nn.Module, name: str, top: float) -> None:
    rounding = kind(getattr(layer, name), top, axis=int(isinstance(layer, Transposed)))
    parametrize.register_parametrization(layer, name, rounding)
