"""Finding the group that each group is compared with."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import yaml

from snn.errors import InputError, suggest
from snn.report.groups import Group, Sweep
from snn.report.settings import Settings, label, natural_order, spell


@dataclass(frozen=True)
class Baseline:
    settings: Settings = field(default_factory=dict)
    counterparts: dict[Group, Group] = field(default_factory=dict)
    unmatched: list[Group] = field(default_factory=list)
    """The groups with no counterpart, or with several."""


def find_baseline(sweep: Sweep, arguments: Sequence[str]) -> Baseline:
    """Pair each group with the one that has the ``KEY=VALUE`` arguments and agrees with it on the other keys."""
    if not arguments or not sweep.groups:
        return Baseline()
    fixed: Settings = {}
    for argument in arguments:
        key, value = _read(sweep, argument)
        if fixed.setdefault(key, value) != value:
            raise InputError(f"--baseline gives {key} two values, {fixed[key]} and {value}. Give one.")
    bases = [group for group in sweep.groups if fixed.items() <= group.settings.items()]
    if not bases:
        raise InputError(f"No finished run has all of --baseline {label(fixed, fixed)}. Give the values of one group.")
    rest = [key for key in sweep.keys if key not in fixed]
    counterparts, unmatched = {}, []
    for group in (group for group in sweep.groups if group not in bases):
        matches = [base for base in bases if _agree(group.settings, base.settings, rest)]
        if len(matches) == 1:
            counterparts[group] = matches[0]
        else:
            unmatched.append(group)
    return Baseline(fixed, counterparts, unmatched)


def _agree(one: Settings, other: Settings, keys: Sequence[str]) -> bool:
    return all(one[key] == other[key] for key in keys if key in one and key in other)


def _read(sweep: Sweep, argument: str) -> tuple[str, str]:
    key, equals, text = argument.partition("=")
    if not equals:
        raise InputError(f"--baseline {argument} is not KEY=VALUE. Put the folders before --baseline.")
    key = key.removesuffix(".name") if key.removesuffix(".name") in sweep.keys else key
    if key not in sweep.keys:
        hint = suggest(key, sweep.keys) or "No key does, so leave --baseline out."
        raise InputError(f"--baseline {key} is not one of the keys that vary among these runs. {hint}")
    values = {group.settings[key] for group in sweep.groups if key in group.settings}
    exact = {sweep.shown({key: value})[key]: value for value in values} | {value: value for value in values}
    for spelling in _spellings(text):  # As the table rounds it, too.
        if spelling in exact:
            return key, exact[spelling]
    listed = ", ".join(sorted(values, key=natural_order)) or "none"
    raise InputError(f"No finished run has --baseline {key}={text}. Give one of their values: {listed}.")


def _spellings(text: str) -> list[str]:
    """As typed, and as a config would hold it: ``1e-3`` is ``0.001``, and ``False`` is ``false``."""
    spellings = [text]
    with suppress(ValueError):
        spellings.append(spell(float(text)))
    with suppress(yaml.YAMLError, ValueError):
        spellings.append(spell(yaml.safe_load(text)))
    return spellings
