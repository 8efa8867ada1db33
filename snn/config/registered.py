"""The defaults of the schema and of the parts, as the configs that the files in ``configs/`` include by name."""

from typing import Any

from snn.config.parts import NEURON_ARGUMENTS
from snn.config.schema import part_defaults, shared_defaults
from snn.config.signatures import parameters
from snn.registry import PARTS


def registered(name: str) -> dict[str, Any] | None:
    """The config ``registered_train`` or ``registered_GROUP_OPTION``, from its top, if there is one."""
    shared = shared_defaults()
    of_neurons = shared.pop("neuron")
    if name == "registered_train":
        return shared
    group, _, option = name.removeprefix("registered_").partition("_")
    if option not in PARTS.get(group, ()):
        return None
    taken = parameters(PARTS[group][option]).keys() if group == "neuron" else set()
    usable = {key: default for key, default in of_neurons.items() if taken & set(NEURON_ARGUMENTS[key])}
    return {group: {"name": option} | part_defaults(group, option) | usable}
