"""The config of a run that starts from old weights, which bring values of their own."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from snn.config.options import TARGET
from snn.config.parts import NETWORK
from snn.config.schema import Config, differences, flatten, with_defaults
from snn.layers.batch_norms import TdBN
from snn.models import Network
from snn.neurons.base import declared_values

_STATE = {name: name for name in ("threshold", "leak", "slope", "clip", "bits", "keep")} | {"tau": "leak_logit"}
"""The keys under ``neuron`` that a ``state_dict`` holds too, with their names there."""
_COMPUTING = (*NETWORK, "timesteps")


def given_state(config: Config, keys: Collection[str]) -> list[str]:
    """Of config keys that the user gave, those that are in a ``state_dict`` too, where the user's value must win."""
    names = {f"neuron.{key}": name for key, name in _STATE.items()}
    if config.norm.function is TdBN:
        names |= {"norm.alpha": "gain", "norm.threshold": "gain"}
    return [state for key, state in names.items() if key in keys]


def is_in_weights(key: str) -> bool:
    """Whether a config key says only how tensors of the ``state_dict`` begin, or that they learn."""
    group, _, name = key.partition(".")
    return (group == "neuron" and name in _STATE) or name == "init_gain" or name.startswith("learn_")


def with_fixed_values(config: Config, model: Network) -> Config:
    """``config`` with the values in effect of the keys that came with old weights, and that training never changes."""
    node, buffers = dict(config.values["neuron"]), dict(model.named_buffers())
    for key in _STATE.keys() & node.keys():
        tensors = [tensor for name, tensor in buffers.items() if name.rpartition(".")[2] == _STATE[key]]
        if len(values := {value for tensor in tensors for value in tensor.flatten().tolist()}) == 1:
            value = 1 + math.exp(*values) if key == "tau" else values.pop()
            if isinstance(node[key], list) or not math.isclose(value, node[key], rel_tol=1e-6):
                node[key] = type(value)(f"{value:.7g}")
    return dataclasses.replace(config, values=config.values | {"neuron": node})


def without_effect(saved: Mapping[str, Any], values: Mapping[str, Any]) -> set[str]:
    """The keys in which a run with ``init_from`` may differ from its saved config, which has the values in effect."""
    if values["init_from"] is None:
        return set()
    old, new = (set(config["init_skip"]) for config in (saved, values))
    same = {name for key, name in _STATE.items() if saved["neuron"].get(key) == values["neuron"].get(key)}
    fixed = {name for name in same if not values["neuron"].get(f"learn_{name.removesuffix('_logit')}")}
    return {f"neuron.{key}" for key, name in _STATE.items() if name not in old | new} | (
        {"init_skip"} if old ^ new <= fixed else set()
    )


def describe_changes(model: Network, config: Config, contents: Mapping[str, Any], path: Path) -> str | None:
    """A warning, if the old weights are to run in another way than they were trained in."""
    before = with_defaults(contents["config"])
    shared = dict(flatten(before)).keys() & dict(flatten(config.values)).keys() - {"model.init_gain", "neuron.source"}
    loaded = {key.rpartition(".")[2] for key in model.state_dict().keys() & contents["state_dict"].keys()}
    declared = {name: name for name in (key.rpartition(".")[2] for key in declared_values(model))}
    carried = {f"neuron.{key}" for key, name in (_STATE | declared).items() if name in loaded - set(config.init_skip)}
    changes = []
    for key, (old, new) in differences(before, config.values).items():
        if key.partition(".")[0] in _COMPUTING and (key in shared or key.endswith(TARGET)):
            here = f"which the weights bring in place of {new}" if key in carried else f"{new} here"
            changes.append(f"{key.removesuffix('.name')} ({old} there, {here})")
    if not changes:
        return None
    return f"{path} was trained with another {', '.join(changes)}. To run its weights as it did, give its values."
