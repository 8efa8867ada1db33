"""The parts of a run, from its config: the model, the task, the learning rule and the data."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from snn.config.matching import matched, read_for
from snn.config.modules import GivenModel, OneStep, SavedLayers
from snn.config.options import Part, kind_of, parameters
from snn.config.schema import LAYERS, Config, Source, layer_keys, read_part, suited
from snn.conversion.procedure import converted_form
from snn.data import FOUND_BY_PATH
from snn.data.dataset import Dataset, Split
from snn.data.images import with_image_shape
from snn.data.readers import read_from
from snn.data.splits.making import make_splits
from snn.errors import InputError, suggest
from snn.hardware import choose_device
from snn.layers.norms import Norm
from snn.layers.state import Stateful
from snn.learning.base import LearningRule
from snn.limits import PARAMETERS, check_total
from snn.losses import Weighted
from snn.models import Network
from snn.models.competitive import Vote
from snn.models.spec import Spec
from snn.neurons.base import PSN, Activation, backend_in_use, neuron_layers
from snn.neurons.lif import ConvertedIF
from snn.registry import NETWORK, PARTS
from snn.surrogate import Surrogate
from snn.tasks.base import Task

_STEPS_WITHOUT_GRAPH = 4  # that take about the memory of one step with its graph


def build_model(config: Config, input_shape: Sequence[int], outputs: int) -> Network:
    """The network that ``config`` describes, on the CPU, with weights from PyTorch's generator."""
    function = config.model.function
    if isinstance(function, GivenModel | SavedLayers):
        model = function(input_shape, outputs, config.timesteps, config.encoder.build())
    else:
        config.neuron.require()
        build = _build_converted if config.neuron.function is ConvertedIF else _build
        model = _by_layer(config, partial(build, config, input_shape, outputs))
    if config.backend == "reference":
        model.use_reference()
    objects = {part.group: part.function for part in config.own_parts if kind_of(part.group) in NETWORK}
    model.spec = model.spec.replace(outputs=outputs, config=config.values, objects=objects)
    return model


def _by_layer(config: Config, build: Callable[[Any], Network]) -> Network:
    """``build(neuron)``, with each layer's own keys. A dry build tells which call of ``neuron`` makes which layer."""
    usual, layers = partial(_neuron, config, config.neuron), layer_keys(config.values["neuron"])
    if not (config.neuron_lists or layers):
        return build(usual)
    made: list[nn.Module] = []
    with torch.device("meta"):
        found = neuron_layers(build(lambda norm: made.append(usual(norm=norm)) or made[-1]))  # type: ignore
    names = {part: name for name, layer in found.items() for part in layer.modules()}
    for key, values in config.neuron_lists.items():
        if len(values) != len(made):
            raise InputError(
                f"neuron.{key} has {len(values)} values, but model={config.model.name} has {len(made)} neuron "
                f"layers: give one value, or a list of {len(made)}."
            )
    own = [names[neuron] for neuron in made if neuron in names]
    chosen = {pattern: {name for name in own if f".{pattern}." in f".{name}."} for pattern in layers}
    if unknown := [pattern for pattern in layers if not chosen[pattern]]:
        raise InputError(f"{LAYERS}.{unknown[0]} names no layer. The model's neuron layers are {', '.join(own)}.")
    order = sorted(layers, key=lambda pattern: (-len(chosen[pattern]), pattern))  # The narrowest has the last word.
    patterns = ([pattern for pattern in order if names.get(neuron) in chosen[pattern]] for neuron in made)
    parts = iter([_layer_part(config, place, each) for place, each in enumerate(patterns)])
    return build(lambda norm: _neuron(config, next(parts), norm))


def _layer_part(config: Config, place: int, patterns: Sequence[str]) -> Part:
    """The neuron of the layer at this ``place``, which these names under ``neuron.layers`` stand for."""
    part, group, node = config.neuron, "neuron", config.values["neuron"]
    listed, layers = {key: values[place] for key, values in config.neuron_lists.items()}, layer_keys(node)
    node = {key: value for key, value in node.items() if key != "layers" or not layers} | listed
    for pattern in patterns:
        if pattern in config.layer_neurons:
            part = config.layer_neurons[pattern]
            node = part.shared | suited(part.function, listed)
        group, node = f"{LAYERS}.{pattern}", node | layers[pattern]
    return read_part(group, node, {group: part.function}, trust=False)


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
    return model if isinstance(model, Network) else Network({"body": model}, input_shape, config.timesteps, encoder)


def _build_converted(config: Config, input_shape: Sequence[int], num_classes: int, neuron: Any) -> Network:
    """The family's network of ReLUs, in the form that conversion gives it."""
    if config.norm.function is not Norm:
        raise InputError(
            f"norm={config.norm.name} does not go with neuron=converted, which folds norms. Give norm=none."
        )
    ann = _build(config, input_shape, num_classes, partial(Activation, nn.ReLU()))
    return converted_form(ann, lambda channels: neuron(norm=Norm(channels)))


