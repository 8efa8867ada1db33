"""From a request to a checked config, for training, loading, scoring and converting alike."""

import copy
import dataclasses
import logging
from collections.abc import Collection, Mapping
from typing import Any

from snn.config.defaults import Defaults, assign, current_defaults
from snn.config.modules import GivenModel, SavedLayers
from snn.config.options import (
    TARGET,
    Objects,
    Part,
    as_node,
    default_arguments,
    function_of,
    is_absent,
    parameters,
    takes_any_key,
)
from snn.config.schema import Config, Request, Source, differences, flatten, layer_keys, parse_config, shared_keys
from snn.errors import InputError, UnknownKey
from snn.layers.batch_norms import TdBN
from snn.models.spec import Spec
from snn.neurons.declared import declared
from snn.registry import GROUPS, NETWORK, PARTS, plain

_log = logging.getLogger(__name__)

INHERITED = (*NETWORK, "task", "loss", "data")
"""The groups that may come from the run that ``finetune`` names."""
_NEVER_INHERITED = {"split_at_random", "strict"}
"""Our keys that keep a run as its release made it. A new run needs neither: the old one's record keeps its splits."""
IMPORTING = ("dt", "reset")
"""The keys under ``model`` that say how a NIR graph is read."""
IN_WEIGHTS = {name: name for name in ("threshold", "leak", "slope", "clip", "bits", "keep")} | {"tau": "leak_logit"}
"""The keys under ``neuron`` that a ``state_dict`` holds too, with their names there."""


def given_sources(overrides: Mapping[str, Any]) -> dict[str, Source]:
    nodes = {key: {"name": v} if key in GROUPS and not isinstance(v, Mapping) else v for key, v in overrides.items()}
    return {key: Source.GIVEN for key, _ in flatten(nodes)}


def changed(saved: Mapping[str, Any], changes: Mapping[str, Any], objects: Objects, *, trust: bool) -> Request:
    """A saved config with ``changes``. A group among them is replaced, by an option's name or by a node."""
    values = copy.deepcopy(dict(saved))
    for key in sorted(changes, key=lambda key: key not in GROUPS):
        value = changes[key]
        if key in GROUPS:
            node = value if isinstance(value, Mapping) else current_defaults().compose({key: str(value)})[key]
            value = dict(node) | ({"root": as_node(key, saved.get(key)).get("root")} if key == "data" else {})
        assign(values, key, value)
    sources = {key: Source.RUN for key, _ in flatten(saved) if key.partition(".")[0] not in changes}
    return Request(values, sources | given_sources(changes), overrides=dict(changes), objects=objects, trust=trust)


def resolve(request: Request, defaults: Defaults | None = None, pretrained: Spec | None = None) -> Config:
    """The config of ``request``, with every key spelt out and checked.

    ``defaults`` are those that its run or sweep began under. ``pretrained`` is the model whose weights it starts from.
    """
    current = current_defaults()
    defaults = defaults or current
    request = _with_defaults(request, defaults, current)
    finetune, init_from = request.values.get("finetune"), request.values.get("init_from")
    # A config with one name for both has inherited already: it is a run's own, and its values came with the weights.
    own = _set_by_user(request, defaults) if finetune != init_from else given_sources(request.overrides)
    if pretrained and finetune not in (None, init_from):
        request = _inherit(request, own, pretrained)
    if pretrained and pretrained.layers:
        request = _with_layers(request, own, pretrained)
    request = dataclasses.replace(request, values=defaults.complete(_without_idle_defaults(request, defaults)))
    try:
        config = parse_config(request)
    except UnknownKey as error:
        raise _explained(error, request, current) from None
    if config.neuron.is_own and (older := _of_parent(config.neuron, defaults, current)):
        values = request.values | {"neuron": request.values["neuron"] | older}
        config = parse_config(dataclasses.replace(request, values=values))
    if request.module is not None or isinstance(config.model.function, SavedLayers):
        refuse_idle(["backend"] * (config.backend not in ("auto", "reference")), ["backend"], "Leave that out.")
    if request.module is not None:  # No key of the user's describes it, so none wins over old weights.
        return dataclasses.replace(config, model=dataclasses.replace(config.model, function=GivenModel(request.module)))
    if config.init_from is None:
        return config
    skip = sorted({*config.init_skip, *given_state(config, own)})
    return dataclasses.replace(config, init_skip=tuple(skip), values=config.values | {"init_skip": skip})


def given_state(config: Config, keys: Collection[str]) -> list[str]:
    """Of config keys that the user set, those that are in a ``state_dict`` too, where the user's value must win."""
    names = {f"neuron.{key}": name for key, name in IN_WEIGHTS.items()}
    if config.norm.function is TdBN:
        names |= {"norm.alpha": "gain", "norm.threshold": "gain"}
    names |= {"model.threshold": "thresholds"} if config.model.name == "diehl_cook" else {}
    return [state for key, state in names.items() if key in keys]


