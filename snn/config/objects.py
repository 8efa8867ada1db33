"""From a Python program's dicts, classes, modules and data to a request, and from a built model to its config."""

import copy
import dataclasses
import functools
import inspect
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset as TorchDataset

from snn.config.build import build_model
from snn.config.defaults import CHOICES, assign, current_defaults
from snn.config.modules import GivenModel, architecture, arguments, check_same, describe_layers, probe
from snn.config.options import OBJECT, OF_PYTORCH, TARGET, default_arguments, is_a_loss, kind_of, parameters
from snn.config.resolve import changed, given_sources, refuse_idle, resolve
from snn.config.schema import ARCHITECTURE, LAYERS, Request, flatten, shared_keys
from snn.data.dataset import Dataset
from snn.data.events import BINNING
from snn.data.images import pairs
from snn.data.readers import as_dataset, splits_of
from snn.data.splits.making import check_test_fraction
from snn.errors import InputError
from snn.interop.porting import check_needs_no_reset
from snn.layers.norms import Norm
from snn.models import Network
from snn.models.spec import Spec, Targets
from snn.neurons.base import Activation, neuron_layers
from snn.neurons.competitive import Competitive
from snn.neurons.recurrent import Recurrent
from snn.registry import NETWORK, PARTS, SUPPLIED, is_plain, plain

Described = tuple[dict[str, Any], Callable[..., Any] | None]
"""A group's node, and what its ``_target_`` stands for if it has one."""

_BUILT_ONCE = ("surrogate", "encoder", "loss", "scheduler", "rule")


@dataclass(frozen=True, eq=False)
class Ready:
    """The factory of something that is built already."""

    value: Any

    def __call__(self) -> Any:
        return copy.deepcopy(self.value) if isinstance(self.value, nn.Module) else self.value  # It may have weights.


@dataclass
class Given:
    """What a user's program asks for."""

    choices: dict[str, str] = field(default_factory=dict)
    """By group, its option."""
    keys: dict[str, Any] = field(default_factory=dict)
    """Dotted. A part of the user's has its ``_target_`` here."""
    objects: dict[str, Callable[..., Any]] = field(default_factory=dict)
    module: nn.Module | None = None

    @property
    def overrides(self) -> dict[str, Any]:
        """As the command line would have them."""
        return self.choices | self.keys

    def add(self, group: str, node: Mapping[str, Any], function: Callable[..., Any] | None) -> None:
        """A part that came as an object. A key that is given by itself wins."""
        for key, value in node.items():
            if key == "name" and group in CHOICES:
                self.choices[group] = value
            else:
                self.keys.setdefault(f"{group}.{key}", value)
        if function is not None:
            self.objects[group] = function

    def add_model(self, module: nn.Module) -> None:
        """A shipped family's goes by its config. Any other goes by a checksum."""
        check_needs_no_reset(module)
        built = [group for group in NETWORK if group != "encoder" or isinstance(module, Network)]
        refuse_idle(self.overrides, built, 'Leave that out, or give a function that builds the model as "model".')
        if others := {p.dtype for p in module.parameters() if p.is_floating_point()} - {torch.float32}:
            raise InputError(f"model has weights in {others.pop()}: give model.float(), and choose with precision.")
        self.module = module
        if isinstance(module, Network):
            told = "timesteps" not in module.spec.unknown
            if told and (steps := self.keys.setdefault("timesteps", module.timesteps)) != module.timesteps:
                raise InputError(
                    f"model was built with timesteps={module.timesteps}, but the run has {steps}: build it so."
                )
            with suppress(InputError):
                spec = checked_parts(module)
                for group in NETWORK:
                    self.add(group, spec.config[group], None)
                self.objects |= spec.objects
                return
        self.add("model", model_node(module), GivenModel(module))

    def add_data(self, data: Any) -> None:
        if chosen := [key for key in self.overrides if key in ("data", f"data.{TARGET}")]:
            raise InputError(f"The data is given twice, as {chosen[0]} in the config and as an object: keep one.")
        if callable(data):
            self.add("data", *describe_object("data", data))
            return
        if "data.root" in self.keys:
            raise InputError("data.root would have no effect, since the data is an object. Leave it out.")
        layout, group = self.keys.pop("data.layout", "auto"), self.keys.pop("data.group", None)
        binning = {key: self.keys.pop(f"data.{key}") for key in BINNING if f"data.{key}" in self.keys}
        dataset = _read(data, self.keys.get("timesteps"), layout, group, binning)
        if (fraction := self.keys.pop("data.test_fraction", None)) is not None:
            check_test_fraction(fraction)
            if dataset.test_fraction is None:
                raise InputError(
                    "data.test_fraction would have no effect, since the data has a test split. Leave it out."
                )
            dataset = dataclasses.replace(dataset, test_fraction=fraction)
        if dataset.train.sequence:
            self.keys.setdefault("timesteps", max(split.inputs.shape[1] for split in dataset.splits))
        self.add("data", {TARGET: f"{OBJECT}.data"}, Ready(dataset))

    def request(self, *, trust: bool) -> Request:
        # An object of the data's has no file, and gets the batch size and the epochs of arrays in one.
        choices, defaults = self.choices | ({"data": "arrays"} if "data" in self.objects else {}), current_defaults()
        values, usual = defaults.compose(choices), defaults.compose({})
        for group, function in (item for item in self.objects.items() if item[0] in values):
            # The keys that only the replaced option gave are not for the user's part, but an experiment's may be.
            values[group] = {
                key: value
                for key, value in values[group].items()
                if key in (*parameters(function), *shared_keys(group))
                and (group == "data" or value != usual[group].get(key, ...))
            }
        for key, value in self.keys.items():
            assign(values, key, value)
        overrides = self.overrides
        return Request(values, given_sources(overrides), choices, overrides, self.objects, self.module, trust)


