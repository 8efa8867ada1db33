"""A config as the overrides that a user would type, and which of them vary among runs."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from snn.config.options import TARGET
from snn.config.schema import flatten, neutral_keys, with_defaults
from snn.registry import PARTS

Settings = dict[str, str]

OPTIONS = ("data", *(group for group in PARTS if group != "data"))
"""The keys whose value is an option of a config group."""
_SET_FROM_OUTSIDE = {"timesteps": "neuron", "trainer.epochs": "data"}


def read_settings(config: Mapping[str, Any]) -> Settings:
    """All that decides a run's result, but for the seed. ``optimizer.name`` becomes ``optimizer``."""
    skipped = neutral_keys(config) | {"seed"}
    leaves = {key: value for key, value in flatten(with_defaults(config)) if key not in skipped}
    for group in OPTIONS:
        name, target = leaves.pop(f"{group}.name", None), leaves.pop(f"{group}.{TARGET}", None)
        if target or name:
            leaves[group] = target or name
    return {key: spell(value) for key, value in leaves.items()}


def spell(value: Any) -> str:
    """One spelling for each value, so that ``1`` and ``1.0`` are the same setting."""
    if isinstance(value, list | tuple):
        return f"[{','.join(map(spell, value))}]"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)


def varying_keys(runs: Sequence[Settings]) -> list[str]:
    """The keys that tell the runs apart. One that changes only along with its group's option is not among them."""
    keys = []
    for key in dict.fromkeys([*OPTIONS, *(key for settings in runs for key in settings)]):
        owner, values = _owner(key), defaultdict(set)
        for settings in runs:
            values[settings.get(owner)].add(settings.get(key))
        if any(len(under_one_option) > 1 for under_one_option in values.values()):
            keys.append(key)
    return keys


def implied(runs: Sequence[Settings], keys: Sequence[str]) -> dict[str, Settings]:
    """By option, the values that differ from another option's and have no column: ``optimizer=sgd`` and its rate."""
    brought: dict[str, Settings] = defaultdict(dict)
    for key in dict.fromkeys(key for settings in runs for key in settings if key not in keys):
        owner = _owner(key)
        values = {f"{owner}={settings.get(owner)}": settings[key] for settings in runs if key in settings}
        if len(set(values.values())) > 1:
            for option, value in values.items():
                brought[option][key] = value
    return brought


def _owner(key: str) -> str:
    """The config group whose option gives the key its value, or nothing."""
    return _SET_FROM_OUTSIDE.get(key, key.partition(".")[0] if "." in key else "")


def label(settings: Settings, keys: Iterable[str]) -> str:
    return ", ".join(f"{key}={settings[key]}" for key in keys if key in settings)


def natural_order(value: str) -> tuple[float, str]:
    """Numbers by size, and then text."""
    try:
        number = float(value)
    except ValueError:
        return math.inf, value
    return number if math.isfinite(number) else math.inf, value