def _neuron(config: Config, part: Part, norm: Any) -> nn.Module:
    neuron = build_neuron(part, norm, config.timesteps, config.surrogate.build(), config.backend)
    if isinstance(neuron, PSN) and config.backend not in ("auto", "reference"):
        raise InputError(f"backend={config.backend} has no kernel for neuron={part.name}: give backend=auto.")
    if part.takes("norm") or isinstance(neuron, ConvertedIF):
        return neuron
    if isinstance(neuron, Stateful):  # It would pass for an elementwise function.
        raise InputError(f"neuron={part.name} takes no norm: give its __init__ **options, and pass them to its parent.")
    return Activation(neuron, norm)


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


def build_task(config: Config, model: Network) -> Task:
    """The ``model`` then predicts as the task does."""
    task = config.task.build(loss=config.loss.build(), model=model)
    own = None if task.read_out.__module__.startswith("snn.") else task.read_out
    model.spec = model.spec.replace(targets=dataclasses.replace(model.targets, own_read_out=bool(own)), read_out=own)
    return task


def with_class_weights(config: Config, train: Split, classes: int) -> Config:
    """For the training step. The run records what the user gave, so that its folds stay one group."""
    if not isinstance(loss := config.loss.build(), Weighted) or loss.class_weights is None:
        return config
    loss = dataclasses.replace(loss, class_weights=loss.weights_for(train.labels, classes))
    return dataclasses.replace(config, loss=dataclasses.replace(config.loss, function=lambda: loss, options={}))


def build_rule(config: Config, model: Network) -> LearningRule:
    """Ready to train ``model``, or refused."""
    rule, name = config.rule.build(), config.rule.name
    if isinstance(getattr(model, "vote", None), Vote) and name != "competitive" and not config.rule.is_own:
        raise InputError(f"rule={name} cannot train diehl_cook. Give experiment=stdp_mnist, or rule=competitive.")
    if not getattr(rule, "writes", False) and not any(p.requires_grad for p in model.parameters()):
        raise InputError("model has no parameter to train. Thaw one, or give trainer.epochs=0 to score it.")
    if not isinstance(rule, LearningRule):  # One of the user's needs only __call__.
        return rule
    try:
        if rule.writes and (config.compile or config.demands_graphs):
            raise InputError("it changes weights itself, which a graph would miss. Drop compile and cuda_graphs.")
        if config.trainer.patience and not rule.open_ended:
            raise InputError("it needs its last epochs, which trainer.patience may skip. Leave that out.")
        if config.compile and not rule.compiles:
            raise InputError("it changes the layers' gradients as it runs, which compile=true would miss. Choose one.")
        if rule.steps_in_memory and isinstance(getattr(model, "one_step", None), OneStep):
            raise InputError("it needs each step's outputs, but model returns [B, K]. Return [T, B, K].")
        rule.prepare(model)
    except InputError as error:
        raise InputError(f"rule={name} does not go with this run: {error}") from None
    return rule


def steps_in_memory(config: Config) -> int | None:
    """How many steps training holds at once, unless that is all of them. Scoring a run imports no user's rule."""
    return None if config.rule.is_own else config.rule.build().steps_in_memory