def read_given(config: Mapping[str, Any], model: Any = None, data: Any = None) -> Given:
    """A model or data may stand in the ``config`` or beside it."""
    if not isinstance(config, Mapping):
        raise InputError(f'config is a {type(config).__name__}: give a dict, such as {{"trainer.epochs": 3}}.')
    config, built = dict(config), {}
    for group, value in (("model", model), ("data", data)):
        if value is not None and not isinstance(config.get(group, {}), Mapping):
            raise InputError(f"The {group} is given twice, in the config and as {group}=: keep one.")
        if value is None and not isinstance(config.get(group), Mapping):
            value = config.pop(group, None)
        if isinstance(value, nn.Module) or (group == "data" and not isinstance(value, str)):
            built[group] = value
        elif value is not None:
            config[f"{group}.name"] = value
    given, parts = Given(), dict[str, Any]()
    for key, value in flatten(config):
        key = key.lstrip("+")  # Nothing needs the command line's plus here.
        group = key.removesuffix(".name").removesuffix(f".{TARGET}")
        if key in given.overrides or group in parts:
            raise InputError(f"{key} is given twice: keep one.")
        if group.startswith(f"{LAYERS}.") and callable(value):
            parts[group] = value
        elif isinstance(value, str) and (group, value) in OF_PYTORCH:
            parts[group] = OF_PYTORCH[group, value]
        elif group not in CHOICES or (key.endswith(TARGET) and isinstance(value, str | None)):
            given.keys[key] = _plain(key, value)
        elif isinstance(value, str) or group == "experiment" or value is None:
            given.choices |= {} if group == "experiment" and value is None else {group: value}
        else:
            parts[group] = value
    if isinstance(neuron := parts.get("neuron"), functools.partial) and "surrogate" in neuron.keywords:
        if "surrogate" in parts or "surrogate" in given.choices:
            raise InputError("surrogate is given twice, by itself and in the neuron's partial: keep one.")
        keywords = dict(neuron.keywords)
        parts["surrogate"] = keywords.pop("surrogate")
        parts["neuron"] = functools.partial(neuron.func, *neuron.args, **keywords)
    for group, value in parts.items():
        given.add(group, *describe_object(kind_of(group), value))
    if (module := built.get("model")) is not None:
        given.add_model(module)
    if built.get("data") is not None:
        given.add_data(built["data"])
    return given


