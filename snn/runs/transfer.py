"""Old weights in a model that may differ from the one that saved them, and the values that they bring along."""

import dataclasses
import json
import logging
import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from snn.config.build import select
from snn.config.matching import READING, is_order, numbers, places, some
from snn.config.options import TARGET
from snn.config.resolve import IN_WEIGHTS
from snn.config.schema import ARCHITECTURE, LAYERS, Config, Source, differences, flatten, has_own_data, layer_keys
from snn.errors import InputError
from snn.layers.norms import Norm
from snn.layers.synapses import Synapse
from snn.models.network import Network, find_readout
from snn.models.spec import Spec, Targets
from snn.neurons.base import Neuron, declared_values, neuron_layers, values_by_step
from snn.registry import NETWORK
from snn.runs.checkpoint import Checkpoint

_log = logging.getLogger(__name__)

_FREE = (
    *("timesteps", "neuron.name", "neuron.per_", "surrogate."),
    *("neuron.detach_reset", "neuron.relative", "norm.momentum", "model.dropout", "model.anneal_epochs"),
)
"""The keys that old weights are made to fit, and those that say only how they learn."""


def transfer(model: Network, config: Config, source: Checkpoint, skip: Collection[str], *, trains: bool) -> None:
    """Load a checkpoint's weights, except those that ``skip`` names and a readout's for the classes that it lacks.

    A model that ``trains`` on may have other neurons, and more steps than a network of one.
    """
    saved, state, before, path = source.state_dict, model.state_dict(), source.spec.config, source.path
    skipped = select("init_skip", skip, state.keys() | saved.keys()) | _given_by_layer(state, before, config)
    rows = _rows(source.spec, model.classes or (), config)
    if rows != list(range(len(source.spec.classes or ()))):
        readout = find_readout(model)
        state |= _readout(model, readout, {key: saved[key] for key in saved.keys() - skipped}, rows, source.spec)
        skipped |= {key for key in state if key.startswith(f"{readout}.")}
        if new := [name for name, row in zip(model.classes or (), rows, strict=True) if row is None]:
            _log.info("%s does not know %s. For those, the readout %s starts anew.", path, some(new), readout)
    if trains:
        skipped |= _of_other_neurons(
            model, state.keys() - saved.keys() - skipped, f"{path} lacks them, so these start anew"
        )
        skipped |= _of_other_neurons(model, saved.keys() - state.keys() - skipped, "These neurons have no use for")
    else:
        skipped |= _given_anew(model, before, config)
    if any(key.endswith(".threshold") for key in (state.keys() & saved.keys()) - skipped):
        _check_signs(before["neuron"].get("threshold"), config.values["neuron"].get("threshold"), path)
    for key in sorted((state.keys() | saved.keys()) - skipped, key=[*state, *saved].index):
        fitted = None
        if key in state and key in saved:
            old = _spread(model, key, saved[key], state[key], before["neuron"], config.neuron.shared)
            fitted = None if old is None else _fit(model, key, old, state[key], path, trains)
        if fitted is None:
            shapes = [list(tensors[key].shape) if key in tensors else "absent" for tensors in (saved, state)]
            changes = differences(before, config.values).items()
            shaping = ("model.", "neuron.per_", "neuron.name", "norm.name", "timesteps")
            wanted = [f"{name}={old}" for name, (old, _) in changes if name.startswith(shaping) and old is not None]
            cure = " ".join(wanted).replace(".name=", "=") or f"data of shape {list(source.spec.input_shape)}"
            raise InputError(f"{key} is {shapes[0]} in {path}, but {shapes[1]} in this model. That run had {cure}.")
        state[key] = fitted
    model.load_state_dict(state)


def _rows(source: Spec, names: Sequence[str], config: Config) -> list[int | None]:
    """For each of a model's outputs, the one of ``source`` that stands for the same, if any."""
    old, built_in = source.classes or (), not has_own_data(source.config) and "classes" not in source.unknown
    # A built-in dataset's numbers are true names, such as digits.
    named = [built_in or not numbers(old), not config.has_own_data or not numbers(names)]
    if is_order(found := places(old, names), len(old)) and not all(named):
        return found
    index = {name: row for row, name in enumerate(old)}
    return found if tuple(names) == old else [index.get(name) for name in names]


