"""The values of the keys that a user does not set. They are plain data, so that a run can record its own."""

import copy
import functools
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from snn.config.options import TARGET, default_arguments, parameters
from snn.config.schema import NEURON_ARGUMENTS, SETTINGS, SHARED_KEYS, Config, flatten
from snn.errors import UnknownKey, check_choice, suggest
from snn.registry import GROUPS, PARTS, SUPPLIED, plain

_PACKAGE = Path(__file__).parents[1]
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
CHOICES = (*GROUPS, "experiment")
"""The groups that have a folder of options there."""
_ALL = "all"


@dataclass(frozen=True)
class Defaults:
    """Two tables of dotted keys and their values, under ``all`` and under each option, such as ``neuron=lif``."""

    declared: dict[str, dict[str, Any]]
    """What the code declares."""
    files: dict[str, dict[str, Any]]
    """What the built-in config files put over that. A key that is a group chooses its option."""
    models: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By model, the neuron, norm and surrogate that it brings. Where there are none, no default follows anything."""
    followed: dict[str, Any] | None = None
    """What one run's data and model put over the files. See ``follow.py``."""

    def following(self, followed: dict[str, Any] | None) -> "Defaults":
        return replace(self, followed=followed)

    def compose(self, choices: Mapping[str, str]) -> dict[str, Any]:
        """The config with these options, as Hydra composes it from the built-in files."""
        chosen = {group: name for group, name in self.files[_ALL].items() if group in CHOICES}
        order, fixed, followed = list(chosen), dict(choices), self.followed or {}
        for group in reversed(order):  # An option can choose for the groups before its own.
            if (name := fixed.setdefault(group, chosen[group])) is not None:
                check_choice(group, name, self.options(group))
                fixed = {key: value for key, value in self.files[f"{group}={name}"].items() if key in CHOICES} | fixed
            if group == "experiment":
                fixed = {key: value for key, value in followed.items() if key in CHOICES} | fixed
        files = {group: self.files.get(f"{group}={fixed[group]}", {}) for group in order}
        experiment = files.pop("experiment")
        values: dict[str, Any] = {}
        for keys in (self.files[_ALL], *files.values(), experiment, followed):
            for key, value in keys.items():
                if key not in CHOICES:
                    assign(values, key, copy.deepcopy(value))
        return self.complete(values)

    def complete(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """``values`` with the declared keys that it lacks. A part of the user's gets only its group's shared keys."""
        values = {key: dict(node) if isinstance(node, Mapping) else node for key, node in values.items()}
        nodes = {group: node for group in GROUPS if isinstance(node := values.get(group), dict)}
        options = [f"{group}={node.get('name')}" for group, node in nodes.items() if node.get(TARGET) is None]
        for entry in (*options, _ALL):
            for key, value in self.declared.get(entry, {}).items():
                group, _, leaf = key.rpartition(".")
                node = values.setdefault(group, {}) if group else values
                if isinstance(node, dict):  # The schema refuses anything else.
                    node.setdefault(leaf, copy.deepcopy(value))
        return values

    def over(self, newer: "Defaults") -> "Defaults":
        """These, and from ``newer`` the options and keys that they do not know."""
        declared = {entry: keys | self.declared.get(entry, {}) for entry, keys in newer.declared.items()}
        files = newer.files | self.files | {_ALL: newer.files[_ALL] | self.files.get(_ALL, {})}
        return Defaults(declared, files, self.models and newer.models | self.models, self.followed)

    def options(self, group: str) -> list[str]:
        return [entry.partition("=")[2] for entry in self.files if entry.startswith(f"{group}=")]

    def owners(self) -> dict[str, list[str]]:
        """Every key of the built-in configs, with the options that have it."""
        found: dict[str, list[str]] = {key: [] for key in (*sorted(CHOICES), *self.declared[_ALL], *self.files[_ALL])}
        for entry, keys in self.files.items():
            group = entry.partition("=")[0]
            for key in keys | self.declared.get(f"{group}={keys.get(f'{group}.name')}", {}) if group in GROUPS else ():
                found.setdefault(key, []).append(entry)
        return found

    def refusal_of(self, key: str) -> UnknownKey:
        """The error for a key that the chosen options lack."""
        known = self.owners()
        if known.get(key):
            return UnknownKey(
                f"{key} is not a key of the chosen options. It belongs to {', '.join(known[key])}.", key=key
            )
        last = next((other for other in known if other.endswith(f".{key}")), None)
        hint = f"Did you mean {last}?" if last else suggest(key, known, list_all=False)
        return UnknownKey(f"{key} is not a key. {hint or 'snn train --help lists them all.'}", key=key)


@functools.cache
def current_defaults() -> Defaults:
    """Those of this release."""
    declared = {f"{group}={name}": _declared(group, name) for group in GROUPS for name in PARTS[group]}
    files = {f"{path.parent.name}={path.stem}": _file(path) for path in sorted(CONFIGS.glob("*/*.yaml"))}
    # Only a sweep of the command's takes the file's sweep_dir.
    common = {key: value for key, value in _file(CONFIGS / "train.yaml").items() if key != "sweep_dir"}
    models = {name: _brought(builder) for name, builder in PARTS["model"].items()}
    return Defaults({_ALL: dict(flatten(_shared()))} | declared, {_ALL: common} | files, models)


def registered(name: str) -> dict[str, Any] | None:
    """The declared defaults that a config file includes as ``registered_train`` or ``registered_GROUP_OPTION``."""
    shared = _shared()
    of_neurons = shared.pop("neuron")
    if name == "registered_train":
        return shared
    group, _, option = name.removeprefix("registered_").partition("_")
    if option not in PARTS.get(group, ()):
        return None
    taken = parameters(PARTS[group][option]).keys() if group == "neuron" else set()
    usable = {key: default for key, default in of_neurons.items() if taken & set(NEURON_ARGUMENTS[key])}
    return {group: {"name": option} | plain(default_arguments(PARTS[group][option], SUPPLIED[group])) | usable}


def option_files(group: str, folders: Collection[Path]) -> list[str]:
    return sorted({path.stem for folder in (CONFIGS, *folders) for path in (folder / group).glob("*.yaml")})


def read_yaml(text: str) -> Any:
    return yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def assign(values: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key."""
    *owners, leaf = key.split(".")
    for depth, owner in enumerate(owners, 1):
        if values.get(owner) is None:
            values[owner] = {}
        if not isinstance(values := values[owner], dict):
            raise UnknownKey(f"{key} is not a key. Did you mean {'.'.join(owners[:depth])}?", key=key)
    values[leaf] = value


def _shared() -> dict[str, Any]:
    nodes = {group: {key: default for key, (_, default) in keys.items()} for group, keys in SHARED_KEYS.items()}
    return plain(default_arguments(Config) | {group: default_arguments(of) for group, of in SETTINGS.items()} | nodes)


def _declared(group: str, name: str) -> dict[str, Any]:
    defaults = default_arguments(PARTS[group][name], (*SUPPLIED[group], *SHARED_KEYS.get(group, ())))
    return {f"{group}.{key}": plain(value) for key, value in defaults.items()}


def _brought(builder: Any) -> dict[str, Any]:
    """The defaults of a model's ``neuron`` and ``norm``, as options and keys."""
    taken = parameters(builder)
    neuron, norm = (getattr(taken.get(group), "default", None) for group in ("neuron", "norm"))
    keys = {"neuron": dict(getattr(neuron, "keywords", {}))}
    if surrogate := keys["neuron"].pop("surrogate", None):
        keys["surrogate"] = asdict(surrogate)
    parts = {"neuron": getattr(neuron, "func", neuron), "norm": norm, "surrogate": type(surrogate)}
    options = {group: name for group, part in parts.items() for name, known in PARTS[group].items() if known is part}
    return options | dict(flatten(plain(keys)))


def _file(path: Path) -> dict[str, Any]:
    text = path.read_text(encoding="utf-8")
    node = read_yaml(text)
    keys: dict[str, Any] = {}
    for entry in node.pop("defaults", ()):
        if isinstance(entry, dict):
            keys |= {group.removeprefix("override /"): name for group, name in entry.items()}
        elif not entry.startswith(("/registered_", "_self_")):  # another option of its group
            keys |= _file(path.with_stem(entry))
    node.pop("hydra", None)
    if path.parent != CONFIGS and "@package _global_" not in text:
        node = {path.parent.name: node}
    for name, value in node.items():
        keys |= {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
    return keys