def _plain(key: str, value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.generic | np.ndarray) or (key == "data.group" and hasattr(value, "tolist")):
        return value.tolist()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Sequence):
        return [_plain(key, item) for item in value]
    raise InputError(
        f"{key} is a {type(value).__name__}, which a config cannot hold: give a number, a text, a path or a list. To "
        "hand a part an object, give the part as a functools.partial."
    )


def _read(data: Any, timesteps: int | None, layout: Any, group: Any, binning: dict[str, Any]) -> Dataset:
    """A reader names its axes itself, by calling ``from_arrays``. For an object, ``data.layout`` does."""
    if isinstance(data, Dataset) and layout != "auto":
        raise InputError("data.layout would have no effect, since the data is read already. Leave it out.")
    if isinstance(data, Dataset) or layout != "auto" or not all(map(_holds_sequences, splits_of(data).values())):
        return as_dataset(data, timesteps, layout, group, **binning)
    dataset = as_dataset(data, timesteps, "NTF", group, **binning)
    note = f"Each sample is read as a sequence [T, F]. For grey images, give data.layout=NHW. {dataset.note}"
    return dataclasses.replace(dataset, note=note.strip())


def _holds_sequences(split: object) -> bool:
    """In PyTorch an image has an axis for its channels, unless it is still raw bytes."""
    sample = next(pairs(split))[0] if isinstance(split, TorchDataset) else None
    return getattr(sample, "ndim", 0) == 2 and "uint8" not in str(getattr(sample, "dtype", ""))


def describe_object(group: str, value: Any) -> Described:
    """A built-in part goes by its name, and one that can be imported by its path, as on the command line."""
    if isinstance(value, functools.partial) and not (group == "loss" and is_a_loss(value)):
        keys = {key: plain(item) for key, item in value.keywords.items() if is_plain(item)}
        bound = {key: item for key, item in value.keywords.items() if key not in keys}
        if not (value.args or bound):
            node, function = describe_object(group, value.func)
            return node | keys, function
        return _object_node(value.func) | keys, functools.partial(value.func, *value.args, **bound)
    if name := _option(group, value):
        return {"name": name}, None
    if inspect.isclass(value) or (inspect.isroutine(value) and not (group == "loss" and is_a_loss(value))):
        imported = getattr(sys.modules.get(value.__module__), value.__name__, None) is value
        return {TARGET: f"{value.__module__}.{value.__name__}"} if imported else _object_node(value), value
    if group == "neuron" and isinstance(value, Sequence):
        raise InputError(f'neuron is a list. Name each layer that differs, as in {{"{LAYERS}.neuron2": snn.PLIF}}.')
    if group not in _BUILT_ONCE or isinstance(value, torch.optim.lr_scheduler.LRScheduler):
        raise InputError(
            f"{group} is a {type(value).__name__}, but the trainer builds each {group} itself. Give the name of an "
            "option, a class, or a functools.partial of one."
        )
    if name := _option(group, type(value)):
        return {"name": name} | _keys(group, default_arguments(type(value)) | arguments(value)), None
    return _object_node(value), Ready(value)


def _object_node(value: Any) -> dict[str, Any]:
    name = getattr(value, "__name__", type(value).__name__)
    return {TARGET: f"{OBJECT}.{name.strip('<>')}"}


def model_node(module: nn.Module) -> dict[str, Any]:
    return _object_node(module) | {ARCHITECTURE: architecture(module)}


def _option(group: str, value: Any) -> str | None:
    return next((name for name, builder in PARTS[group].items() if builder is value), None)


def _keys(group: str, given: Mapping[str, Any]) -> dict[str, Any]:
    return {key: plain(value) for key, value in given.items() if is_plain(value) and key not in SUPPLIED[group]}


