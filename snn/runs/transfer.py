"""Old weights in a model that may differ from the one that saved them."""

import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from snn.config.schema import Config, differences
from snn.config.selection import select
from snn.errors import InputError
from snn.layers.norms import Norm
from snn.models.network import Network, find_readout
from snn.neurons.base import neuron_layers

_log = logging.getLogger(__name__)


def transfer(
    model: Network, config: Config, contents: Mapping[str, Any], path: Path, skip: Collection[str], *, trains: bool
) -> None:
    """Load a checkpoint's weights, except those that ``skip`` names and a readout for another number of classes.

    A model that ``trains`` on may have other neurons, and more steps than a network of one.
    """
    saved, state = contents["state_dict"], model.state_dict()
    skipped = select("init_skip", skip, state.keys() | saved.keys())
    if model.classes is not None and len(model.classes) != len(contents["classes"]):
        readout = find_readout(model)
        skipped |= {key for key in state if key.startswith(f"{readout}.")}
        _log.info("%s has %d classes, so the readout %s starts anew.", path, len(contents["classes"]), readout)
    if trains:
        skipped |= _of_other_neurons(
            model, state.keys() - saved.keys() - skipped, f"{path} lacks them, so these start anew"
        )
        skipped |= _of_other_neurons(model, saved.keys() - state.keys() - skipped, "These neurons have no use for")
    for key in sorted((state.keys() | saved.keys()) - skipped, key=[*state, *saved].index):
        fitted = _fit(model, key, saved[key], state[key], path, trains) if key in state and key in saved else None
        if fitted is None:
            shapes = [list(tensors[key].shape) if key in tensors else "absent" for tensors in (saved, state)]
            changes = differences(contents["config"], config.values).items()
            wanted = [f"{name}={old}" for name, (old, _) in changes if _shapes_weights(name) and old is not None]
            cure = " ".join(wanted).replace(".name=", "=") or f"data of shape {contents['input_shape']}"
            raise InputError(f"{key} is {shapes[0]} in {path}, but {shapes[1]} in this model. That run had {cure}.")
        state[key] = fitted
    model.load_state_dict(state)


def _of_other_neurons(model: Network, keys: Collection[str], text: str) -> set[str]:
    """Those of ``keys`` that belong to a neuron itself, and not to its norm."""
    layers = [f"{name}." for name in neuron_layers(model)]
    names = {key: key.removeprefix(layer) for key in keys for layer in layers if key.startswith(layer)}
    names = {key: name for key, name in names.items() if not name.startswith("norm.")}
    if names:
        _log.info("%s: %s.", text, ", ".join(sorted(set(names.values()))))
    return set(names)


def _fit(model: Network, key: str, old: Tensor, new: Tensor, path: Path, trains: bool) -> Tensor | None:
    if old.shape == new.shape or (key.endswith("threshold") and old.dim() == 0):
        return old.expand(new.shape)
    owner = model.get_submodule(key.rpartition(".")[0])
    if not isinstance(owner, Norm) or owner.max_steps != len(new) or old.shape[1:] != new.shape[1:]:
        return None
    if trains and len(old) == 1:
        return old.expand(new.shape)
    if len(old) < len(new):
        raise InputError(
            f"timesteps={len(new)}, but {path} has {type(owner).__name__} statistics for {len(old)} steps. "
            f"Use timesteps={len(old)} or fewer, or train with norm=tdbn, which serves any number."
        )
    return old[: len(new)]


def _shapes_weights(key: str) -> bool:
    return key.startswith("model.") or key in ("neuron.name", "neuron.per_channel", "norm.name", "timesteps")
