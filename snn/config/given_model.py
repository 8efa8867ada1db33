"""A model that the user has built, in the place of one that a config describes."""

import dataclasses
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from snn.config.objects import is_plain, object_node
from snn.config.options import plain
from snn.config.signatures import parameters
from snn.errors import InputError
from snn.layers.introspection import evaluating, written_in
from snn.layers.parameters import STARTS
from snn.models import Network
from snn.neurons.base import Neuron

ARCHITECTURE = "architecture"
"""The one key of such a model: a checksum of its layers, their sizes and their settings."""


class OneStep(nn.Module):
    """Behind a module that has averaged the steps itself, it makes ``[1, B, K]`` of ``[B, K]``."""

    def forward(self, x: Tensor) -> Tensor:
        return x[None]


@dataclass(frozen=True, eq=False)
class GivenModel:
    """The factory of such a model. It checks the module against the data, and puts it in a ``Network``."""

    module: nn.Module

    def __call__(
        self, input_shape: Sequence[int], num_classes: int, timesteps: int, encoder: nn.Module, architecture: str = ""
    ) -> Network:
        module, name = self.module, type(self.module).__name__
        if isinstance(module, Network) and not module._takes(input_shape):
            raise InputError(f"model takes samples of {list(module.input_shape)}, but they are {list(input_shape)}.")
        batch = 3 if timesteps == 2 else 2
        shape = [timesteps, batch, *input_shape]
        outputs = _probe(module, shape)
        found = list(outputs.shape) if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
        if found not in ([timesteps, batch, num_classes], [batch, num_classes]):
            raise InputError(
                f"model, a {name}, turns the input {shape} into {found}. The data has {num_classes} classes or "
                f"targets, so return [T, B, {num_classes}], or [B, {num_classes}] for the whole sequence."
            )
        if isinstance(module, Network):
            module.input_shape = tuple(input_shape)  # One for any image size has this one in its checkpoints.
            return module
        layers = {"body": module} | ({"one_step": OneStep()} if len(found) == 2 else {})
        return Network(layers, input_shape, timesteps, encoder)


def _probe(module: nn.Module, shape: list[int]) -> Any:
    like = next(module.parameters(), torch.empty(0))
    try:
        with evaluating(module):
            return module(like.new_zeros(shape), **({"per_step": True} if isinstance(module, Network) else {}))
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"model, a {type(module).__name__}, fails on a batch of the data, [T, B, ...] = {shape}: {error}. Check "
            "its sizes. A layer that knows no time axis goes in snn.OverTime."
        ) from error


def check_gives_steps(model: Network) -> None:
    if isinstance(getattr(model, "one_step", None), OneStep) and (model.padded or model.targets.each_step):
        need = "a target for each step needs" if model.targets.each_step else "leaving out the padding needs"
        raise InputError(f"model returns [B, K], but {need} the outputs at every step: return [T, B, K].")


def model_node(module: nn.Module) -> dict[str, Any]:
    """It does not depend on what training changes, so that a run resumes with the same module, trained or new."""
    if any(map(nn.parameter.is_lazy, module.parameters())):
        raise InputError("model has lazy layers, whose sizes are not known yet: call it on one batch first.")
    layers = [(name, type(layer).__name__, _settings(layer)) for name, layer in module.named_modules()]
    tensors = [
        (key, list(tensor.shape), tensor.requires_grad)
        for key, tensor in module.state_dict(keep_vars=True).items()
        if isinstance(tensor, Tensor)
    ]
    return object_node(module) | {ARCHITECTURE: hashlib.sha256(ascii([layers, tensors]).encode()).hexdigest()[:8]}


def _settings(layer: nn.Module) -> dict[str, Any]:
    """The arguments that a layer keeps, a neuron's fixed and initial values, and all that a user's layer has set."""
    settings, names = dict(getattr(layer, STARTS, {})), set(parameters(type(layer)))
    if not written_in(type(layer), "snn.", "torch."):
        names |= {name for name in vars(layer) if not name.startswith("_")}
    for name in sorted(names - {"backend", "training"}):
        value = getattr(layer, name, ...)
        if is_plain(value):
            settings[name] = plain(value)
        elif dataclasses.is_dataclass(value):
            settings[name] = type(value).__name__, [plain(item) for item in vars(value).values() if is_plain(item)]
        elif isinstance(layer, Neuron) and name in layer._buffers and isinstance(value, Tensor):
            settings[name] = value.tolist()
    if isinstance(layer, Neuron):  # such as a fixed time constant, which has another name than its argument
        settings |= {name: value.item() for name, value in layer.named_buffers(recurse=False) if value.dim() == 0}
    return settings