def refuse_idle(keys: Collection[str], groups: Collection[str], cure: str) -> None:
    """For a model that is built already, the ``keys`` that would say how to build its ``groups``."""
    if idle := [key for key in keys if key.partition(".")[0] in groups and key != "surrogate.sharpness"]:
        raise InputError(f"{', '.join(idle)} would have no effect, since model is built already. {cure}")


def _with_defaults(request: Request, defaults: Defaults, current: Defaults) -> Request:
    """From those that ``request`` was composed under to the run's own: first its release's, then what follows."""
    present, released = dict(flatten(request.values)), defaults.following(None)
    request = _under(request, released, current.following(request.followed or None))
    if kept := [f"{k.removesuffix('.name')}={v}" for k, v in flatten(request.values) if present.get(k, v) != v]:
        _log.info("It goes on with the defaults that it began under: %s.", " ".join(kept))
    return dataclasses.replace(_under(request, defaults, released), followed=defaults.followed or {})


def _under(request: Request, old: Defaults, current: Defaults) -> Request:
    """``request`` with ``old`` defaults in the place of the ``current`` ones, where the user has not set the key."""
    if old == current:
        return request
    now, then = current.compose(request.choices), old.compose(request.choices)
    values, present = copy.deepcopy(request.values), dict(flatten(request.values))
    for key, (before, after) in differences(then, now).items():
        group, _, leaf = key.partition(".")
        if key in request.sources or present.get(key, ...) != after:
            continue
        if leaf == "name":  # Another option brings other keys.
            own = {k: v for k, v in values[group].items() if f"{group}.{k}" in request.sources or isinstance(v, dict)}
            values[group] = then[group] | own
        elif not leaf or then[group].get("name") == now[group].get("name") or leaf in then[group]:
            assign(values, key, before)
    return dataclasses.replace(request, values=values)


def _of_parent(neuron: Part, old: Defaults, current: Defaults) -> dict[str, Any]:
    """For a neuron of the user's, the ``old`` values of those defaults that it has from a built-in one."""
    parents = getattr(neuron.function, "__mro__", ())
    name = next((name for parent in parents for name, kind in PARTS["neuron"].items() if kind is parent), "lif")
    changes = differences(old.declared[f"neuron={name}"], current.declared[f"neuron={name}"])
    inherited = neuron.defaults.keys() - declared(neuron.function).keys()
    return {
        leaf: before
        for key, (before, now) in changes.items()
        if (leaf := key.removeprefix("neuron.")) in inherited and neuron.defaults[leaf] == now
    }


def _set_by_user(request: Request, defaults: Defaults) -> set[str]:
    """The keys that win over a pretrained model's. One from a config file counts if it is not at its default."""
    keys = set(given_sources(request.overrides))
    # A model that the dataset brings is no choice of the user's.
    usual = defaults.compose({group: name for group, name in request.choices.items() if group == "data"})
    usual["data"] = defaults.compose({})["data"]
    for group in INHERITED:
        node = as_node(group, request.values.get(group, {}))
        if node.get(TARGET) is not None:
            keys.add(f"{group}.name")
            function = function_of(group, node, request.objects, trust=request.trusts(group))
            shared = defaults.complete({}).get(group, {})
            signature = plain(default_arguments(function)) | shared if group in NETWORK else {}
        else:
            keys |= {f"{group}.name"} if node.get("name", usual[group]["name"]) != usual[group]["name"] else set()
            signature = defaults.complete({group: {"name": node.get("name")}})[group]
        if group in NETWORK:
            keys |= {f"{group}.{key}" for key, value in node.items() if value != signature.get(key, ...)}
    keys -= request.followed.keys() - request.sources.keys()
    return {key for key in keys if request.source(key) is not Source.RUN}


def _inherit(request: Request, own: Collection[str], pretrained: Spec) -> Request:
    """``request`` with the values of the ``pretrained`` model's run, but for the options and keys that are ``own``."""
    if request.values.get("init_from") is not None:
        raise InputError("finetune and init_from both name the weights to start from. Give one of them.")
    old, values = pretrained.config, request.values | {"init_from": request.values["finetune"]}
    sources = dict(request.sources)
    tasks = {_option(as_node("task", config.get("task"))) for config in (old, values)}
    own_task = "task.name" in own or tasks == {"classification"}
    for group in (group for group in INHERITED if not (own_task and group in ("task", "loss"))):
        there, here = as_node(group, old.get(group)), values.get(group) or {}
        if f"{group}.name" in own and (group == "data" or _option(here) != _option(there)):
            continue
        kept = {key: v for key, v in here.items() if any(f"{other}.".startswith(f"{group}.{key}.") for other in own)}
        kept |= {TARGET: here[TARGET]} if here.get(TARGET) is not None else {}  # The same name, but the user's code.
        fresh = _NEVER_INHERITED & (shared_keys(group) if there.get(TARGET) else there).keys()
        kept |= {key: here[key] for key in here.keys() & fresh}
        there = {key: value for key, value in there.items() if key not in fresh}
        values[group], chosen = dict(there) | kept, dict(flatten(kept, f"{group}."))
        if group == "neuron" and (layers := layer_keys(kept)):  # Unless it gets another neuron, a layer keeps its keys.
            stay = {n: keys for n, keys in layer_keys(there).items() if not {"name", TARGET} & {*layers.get(n, ())}}
            values[group]["layers"] = {name: stay.get(name, {}) | layers.get(name, {}) for name in stay | layers}
        sources |= {key: Source.RUN for key, _ in flatten(there, f"{group}.") if key not in chosen}
        if group == "data" and "trainer.epochs" not in {*own, *request.followed}:
            epochs = as_node("trainer", old.get("trainer")).get("epochs")
            values["trainer"] = values["trainer"] | ({"epochs": epochs} if epochs else {})
    if "timesteps" not in {*own, *request.followed}:
        values["timesteps"] = old.get("timesteps")
    if len(pretrained.input_shape) == 3 and pretrained.preprocess.pixels and "image_shape" not in own:
        begun = old if old.get("finetune") == values["finetune"] else {}  # It stands in for a source that is gone.
        values |= _image_size(as_node("data", values.get("data")), list(pretrained.input_shape), begun)
    return dataclasses.replace(request, values=values, sources=sources)