def _readout(
    model: Network, readout: str, saved: Mapping[str, Tensor], rows: list[int | None], source: Spec
) -> dict[str, Tensor]:
    """Its tensors, with what ``saved`` has for the outputs that stay. An output may have several rows, which vote."""
    pairs = [(new, old) for new, old in enumerate(rows) if old is not None]
    layers = dict(model.get_submodule(readout).named_modules(prefix=readout))
    last = max((place for place, layer in enumerate(layers.values()) if isinstance(layer, Synapse)), default=0)
    by_output, count, kept = list(layers)[last:], len(source.classes or ()), {}
    for key, tensor in model.state_dict().items() if pairs else ():
        owner, old = key.rpartition(".")[0], saved.get(key)
        if owner not in layers or not isinstance(old, Tensor):
            continue
        if owner not in by_output or not tensor.dim():
            kept[key] = old if old.shape == tensor.shape else tensor
        elif not len(tensor) % len(rows) and old.shape == (len(tensor) // len(rows) * count, *tensor.shape[1:]):
            kept[key] = tensor.clone()
            for new, row in pairs:
                kept[key].unflatten(0, (len(rows), -1))[new] = old.unflatten(0, (count, -1))[row]
    return kept


def _of_other_neurons(model: Network, keys: Collection[str], text: str) -> set[str]:
    """Those of ``keys`` that belong to a neuron itself, and not to its norm."""
    layers = [f"{name}." for name in neuron_layers(model)]
    names = {key: key.removeprefix(layer) for key in keys for layer in layers if key.startswith(layer)}
    names = {key: name for key, name in names.items() if not name.startswith("norm.")}
    if names:
        _log.info("%s: %s.", text, ", ".join(sorted(set(names.values()))))
    return set(names)


def _check_signs(old: Any, new: Any, path: Path) -> None:
    """A layer holds its threshold to the side of 0 on which it was built, and so would clamp the loaded one."""
    if old is not None and new is not None:
        signs = [torch.tensor(thresholds).flatten().sign().unique_consecutive().tolist() for thresholds in (old, new)]
        if signs[0] != signs[1]:
            raise InputError(
                f"{path} has neuron.threshold={old}, but this model is built for {new}, and a threshold keeps its "
                "sign. Give finetune= to keep that run's thresholds, or neuron.threshold to set new ones."
            )


def _given_anew(model: Network, before: Mapping[str, Any], config: Config) -> set[str]:
    """The declared values whose config key, of the same name, has been changed."""
    changed = {key for key, (old, _) in differences(before, config.values).items() if old is not None}
    return {key for key in declared_values(model) if f"neuron.{key.rpartition('.')[2]}" in changed}


def _given_by_layer(state: Collection[str], before: Mapping[str, Any], config: Config) -> set[str]:
    """The tensors whose values the user has set under ``neuron.layers``. In a file, only a new value counts."""
    changes, given = differences(before, config.values), set()
    for layer, keys in layer_keys(config.values["neuron"]).items():
        for key in keys:
            source, name = config.request.source(path := f"{LAYERS}.{layer}.{key}"), IN_WEIGHTS.get(key, key)
            if source is Source.GIVEN or (source is Source.FILE and path in changes):
                given |= {each for each in state if f".{layer}." in f".{each}" and each.endswith(f".{name}")}
    return given


def _spread(
    model: Network, key: str, old: Tensor, new: Tensor, before: Mapping[str, Any], now: Mapping[str, Any]
) -> Tensor | None:
    """A threshold or leak over the axes that it gains. The configs tell steps from channels, which may be as many."""
    path, _, name = key.rpartition(".")
    if old.dim() == 0 and (key.endswith("threshold") or name in ("leak", "leak_logit")):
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


def is_in_weights(key: str) -> bool:
    """Whether a config key says only how tensors of the ``state_dict`` begin, or that they learn."""
    group, _, name = key.partition(".")
    return (group == "neuron" and name in IN_WEIGHTS) or name == "init_gain" or name.startswith("learn_")


def with_fixed_values(config: Config, model: Network) -> Config:
    """``config`` with the values in effect of the keys that came with old weights, and that training never changes."""
    node, buffers = dict(config.values["neuron"]), dict(model.named_buffers())
    for key in () if layer_keys(node) else IN_WEIGHTS.keys() & node.keys():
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


def check_changes(model: Network, config: Config, source: Checkpoint) -> None:
    """Say how the old weights are to run otherwise than they were trained. No default may change what they compute."""
    before, path = source.spec.config, source.path
    # No keys describe a network that came as a module.
    built = config.request.module is not None or ARCHITECTURE in {**config.values["model"], **before["model"]}
    watched = (*(f"data.{key}" for key in READING), *(() if built else (*NETWORK, "timesteps")))
    shared = dict(flatten(before)).keys() & dict(flatten(config.values)).keys() - {"model.init_gain", "neuron.source"}
    loaded = {key.rpartition(".")[2] for key in model.state_dict().keys() & source.state_dict.keys()}
    declared = {name: name for name in (key.rpartition(".")[2] for key in declared_values(model))}
    carried = {
        f"neuron.{key}" for key, name in (IN_WEIGHTS | declared).items() if name in loaded - set(config.init_skip)
    }
    changes, unasked, keys = [], {}, differences(before, config.values)
    for key, (old, new) in keys.items():
        group, of_layer = key.partition(".")[0], key.startswith(f"{LAYERS}.") and old is not None
        name = key if of_layer else key.removesuffix(".name")
        if {key, group}.isdisjoint(watched) or not (key in shared or of_layer or key == f"{group}.{TARGET}"):
            continue
        here = f"which the weights bring in place of {new}" if key in carried else f"{new} here"
        changes.append(f"{name} ({old} there, {here})")
        # Another option brings its own keys.
        own = group in (name, "data") or not {f"{group}.name", f"{group}.{TARGET}"} & keys.keys()
        harmless = key in carried or key.startswith(_FREE) or key.endswith(TARGET) or is_in_weights(key)
        if own and not harmless and config.request.source(key) is Source.DEFAULT:
            unasked[name] = json.dumps(old).strip('"').replace(" ", "")
    if unasked:
        raise InputError(
            f"{path} was trained with {' '.join(f'{key}={old}' for key, old in unasked.items())}, and its weights "
            "would compute something else under this run's defaults. Give that, or another value if you mean it."
        )
    if changes:
        _log.info("%s was trained with another %s.", path, ", ".join(changes))


def with_units(targets: Targets, names: Sequence[str], source: Spec) -> Targets:
    """A regression's ``targets``, with those that ``source`` has standardised as there: their readout stays."""
    old, mean, std = source.targets, list(targets.mean), list(targets.std)
    found = places(source.classes or (), names) if old.mean and targets.mean else []
    for new, row in enumerate(found):
        if row is not None and (is_order(found, len(old.mean)) or names[new] in (source.classes or ())):
            mean[new], std[new] = old.mean[row], old.std[row]
    return dataclasses.replace(targets, mean=tuple(mean), std=tuple(std))
