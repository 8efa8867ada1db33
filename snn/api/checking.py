"""From composed values to the checked config of a run, for ``snn train`` and ``snn.fit`` alike."""

from collections.abc import Collection, Mapping
from typing import Any

from snn.api.keys import default_options
from snn.cluster import placement
from snn.config.building import validate_config
from snn.config.options import TARGET, Objects
from snn.config.parts import NETWORK
from snn.config.schema import Config, parse_config, with_defaults
from snn.config.signatures import parameters
from snn.errors import InputError
from snn.runs.finetune import INHERITED, inherit, is_inherited
from snn.runs.inherited import given_state
from snn.train.progress import log_to_console


def checked_config(
    values: dict[str, Any], overrides: Collection[str], *, trust: bool, objects: Objects | None = None
) -> Config:
    """``overrides`` are the keys and groups that the user gave. ``trust`` is in the run that ``finetune`` names."""
    given = list(overrides)
    if values.get("finetune") is not None and not is_inherited(values):
        given += _set_by_files(values)
        values = inherit(values, given, objects or {}, trust=trust)
    try:
        config = parse_config(values, trust=True, objects=objects)
    except InputError as error:
        raise _with_experiment(error, overrides) from None
    if config.init_from is not None:
        given += _departing(config) if config.finetune is None else []  # What came with the weights is not given.
        skip = {*config.init_skip, *given_state(config, given)}
        config = parse_config(values | {"init_skip": sorted(skip)}, trust=True, objects=objects)
    with log_to_console(placement().rank == 0):
        validate_config(config)
    return config


def _with_experiment(error: InputError, overrides: Collection[str]) -> InputError:
    """An experiment's keys stay when the user chooses another option for their group."""
    key, refused, _ = str(error).partition(" is not a key.")
    group = key.partition(".")[0]
    if not refused or key in overrides or not {"experiment", group} <= set(overrides):
        return error
    return InputError(
        f"The experiment sets {key}, which the chosen {group} does not have. Give the experiment's other settings by "
        f"themselves, or on the command line remove this one with '~{key}'."
    )


def _departing(config: Config) -> list[str]:
    """The keys of the neuron and the norm that a config file gives by leaving their defaults."""
    keys = []
    for part in (config.neuron, config.norm):
        values = part.options | part.shared
        declared = parameters(part.function).values()
        keys += [f"{part.group}.{p.name}" for p in declared if values.get(p.name, p.default) != p.default]
    return keys


def _set_by_files(values: Mapping[str, Any]) -> list[str]:
    """The options, and the network's keys, that depart from those of a bare ``snn train``."""
    keys, usual = [], default_options()
    for group in INHERITED:
        if not isinstance(node := values.get(group), Mapping):
            continue
        if node.get(TARGET) is not None or node.get("name", usual[group]) != usual[group]:
            keys.append(group)
        if group in NETWORK:
            defaults = with_defaults({group: {"name": node.get("name")}})[group]
            keys += [f"{group}.{key}" for key, value in node.items() if value != defaults.get(key, ...)]
    return keys
