"""Old weights in a model that may differ from the one that saved them, and the values that they bring along."""

import dataclasses
import logging
import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from snn.config.build import select
from snn.config.options import TARGET
from snn.config.resolve import IN_WEIGHTS
from snn.config.schema import Config, differences, flatten
from snn.data.dataset import Dataset
from snn.errors import InputError
from snn.layers.norms import Norm
from snn.models.network import Network, find_readout
from snn.models.spec import Spec, Targets
from snn.neurons.base import Neuron, declared_values, neuron_layers, values_by_step
from snn.registry import NETWORK
from snn.runs.checkpoint import Checkpoint

_log = logging.getLogger(__name__)


def transfer(model: Network, config: Config, source: Checkpoint, skip: Collection[str], *, trains: bool) -> None:
    """Load a checkpoint's weights, except those that ``skip`` names and a readout for another number of classes.

    A model that ``trains`` on may have other neurons, and more steps than a network of one.
    """
    saved, state, before, path = source.state_dict, model.state_dict(), source.spec.config, source.path
    skipped = select("init_skip", skip, state.keys() | saved.keys())
    if other := _other_classes(model, source.spec, by_name=trains and config.finetune is not None):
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
            cure = " ".join(wanted).replace(".name=", "=") or f"data of shape {list(source.spec.input_shape)}"
            raise InputError(f"{key} is {shapes[0]} in {path}, but {shapes[1]} in this model. That run had {cure}.")
        state[key] = fitted
    model.load_state_dict(state)


def _other_classes(model: Network, source: Spec, *, by_name: bool) -> str:
    """Their number if that differs, or else the word "other" if the names do and count."""
    old, new = source.classes or (), model.classes or ()
    if len(old) != len(new):
        return str(len(old))
    return "other" if by_name and old != new and "classes" not in source.unknown else ""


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


def is_in_weights(key: str) -> bool:
    """Whether a config key says only how tensors of the ``state_dict`` begin, or that they learn."""
    group, _, name = key.partition(".")
    return (group == "neuron" and name in IN_WEIGHTS) or name == "init_gain" or name.startswith("learn_")


def with_fixed_values(config: Config, model: Network) -> Config:
    """``config`` with the values in effect of the keys that came with old weights, and that training never changes."""
    node, buffers = dict(config.values["neuron"]), dict(model.named_buffers())
    for key in IN_WEIGHTS.keys() & node.keys():
        tensors = [tensor for name, tensor in buffers.items() if name.rpartition(".")[2] == IN_WEIGHTS[key]]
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
    same = {name for key, name in IN_WEIGHTS.items() if saved["neuron"].get(key) == values["neuron"].get(key)}
    fixed = {name for name in same if not values["neuron"].get(f"learn_{name.removesuffix('_logit')}")}
    return {f"neuron.{key}" for key, name in IN_WEIGHTS.items() if name not in old | new} | (
        {"init_skip"} if old ^ new <= fixed else set()
    )


def describe_changes(model: Network, config: Config, source: Checkpoint) -> str | None:
    """A warning, if the old weights are to run in another way than they were trained in."""
    before, path = source.spec.config, source.path
    shared = dict(flatten(before)).keys() & dict(flatten(config.values)).keys() - {"model.init_gain", "neuron.source"}
    loaded = {key.rpartition(".")[2] for key in model.state_dict().keys() & source.state_dict.keys()}
    declared = {name: name for name in (key.rpartition(".")[2] for key in declared_values(model))}
    carried = {
        f"neuron.{key}" for key, name in (IN_WEIGHTS | declared).items() if name in loaded - set(config.init_skip)
    }
    changes = []
    for key, (old, new) in differences(before, config.values).items():
        if key.partition(".")[0] in (*NETWORK, "timesteps") and (key in shared or key.endswith(TARGET)):
            here = f"which the weights bring in place of {new}" if key in carried else f"{new} here"
            changes.append(f"{key.removesuffix('.name')} ({old} there, {here})")
    if not changes:
        return None
    return f"{path} was trained with another {', '.join(changes)}. To run its weights as it did, give its values."


def with_normalisation(dataset: Dataset, source: Spec) -> Dataset:
    """``dataset`` with a checkpoint's mean and deviation, where they are of inputs of its kind."""
    old, new = source.preprocess, dataset.preprocess
    renamed = old.features and new.features and tuple(old.features) != new.features
    if "preprocess" in source.unknown or renamed or (len(old.mean), old.pixels) != (len(new.mean), new.pixels):
        _log.warning("The run to fine-tune has no normalisation for such inputs, so the data's own is used.")
        return dataset
    return dataclasses.replace(dataset, preprocess=dataclasses.replace(new, mean=old.mean, std=old.std))


def with_units(targets: Targets, names: Sequence[str], source: Spec) -> Targets:
    """A regression's ``targets`` standardised as in a checkpoint, if that has the same ones: its readout stays."""
    old = source.targets
    same = old.mean and targets.mean and tuple(names) == source.classes
    return dataclasses.replace(targets, mean=old.mean, std=old.std) if same else targets
