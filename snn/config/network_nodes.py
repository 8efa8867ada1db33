"""The config that builds a given model of a shipped family again."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from snn.config.building import build_model
from snn.config.objects import Described, describe_object, is_plain, keys_of
from snn.config.options import Objects, plain
from snn.config.parts import NETWORK, SUPPLIED
from snn.config.schema import parse_config
from snn.config.signatures import parameters
from snn.errors import InputError
from snn.layers.norms import Norm
from snn.models import Network
from snn.neurons.base import Activation, neuron_layers
from snn.neurons.recurrent import Recurrent
from snn.registry import Recipe

_ANY_OPTIONS = {
    "neuron": "lif",
    "surrogate": "triangle",
    "loss": "mse",
    "optimizer": "sgd",
    "scheduler": "constant",
    "data": "mnist",
}
"""For the groups that a config needs, and on which the model does not depend."""
_INCIDENTAL = ("training", "backend", "recompute", "gather")  # They say how a layer runs, and not what it computes.


def network_nodes(model: Network) -> tuple[dict[str, Any], Objects, int]:
    """A guess from the family's arguments and the first layers, with the user's parts and the number of outputs."""
    recipe, origin = getattr(model, "_recipe", None), getattr(model, "_origin", None)
    if origin is not None and origin.objects is not None:  # It was built from a checkpoint's config.
        nodes = {group: origin.values[group] for group in NETWORK} | {"timesteps": model.timesteps}
        return nodes, origin.objects, len(model.classes or ())
    if not isinstance(recipe, Recipe):
        raise InputError("it does not come from one of the families in snn.models")
    keys = {key: plain(value) for key, value in recipe.arguments.items() if key not in SUPPLIED["model"]}
    parts: dict[str, Described] = {"model": ({"name": recipe.name} | keys, None)}
    parts["encoder"] = _described("encoder", getattr(model, "coding", model.encoder))
    norms = [layer for layer in model.modules() if isinstance(layer, Norm) and type(layer) is not Norm]
    parts["norm"] = _described("norm", next(iter(norms), Norm(1)), recipe.arguments.get("norm"))
    for layer in list(neuron_layers(model).values())[:1]:
        parts["neuron"] = _neuron(layer, recipe.arguments.get("neuron"))
    for surrogate in [layer.surrogate for layer in model.modules() if hasattr(layer, "surrogate")][:1]:
        parts["surrogate"] = _described("surrogate", surrogate)
    nodes = {group: node for group, (node, _) in parts.items()} | {"timesteps": model.timesteps}
    objects = {group: function for group, (_, function) in parts.items() if function is not None}
    return nodes, objects, recipe.arguments["num_classes"]


def rebuilding_nodes(model: Network, nodes: Mapping[str, Any], objects: Objects, outputs: int) -> dict[str, Any]:
    """``nodes`` spelt out. They are refused, with the first difference, unless they build the like of ``model``."""
    others = {group: {"name": name} for group, name in _ANY_OPTIONS.items()} | {"trainer": {"epochs": 1}}
    config = parse_config(others | dict(nodes), trust=False, objects=objects)
    with torch.random.fork_rng(devices=[]):
        rebuilt = build_model(config, model.input_shape, outputs)
    ours, theirs = dict(_facts(model, rebuilt)), dict(_facts(rebuilt, rebuilt))
    for key in ours | theirs:
        if ours.get(key) != theirs.get(key):
            raise InputError(f"its {key} is {ours.get(key, 'absent')}, but would be {theirs.get(key, 'absent')}")
    return {key: config.values[key] for key in (*NETWORK, "timesteps")}


def _described(group: str, instance: Any, factory: Any = None) -> Described:
    """A ``functools.partial`` knows arguments that the instance keeps in another form."""
    node, function = describe_object(group, type(instance))
    inner = instance.neuron if isinstance(instance, Recurrent) else instance
    keys, taken = keys_of(group, inner), parameters(type(instance))
    if isinstance(factory, functools.partial) and factory.func is type(instance):
        given = {key: plain(value) for key, value in factory.keywords.items() if is_plain(value)}
        keys |= {key: value for key, value in given.items() if key not in SUPPLIED.get(group, ())}
    if "inclusive" in taken and keys.get("inclusive") == taken["inclusive"].default:  # A config has null for that.
        del keys["inclusive"]
    return node | {key: value for key, value in keys.items() if key in taken}, function


def _neuron(layer: nn.Module, factory: Callable[..., Any] | None) -> Described:
    if type(layer) is Activation:
        return _described("neuron", layer.function)
    node, function = _described("neuron", layer.neuron if type(layer) is Recurrent else layer, factory)
    inner = layer.neuron if isinstance(layer, Recurrent) else layer
    taken, tensors = parameters(type(inner)), inner.state_dict()
    by_step, axes = getattr(inner, "_threshold_by_step", False), tensors.get("threshold", torch.empty(())).dim()
    leaks = [tensors[name] for name in ("leak", "leak_logit") if name in tensors]
    shared = {
        "per_step_threshold": by_step,
        "per_channel": "channels" in taken and axes > by_step,
        "per_channel_leak": any(leak.dim() for leak in leaks),
    }
    return node | {key: True for key, value in shared.items() if value}, function


def _facts(model: nn.Module, rebuilt: nn.Module) -> Iterator[tuple[str, Any]]:
    """An attribute that a user has attached to a layer, and that a new one lacks, is none of them."""
    new = dict(rebuilt.named_modules())
    for name, layer in model.named_modules():
        yield name or "class", type(layer)
        if "forward" in vars(layer):
            yield f"{name}.forward".removeprefix("."), "replaced"
        for key, value in vars(layer).items() if name in new and name else ():
            if key in vars(new[name]) and key not in _INCIDENTAL and (setting := _setting(key, value)) is not None:
                yield f"{name}.{key}", setting
    learnt = dict(model.named_parameters(remove_duplicate=False))
    for key, tensor in model.state_dict().items():
        if isinstance(tensor, Tensor):
            yield key, f"a {'parameter' if key in learnt else 'buffer'} of {list(tensor.shape)}"


def _setting(key: str, value: Any) -> Any:
    if is_plain(value):
        return plain(value)
    if key == "surrogate" or (dataclasses.is_dataclass(value) and not key.startswith("_")):
        return type(value), {name: plain(item) for name, item in vars(value).items() if is_plain(item)}
    return None
