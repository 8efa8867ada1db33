"""Old weights in a model that may differ from the one that saved them."""

import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from snn.config.schema import Config, differences, with_defaults
from snn.config.selection import select
from snn.errors import InputError
from snn.layers.norms import Norm
from snn.models.network import Network, find_readout
from snn.neurons.base import Neuron, declared_values, neuron_layers, values_by_step
from snn.runs.checkpoint import unknown_in

_log = logging.getLogger(__name__)


def transfer(
    model: Network, config: Config, contents: Mapping[str, Any], path: Path, skip: Collection[str], *, trains: bool
) -> None:
    """Load a checkpoint's weights, except those that ``skip`` names and a readout for another number of classes.

    A model that ``trains`` on may have other neurons, and more steps than a network of one.
    """
    saved, state, before = contents["state_dict"], model.state_dict(), with_defaults(contents["config"])
    skipped = select("init_skip", skip, state.keys() | saved.keys())
    if other := _other_classes(model, contents, by_name=trains and config.finetune is not None):
        readout = find_readout(model)
        skipped |= {key for key in state if key.startswith(f"{readout}.")}
        _log.info("%s has %s classes, so the readout %s starts anew.", path, other, readout)
    if trains:
        skipped |= _of_other_neurons(
            model, state.keys() - saved.keys() - skipped, f"{path} lacks them, so these start anew"
        )
        skipped |= _of_other_neurons(model, saved.keys() - state.keys() - skipped, "These neurons have no use for")
    else:
        skipped |= _given_anew(model, before, config)
    for key in sorted((state.keys() | saved.keys()) - skipped, key=[*state, *saved].index):
        fitted = None
        if key in state and key in saved:
            old = _spread(model, key, saved[key], state[key], before["neuron"], config.neuron.shared)
            fitted = None if old is None else _fit(model, key, old, state[key], path, trains)
        if fitted is None:
            shapes = [list(tensors[key].shape) if key in tensors else "absent" for tensors in (saved, state)]
            changes = differences(before, config.values).items()
            wanted = [f"{name}={old}" for name, (old, _) in changes if _shapes_weights(name) and old is not None]
            cure = " ".join(wanted).replace(".name=", "=") or f"data of shape {contents['input_shape']}"
            raise InputError(f"{key} is {shapes[0]} in {path}, but {shapes[1]} in this model. That run had {cure}.")
        state[key] = fitted
    model.load_state_dict(state)


def _other_classes(model: Network, contents: Mapping[str, Any], *, by_name: bool) -> str:
    """Their number if that differs, or else the word "other" if the names do and count."""
    old, new = contents["classes"], list(model.classes or contents["classes"])
    if len(old) != len(new):
        return str(len(old))
    return "other" if by_name and old != new and "classes" not in unknown_in(contents) else ""


def _of_other_neurons(model: Network, keys: Collection[str], text: str) -> set[str]:
    """Those of ``keys`` that belong to a neuron itself, and not to its norm."""
    layers = [f"{name}." for name in neuron_layers(model)]
    names = {key: key.removeprefix(layer) for key in keys for layer in layers if key.startswith(layer)}
    names = {key: name for key, name in names.items() if not name.startswith("norm.")}
    if names:
        _log.info("%s: %s.", text, ", ".join(sorted(set(names.values()))))
    return set(names)


def _given_anew(model: Network, before: Mapping[str, Any], config: Config) -> set[str]:
    """The declared values whose config key, of the same name, has been changed."""
    changes = differences(before, config.values)
    changed = {key for key, (old, _) in changes.items() if old is not None}
    return {key for key in declared_values(model) if f"neuron.{key.rpartition('.')[2]}" in changed}


def _spread(
    model: Network, key: str, old: Tensor, new: Tensor, before: Mapping[str, Any], now: Mapping[str, Any]
) -> Tensor | None:
    """A threshold or leak over the axes that it gains. The configs tell steps from channels, which may be as many."""
    path, _, name = key.rpartition(".")
    if old.dim() == 0 and (key.endswith("threshold") or (now["per_channel_leak"] and name in ("leak", "leak_logit"))):
        return old.expand(new.shape)
    if name != "threshold" or not isinstance(model.get_submodule(path), Neuron):
        return old
    if before["per_channel"] and old.dim() == 1 and now["per_step_threshold"]:
        return old.expand(len(new), -1)
    if before["per_step_threshold"] and old.dim() == 1 and now["per_channel"]:
        return old[:, None].expand(-1, new.shape[1]) if new.dim() == 2 else None
    return old


def _fit(model: Network, key: str, old: Tensor, new: Tensor, path: Path, trains: bool) -> Tensor | None:
    if old.shape == new.shape:
        return old
    owner = model.get_submodule(key.rpartition(".")[0])
    of_norm = isinstance(owner, Norm) and new.shape[:1] == (owner.max_steps,)
    if not (of_norm or key in values_by_step(model)) or old.dim() != new.dim() or old.shape[1:] != new.shape[1:]:
        return None
    if trains and len(old) == 1:
        return old.expand(new.shape)
    if len(old) < len(new):
        held = f"{type(owner).__name__} statistics" if of_norm else f"values of {key}"
        cure = ", or train with norm=tdbn, which serves any number" if of_norm else ""
        raise InputError(
            f"timesteps={len(new)}, but {path} has {held} for {len(old)} steps. "
            f"Use timesteps={len(old)} or fewer{cure}."
        )
    return old[: len(new)]


def _shapes_weights(key: str) -> bool:
    return key.startswith(("model.", "neuron.per_")) or key in ("neuron.name", "norm.name", "timesteps")
