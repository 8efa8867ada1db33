"""A model and a task from a config."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from snn.config.given_model import GivenModel
from snn.config.options import TARGET, Part
from snn.config.schema import Config
from snn.config.selection import select, train_only
from snn.config.signatures import parameters
from snn.conversion.procedure import converted_form
from snn.errors import InputError
from snn.hardware import choose_device
from snn.layers.norms import Norm
from snn.layers.state import Stateful
from snn.models import Network
from snn.neurons.base import Activation, backend_in_use, neuron_layers
from snn.neurons.converted import ConvertedIF
from snn.neurons.psn import PSN
from snn.surrogate import Surrogate
from snn.tasks.base import Task


def build_model(config: Config, input_shape: Sequence[int], num_classes: int) -> Network:
    """The network that ``config`` describes, on the CPU, with weights from PyTorch's generator."""
    if isinstance(config.model.function, GivenModel):
        model = config.model.function(input_shape, num_classes, config.timesteps, config.encoder.build())
        if config.backend == "reference":
            model.use_reference()
        return model
    config.neuron.require()
    if config.neuron.function is ConvertedIF:
        return _build_converted(config, input_shape, num_classes)
    thresholds = config.neuron.shared.get("threshold")
    if thresholds is None:
        return _build(config, input_shape, num_classes, partial(_neuron, config, config.neuron))
    with torch.device("meta"):
        layers = len(neuron_layers(_build(config, input_shape, num_classes, _at_threshold(config, 1.0))))
    if len(thresholds) != layers:
        raise InputError(
            f"neuron.threshold has {len(thresholds)} values, but model={config.model.name} has {layers} neuron "
            f"layers: give one number, or a list of {layers}."
        )
    factories = iter([_at_threshold(config, threshold) for threshold in thresholds])
    return _build(config, input_shape, num_classes, lambda norm: next(factories)(norm=norm))


def build_neuron(part: Part, norm: Any, timesteps: int, surrogate: Surrogate, backend: str) -> Any:
    """One layer, as wide as its norm. The shared keys reach it only where they are set."""
    shared, options = part.shared, dict(part.options)
    if part.lacks("features"):
        options["features"] = norm.channels
    if shared["per_step_threshold"]:
        options["threshold_steps"] = timesteps
    if shared["inclusive"] is not None and part.takes("inclusive"):
        options["inclusive"] = shared["inclusive"]
    if shared["per_channel_leak"]:
        name = "leak" if part.takes("leak") else "tau"
        value = torch.as_tensor(options.get(name, parameters(part.function)[name].default), device="cpu")
        options[name] = value.float().expand(norm.channels).clone()
    channels = norm.channels if shared["per_channel"] else None
    return dataclasses.replace(part, options=options).build(
        norm=norm, channels=channels, timesteps=timesteps, surrogate=surrogate, backend=backend
    )


def build_task(config: Config, model: Network | None = None) -> Task:
    """Without the ``model``, it can read data and name its metrics, but not score."""
    return config.task.build(loss=config.loss.build(), model=model)


def validate_config(config: Config) -> None:
    """Build every part once, with no memory behind it, so that a bad value is refused before any data loads."""
    for part in config.own_parts:
        part.require()
    build_task(config)
    config.rule.build()
    config.scheduler.build()
    config.optimizer.build(model=nn.Linear(1, 1))
    if TARGET not in config.values["model"]:  # A user's model need not take the shape that is made up here.
        with torch.device("meta"):
            model = build_model(config, (3, 32, 32), 10)
        train_only(model, config.trainer.train_only)
        if config.init_from is None:  # Otherwise it may name keys that only the old run has.
            select("init_skip", config.init_skip, model.state_dict())
        device = choose_device(config.device)
        if not config.devices:  # Such a cell holds no GPU yet, and the default one may be somebody else's.
            backend_in_use(model, device)


def _build(config: Config, input_shape: Sequence[int], num_classes: int, neuron: Any) -> Network:
    encoder = config.encoder.build()
    model = config.model.build(
        input_shape=tuple(input_shape),
        in_channels=input_shape[0],
        image_size=tuple(input_shape[1:]),
        num_classes=num_classes,
        timesteps=config.timesteps,
        neuron=neuron,
        norm=lambda channels, timesteps: config.norm.build(channels=channels, timesteps=timesteps),
        encoder=encoder,
    )
    if not isinstance(model, Network):
        model = Network({"body": model}, input_shape, config.timesteps, encoder)
    if config.backend == "reference":
        model.use_reference()
    return model


def _build_converted(config: Config, input_shape: Sequence[int], num_classes: int) -> Network:
    """The family's network of ReLUs, in the form that conversion gives it."""
    if config.norm.function is not Norm:
        raise InputError(
            f"norm={config.norm.name} does not go with neuron=converted, which folds norms. Give norm=none."
        )
    ann = _build(config, input_shape, num_classes, partial(Activation, nn.ReLU()))
    model = converted_form(ann, lambda channels: _neuron(config, config.neuron, Norm(channels)))
    if config.backend == "reference":
        model.use_reference()
    return model


def _at_threshold(config: Config, threshold: float) -> Any:
    options = config.neuron.options | {"threshold": threshold}
    return partial(_neuron, config, dataclasses.replace(config.neuron, options=options))


def _neuron(config: Config, part: Part, norm: Any) -> nn.Module:
    neuron = build_neuron(part, norm, config.timesteps, config.surrogate.build(), config.backend)
    if isinstance(neuron, PSN) and config.backend not in ("auto", "reference"):
        raise InputError(f"backend={config.backend} has no kernel for neuron={part.name}: give backend=auto.")
    if part.takes("norm") or isinstance(neuron, ConvertedIF):
        return neuron
    if isinstance(neuron, Stateful):  # It would pass for an elementwise function.
        raise InputError(f"neuron={part.name} takes no norm: give its __init__ **options, and pass them to its parent.")
    return Activation(neuron, norm)
