"""The defaults of the schema and of the parts, as Hydra configs. The files in ``configs/`` include them by name."""

from typing import Any

from hydra.core.config_store import ConfigStore

from snn.config.schema import part_defaults, shared_defaults
from snn.config.signatures import parameters
from snn.registry import PARTS


def registered() -> dict[str, dict[str, Any]]:
    """By the name under which a file includes it: a config, from its top."""
    shared = shared_defaults()
    per_channel = shared.pop("neuron")
    configs = {"registered_train": shared}
    for group, table in PARTS.items():
        for name, function in table.items():
            has_channels = group == "neuron" and "channels" in parameters(function)
            node = {"name": name} | part_defaults(group, name) | (per_channel if has_channels else {})
            configs[f"registered_{group}_{name}"] = {group: node}
    return configs


def store_defaults() -> None:
    for name, config in registered().items():
        ConfigStore.instance().store(name, config, package="_global_", provider="snn")