def evaluation_size(config: Config) -> int:
    """The samples in a batch that is only scored: as many as in training, or fewer where that holds fewer steps."""
    size, steps = config.data.batch_size, steps_in_memory(config) or config.timesteps
    return max(1, min(size, size * steps * _STEPS_WITHOUT_GRAPH // config.timesteps))


def validate_config(config: Config) -> None:
    """Build every part once, with no memory behind it, so that a bad value is refused before any data loads."""
    for part in config.own_parts:
        part.require()
    if not (config.trainer.epochs or config.init_from or config.model.is_own or config.request.module is not None):
        raise InputError(
            "trainer.epochs=0 is out of range for a new model, which has no weights to score. Give 1 or more, or "
            "the weights: finetune=RUN, or a module to snn.fit."
        )
    config.selected  # noqa: B018
    config.rule.build()
    if given := idle_among(config.request.overrides, config.model.name, config.rule.name):
        raise InputError(f"{given[0]} has no effect on model={config.model.name}, whose settings are keys of model.")
    config.scheduler.build()
    config.optimizer.build(model=nn.Linear(1, 1))
    if not config.model.is_own and config.request.module is None:  # A user's need not take this shape.
        with torch.device("meta"):
            model = build_model(config, (3, 32, 32), 10)
        count = sum(parameter.numel() for parameter in model.parameters())
        check_total(f"At these sizes, model={config.model.name} has", count, "parameters", PARAMETERS)
        train_only(model, config.trainer.train_only)
        if config.init_from is None:  # Otherwise it may name keys that only the old run has.
            select("init_skip", config.init_skip, model.state_dict())
        device = choose_device(config.device)
        if not config.devices:  # Such a cell holds no GPU yet, and the default one may be somebody else's.
            backend_in_use(model, device)


def idle_among(keys: Collection[str], model: str, rule: str) -> list[str]:
    """The ``keys`` that a run of these options never reads."""
    idle = getattr(PARTS["rule"].get(rule), "idle", ())
    if model in PARTS["model"] and "neuron" not in parameters(PARTS["model"][model]):
        idle += ("neuron", "norm", "surrogate")
    return [key for key in keys if key in idle or key.partition(".")[0] in idle]


def select(option: str, patterns: Collection[str], keys: Collection[str]) -> set[str]:
    """The ``keys`` that hold one of ``patterns`` as whole dotted parts: ``threshold``, ``fc2``, ``norm.weight``."""
    chosen: set[str] = set()
    for pattern in patterns:
        matches = {key for key in keys if f".{pattern}." in f".{key}."}
        if not matches:
            names = {part for key in keys for part in key.split(".") if not part.isdigit()}
            raise InputError(f"{option} names {pattern}, but the model has none to choose. {suggest(pattern, names)}")
        chosen |= matches
    return chosen


def train_only(model: nn.Module, patterns: Collection[str]) -> None:
    """Freeze every parameter that ``patterns`` do not name. With none, all train."""
    parameters = dict(model.named_parameters())
    if patterns:
        for key in parameters.keys() - select("trainer.train_only", patterns, parameters):
            parameters[key].requires_grad_(False)


def has_own_length(config: Config) -> bool:
    """Whether T is a fact of the samples. Otherwise the reader bins or cuts them to a number that it must be given."""
    reader, options = config.dataset, config.dataset.options
    if reader.is_own:
        return "timesteps" not in (taken := parameters(reader.function)) or taken["timesteps"].default is None
    return None not in (options.get("bin_ms", ...), options.get("sequence", ...)) and not options.get("truncate")


def read_dataset(config: Config, timesteps: int | None, *, any_length: bool = False) -> Dataset:
    """As its reader gives it. Sequences must fit ``timesteps``, unless they may have ``any_length``."""
    given = {"timesteps": timesteps} | ({} if config.data.group is None else {"group": config.data.group})
    limit = None if any_length else timesteps
    return read_from(config.data.root, lambda root: config.dataset.build(root=root, **given), limit)


def load_splits(
    config: Config, trained: Spec | None = None, *, adapts: bool = False, **records: Any
) -> tuple[Dataset, Split, Split | None, Split]:
    """The dataset, with its training, validation and test splits. A ``trained`` model gets them as it has seen them.

    One that ``adapts`` may get other classes. ``records`` tell ``make_splits`` what earlier runs have learnt from.
    """
    data = config.data
    # Where the data gave T, today's may be longer. These readers never cut, so a saved run can be scored on it too.
    saved = config.request.source("timesteps") is Source.RUN and config.dataset.name in FOUND_BY_PATH
    whole = (saved or "timesteps" in config.request.followed) and has_own_length(config)
    dataset = config.request.dataset or read_dataset(config, None if whole else config.timesteps)
    dataset = read_for(dataset, trained, adapts=adapts)
    told = config.request.source("timesteps") in (Source.GIVEN, Source.FILE)
    if trained and "timesteps" in trained.unknown and not (told or (dataset.train.sequence and has_own_length(config))):
        raise InputError("Neither the model nor the data says how many steps a sample has. Give that as timesteps.")
    if dataset.train.sequence and config.encoder.name != "direct" and not isinstance(config.encoder.build(), Stateful):
        raise InputError(
            f"encoder={config.encoder.name} turns a static input into a sequence, but data={config.dataset.name} "
            "holds sequences already. Give encoder=direct or encoder=delta."
        )

    def prepare(dataset: Dataset) -> Dataset:
        if config.image_shape is not None:
            dataset = with_image_shape(dataset, config.image_shape)
        try:
            return matched(config.bare_task.read(dataset), trained, adapts=adapts)
        except InputError as error:
            where = f"data.root={data.root}" if config.has_own_data else f"data={config.dataset.name}"
            raise InputError(f"In {where}: {error}") from None

    undivided = tuple(split.fingerprint() for split in dataset.splits) if data.folds else ()
    dataset, train, val, test = make_splits(dataset, data, prepare, published=not config.has_own_data, **records)
    if (data.mixup or data.cutmix) and (train.labels.dim() > 1 or train.lengths is not None):
        raise InputError(
            "data.mixup and data.cutmix need one class for each sample, and samples of one length. Give 0 for both."
        )
    if train.each_step:
        _check_targets({"training": train, "validation": val, "test": test})
    return dataclasses.replace(dataset, whole=undivided), train, val, test


def _check_targets(splits: dict[str, Split | None]) -> None:
    for name, split in splits.items():
        if (
            split is not None
            and not (split.labels.isfinite() if split.labels.is_floating_point() else split.labels >= 0).any()
        ):
            raise InputError(
                f"No step of the {len(split):,} {name} sequences has a target. Give another data.split_seed, or choose "
                "more with data.val_fraction, data.train_limit or data.test_limit."
            )