def storable_spec(model: Network) -> Spec:
    """Its spec, as a checkpoint can build it again: by a family's config if that does, and else by its layers."""
    with suppress(InputError):
        return checked_parts(model)
    own = model.body if type(model) is Network and "body" in model._layer_names else model
    config = model.spec.config | {"model": model_node(own), "timesteps": model.timesteps}  # type: ignore[arg-type]
    # The layers hold the other parts.
    config |= {group: node for group, node in current_defaults().compose({}).items() if group in NETWORK[1:]}
    try:
        layers = describe_layers(model)
    except InputError:
        if ARCHITECTURE not in model.spec.config.get("model", ()) or model.spec.layers is not None:
            raise
        # It is a run's model with code of the user's, who gives the module again to load it.
        config, layers = model.spec.config | {"model": config["model"]}, None
    spec = model.spec.replace(config=config, layers=layers)
    outputs = probe(model, [model.timesteps, 2, *model.input_shape]).shape[:3][-1]
    if outputs == spec.outputs or spec.targets.shape:  # Only as many outputs as before fold into that shape.
        return spec
    # With another readout, the names and the units are no longer its own.
    return spec.replace(outputs=outputs, classes=None, targets=Targets(spec.targets.each_step))


def with_data(values: dict[str, Any], targets: Targets, config: Mapping[str, Any]) -> dict[str, Any]:
    """A whole config, from a model's own and from the keys that ``snn.save`` got."""
    trained, given = "data" in values, read_given(config)
    groups = ("data",) if trained else ("data", "task")
    if others := [key for key in given.overrides if key.partition(".")[0] not in groups]:
        raise InputError(f"config takes keys of {' and '.join(groups)} here, and not {others[0]}: the model has that.")
    if not ("data" in given.choices or f"data.{TARGET}" in given.keys):
        if trained:
            return changed(values, given.keys, {}, trust=False).values
        given.keys[f"data.{TARGET}"] = f"{OBJECT}.data"
    given.choices.setdefault("task", targets.task if targets.task in PARTS["task"] else "classification")
    checked = resolve(given.request(trust=False)).values
    return values | {"data": checked["data"]} if trained else checked | {"precision": "fp32"} | values


def parts_of(model: Network) -> Spec:
    """Its spec with a node for each group of the network. A family's are what its first layers were built with."""
    spec = model.spec
    if "model" not in spec.config or ARCHITECTURE in spec.config["model"]:
        raise InputError("it does not come from one of the families in snn.models")
    layers: dict[str, list[Any]] = {
        "encoder": [getattr(model, "coding", model.encoder)],
        "norm": [*(norm for norm in model.modules() if isinstance(norm, Norm) and type(norm) is not Norm), Norm(1)],
        "neuron": [layer for layer in neuron_layers(model).values() if not isinstance(layer, Competitive)],
        "surrogate": [layer.surrogate for layer in model.modules() if hasattr(layer, "surrogate")],
    }
    parts = {group: _described(group, each[0]) for group, each in layers.items() if each and group not in spec.config}
    config = spec.config | {group: node for group, (node, _) in parts.items()} | {"timesteps": model.timesteps}
    objects = {group: function for group, (_, function) in parts.items() if function is not None}
    return spec.replace(config=config, objects={**spec.objects, **objects})


def checked_parts(model: Network) -> Spec:
    """The same, with every key spelt out. Refused, with the first difference, unless it builds ``model`` again."""
    spec, keys = parts_of(model), (*NETWORK, "timesteps")
    values = current_defaults().compose({}) | {key: spec.config[key] for key in keys if key in spec.config}
    config = resolve(changed(values, {}, spec.objects, trust=False))
    with torch.random.fork_rng(devices=[]):
        check_same(model, build_model(config, spec.input_shape, spec.outputs or 0))
    return spec.replace(config=spec.config | {key: config.values[key] for key in keys}, layers=None)


def _described(group: str, layer: Any) -> Described:
    layer = layer.function if type(layer) is Activation else layer.neuron if type(layer) is Recurrent else layer
    (node, function), given = describe_object(group, type(layer)), arguments(layer)
    by_channel = [value for key in ("leak", "tau") if isinstance(value := given.get(key), Tensor) and value.dim()]
    shared = {
        "per_channel": given.get("channels") is not None,
        "per_step_threshold": given.get("threshold_steps") is not None,
        "per_channel_leak": bool(by_channel),
    }
    return node | _keys(group, given) | {key: True for key, on in shared.items() if on and group == "neuron"}, function