def _with_layers(request: Request, own: Collection[str], pretrained: Spec) -> Request:
    """``request`` with a network of plain layers, which no keys describe, unless the user has another model."""
    saved = is_absent(as_node("model", request.values.get("model", {})).get(TARGET))  # as in a run's config
    if request.module is not None or "model" in request.objects or ("model.name" in own and not saved):
        return request
    values = request.values
    if request.source(f"model.{TARGET}") is not Source.FILE:
        used = {f"model.{key}" for key in IMPORTING if values["model"].get(key) == pretrained.config["model"].get(key)}
        refuse_idle([key.removesuffix(".name") for key in sorted({*own} - used)], NETWORK, "Leave that out.")
        own_steps = "timesteps" in {*request.sources, *request.followed}
        keys = ("model", "neuron", "norm", *(() if own_steps else ("timesteps",)))
        values = values | {key: pretrained.config[key] for key in keys}
    layers = SavedLayers(pretrained.layers or {}, pretrained.outputs or 0)
    return dataclasses.replace(request, values=values, objects={**request.objects, "model": layers})


def _image_size(data: Mapping[str, Any], shape: list[int], begun: Mapping[str, Any]) -> dict[str, Any]:
    """A reader of files makes that size from the originals, and any other data is resized. A run keeps its own."""
    reader = PARTS["data"].get(str(data.get("name"))) if data.get(TARGET) is None else None
    if reader is None or not {"channels", "image_size"} <= parameters(reader).keys():
        return {"image_shape": begun.get("image_shape", shape)}
    sizes, kept = {"channels": shape[0], "image_size": shape[1:]}, begun.get("data", {})
    return {"data": dict(data) | {key: kept.get(key, size) for key, size in sizes.items() if data.get(key) is None}}


def _option(node: Mapping[str, Any]) -> Any:
    """A class of the user's is still the same when it has moved from a notebook to a file."""
    return str(node.get("name")) if node.get(TARGET) is None else ("own", str(node[TARGET]).rpartition(".")[2])


def _without_idle_defaults(request: Request, defaults: Defaults) -> dict[str, Any]:
    """A part of the user's gets the keys of the option that it replaces, but no default that it has no use for."""
    values = dict(request.values)
    for group in GROUPS:
        if isinstance(node := values.get(group), Mapping) and node.get(TARGET) is not None:
            function = function_of(group, node, request.objects, trust=request.trusts(group))
            used = {"name", TARGET, *shared_keys(group), *parameters(function)}
            used |= {key for key, value in node.items() if value is not None and takes_any_key(function)}
            if group in ("optimizer", "scheduler") and hasattr(function, "_stands_for"):  # PyTorch's keep their own.
                used -= {key for key, value in defaults.compose({})[group].items() if node.get(key) == value}
            used |= {key for key in node if f"{group}.{key}" in request.sources or isinstance(node[key], Mapping)}
            followed = {key: request.followed.get(f"{group}.{key}") for key in parameters(function)}
            values[group] = {key: value for key, value in followed.items() if value is not None}
            values[group] |= {key: value for key, value in node.items() if key in used}
    return values


def _explained(error: UnknownKey, request: Request, defaults: Defaults) -> InputError:
    """By where the key came from."""
    named, group = str(error.key), str(error.key).partition(".")[0]
    if named.count(".") > 1:  # It is a layer's.
        return error
    key = next((key for key in request.sources if f"{key}.".startswith(f"{named}.")), None)
    if key is None and "experiment" in request.choices:  # Its keys stay when the user chooses another option.
        return InputError(
            f"The experiment sets {named}, which the chosen {group} does not have. Give the experiment's other "
            f"settings by themselves, or on the command line remove this one with '~{named}'."
        )
    node = request.values.get(group)
    built_in = Source.RUN not in request.sources.values() and not (isinstance(node, Mapping) and TARGET in node)
    return defaults.refusal_of(key) if key and (built_in or "." not in named) else error
