"""Which settings vary among runs, and how to show them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from snn.config.schema import Settings, spell
from snn.registry import PARTS

OPTIONS = ("data", *(group for group in PARTS if group != "data"))
"""The keys whose value is an option of a config group."""
_DIGITS, _TYPED_DIGITS = 3, 6
_SET_FROM_OUTSIDE = {"timesteps": "neuron", "trainer.epochs": "data"}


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
    """By option, the values that have no column and that another option changes or lacks, as SGD has a momentum."""
    brought: dict[str, Settings] = defaultdict(dict)
    for key in dict.fromkeys(key for settings in runs for key in settings if key not in keys):
        owner = _owner(key)
        values = {f"{owner}={settings.get(owner, 'none')}": settings[key] for settings in runs if key in settings}
        if len({settings.get(key) for settings in runs}) > 1:
            for option, value in values.items():
                brought[option][key] = value
    return brought


def _owner(key: str) -> str:
    """The config group whose option gives the key its value, or nothing."""
    return _SET_FROM_OUTSIDE.get(key, key.partition(".")[0] if "." in key else "")


def short_spellings(runs: Sequence[Settings]) -> dict[str, dict[str, str]]:
    """By key, its long numbers with the fewest digits, from three on, that keep all of its values apart."""
    spellings = {}
    for key in dict.fromkeys(key for settings in runs for key in settings):
        values = {settings[key] for settings in runs if key in settings}
        for digits in range(_DIGITS, 18):
            short = {value: _rounded(value, digits) for value in values}
            if len(set(short.values())) == len(values):
                spellings[key] = short
                break
    return spellings


def _rounded(value: str, digits: int) -> str:
    """What a person has typed, such as 0.9995, stays as it is."""
    if value.startswith("[") and value.endswith("]"):
        return f"[{','.join(_rounded(item, digits) for item in value[1:-1].split(','))}]"
    number = re.fullmatch(r"-?(\d+)\.(\d+)(e[-+]\d+)?", value)
    if number is None or len((number[1] + number[2]).lstrip("0")) <= _TYPED_DIGITS:
        return value
    return spell(float(f"{float(value):.{digits}g}"))


def label(settings: Settings, keys: Iterable[str]) -> str:
    return ", ".join(f"{key}={settings[key]}" for key in keys if key in settings)


def natural_order(value: str) -> tuple[float, str]:
    """Numbers by size, and then text."""
    try:
        number = float(value)
    except ValueError:
        return math.inf, value
    return number if math.isfinite(number) else math.inf, value
