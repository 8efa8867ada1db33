"""A config from Python. Hydra composes the options, and sees no other value, so that none is parsed or resolved."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from snn.api.isolation import own_hydra
from snn.api.keys import CONFIGS, options, unknown_key
from snn.config.objects import describe_object
from snn.config.options import TARGET
from snn.config.parts import SHARED_KEYS
from snn.config.signatures import parameters
from snn.data.splits import DataSettings
from snn.errors import InputError, check_choice
from snn.registry import PARTS


@dataclass
class Request:
    """What a user's dict asks for."""

    choices: dict[str, str] = field(default_factory=dict)
    """By group, its option."""
    keys: dict[str, Any] = field(default_factory=dict)
    """Dotted. A part of the user's has its ``_target_`` here."""
    objects: dict[str, Callable[..., Any]] = field(default_factory=dict)

    @property
    def overrides(self) -> dict[str, Any]:
        """As the command line would have them."""
        return self.choices | self.keys

    def mentions(self, group: str) -> list[str]:
        return [key for key in self.overrides if key.partition(".")[0] == group]

    def add(self, group: str, node: Mapping[str, Any], function: Callable[..., Any] | None) -> None:
        """A part that came as an object. A key that is given by itself wins."""
        for key, value in node.items():
            if key == "name":
                self.choices[group] = value
            else:
                self.keys.setdefault(f"{group}.{key}", value)
        if function is not None:
            self.objects[group] = function

    def compose(self) -> dict[str, Any]:
        # An object of the data's has no file, and gets the batch size and the epochs of arrays in one.
        values = compose_options(self.choices | ({"data": "arrays"} if "data" in self.objects else {}))
        usual = compose_options({}) if self.objects.keys() - {"data"} else values
        for group, function in self.objects.items():
            kept = {*parameters(function), *SHARED_KEYS.get(group, ())}
            kept |= {setting.name for setting in dataclasses.fields(DataSettings) if group == "data"}
            # The keys that only the replaced option gave are not for the user's part, but an experiment's may be.
            values[group] = {
                key: value
                for key, value in values[group].items()
                if key in kept and (group == "data" or value != usual[group].get(key, ...))
            }
        for key, value in self.keys.items():
            *owners, leaf = key.split(".")
            node = values
            for owner in owners:
                if not isinstance(node := node.setdefault(owner, {}), dict):
                    raise unknown_key(key)
            node[leaf] = value
        return values

    def explain(self, error: InputError, values: Mapping[str, Any]) -> InputError:
        """Of a key that the chosen options lack, say what the command line says."""
        named, refused, _ = str(error).partition(" is not a key.")
        key = next((key for key in self.keys if f"{key}.".startswith(f"{named}.")), None)
        node = values.get(named.partition(".")[0])
        known = values["finetune"] is None and not (isinstance(node, Mapping) and TARGET in node)
        return unknown_key(key) if refused and key and (known or "." not in named) else error


def read_request(config: Mapping[str, Any]) -> Request:
    check_is_dict(config)
    request, parts = Request(), {}
    for key, value in _leaves(config):
        group = key.removesuffix(".name").removesuffix(f".{TARGET}")
        if key in request.overrides or group in parts:
            raise InputError(f"{key} is given twice: keep one.")
        if group not in (*PARTS, "experiment") or (key.endswith(TARGET) and isinstance(value, str | None)):
            request.keys[key] = _plain(key, value)
        elif isinstance(value, str) or group == "experiment" or value is None:
            request.choices |= {} if group == "experiment" and value is None else {group: value}
        else:
            parts[group] = value
    if isinstance(neuron := parts.get("neuron"), functools.partial) and "surrogate" in neuron.keywords:
        if "surrogate" in parts or "surrogate" in request.choices:
            raise InputError("surrogate is given twice, by itself and in the neuron's partial: keep one.")
        keywords = dict(neuron.keywords)
        parts["surrogate"] = keywords.pop("surrogate")
        parts["neuron"] = functools.partial(neuron.func, *neuron.args, **keywords)
    for group, value in parts.items():
        request.add(group, *describe_object(group, value))
    return request


def check_is_dict(config: object) -> None:
    if not isinstance(config, Mapping):
        raise InputError(f'config is a {type(config).__name__}: give a dict, such as {{"trainer.epochs": 3}}.')


def compose_options(choices: Mapping[str, Any]) -> dict[str, Any]:
    """The built-in config, with these options of its groups."""
    for group, name in choices.items():
        check_choice(group, name, options(group))
    with own_hydra(), initialize_config_dir(str(CONFIGS), version_base="1.3"):
        node = compose("train", [f"{group}={name}" for group, name in choices.items()])
        node.sweep_dir = None  # Only a sweep of the command's takes that default.
        return OmegaConf.to_container(node, resolve=True)  # type: ignore[return-value]


def _leaves(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        name = f"{prefix}{key}".lstrip("+")  # Nothing needs the command line's plus here.
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{name}.")
        else:
            yield name, value


def _plain(key: str, value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Sequence):
        return [_plain(key, item) for item in value]
    raise InputError(
        f"{key} is a {type(value).__name__}, which a config cannot hold: give a number, a text, a path or a list. To "
        "hand a part an object, give the part as a functools.partial."
    )
