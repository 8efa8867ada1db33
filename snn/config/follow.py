"""The defaults that follow the data and the model. They are worked out when a run begins, and it records them."""

import dataclasses
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from snn.config.build import build_neuron, has_own_length, load_splits, read_dataset, validate_config
from snn.config.defaults import Defaults, current_defaults
from snn.config.options import TARGET, as_node, default_arguments, function_of, parameters
from snn.config.resolve import resolve
from snn.config.schema import Config, Request, has_own_data, layer_keys
from snn.data.dataset import Dataset, evenly_spaced
from snn.data.images import refuse_dim
from snn.errors import InputError
from snn.layers.norms import Norm
from snn.models.spec import Spec
from snn.neurons.base import Activation, Neuron
from snn.registry import PARTS

UPDATES, MOST_EPOCHS = 500, 200
"""What a small dataset of the user's is trained for, unless that takes so many epochs."""
SMALLEST_SIDE, LARGEST_SIDE = 8, 96
"""Of VGG9's images. It halves them three times, and its first linear layer grows with their area."""


@dataclass(frozen=True)
class _Left:
    """``key in left`` says whether the user and the experiment have left a key, or a group's option, to us."""

    request: Request
    defaults: Defaults

    @property
    def experiment(self) -> dict[str, Any]:
        return self.defaults.files.get(f"experiment={self.request.choices.get('experiment')}", {})

    def __contains__(self, key: str) -> bool:
        given = {*self.request.sources, *self.request.choices, *self.experiment}
        return not given & {key, f"{key}.name", f"{key}.{TARGET}"}

    def name(self, group: str) -> str | None:
        """The option so far, unless the part is the user's own."""
        node = as_node(group, self.request.values.get(group, {}))
        return None if node.get(TARGET) is not None else node.get("name")


def follow(request: Request, defaults: Defaults, pretrained: Spec | None) -> Config:
    """``resolve`` for a run that is to train. The data is read if a default rests on it, and is then not read again."""
    if defaults.followed is not None or not defaults.models:  # It has begun, or its sweep is older than these rules.
        return resolve(dataclasses.replace(request, dataset=None), defaults, pretrained)
    left = _Left(request, defaults)
    inherits = request.values.get("finetune") is not None
    picks = "model" in left and not inherits and _varies(request.values)
    # Until the model is known, the keys that the user gives it cannot be checked.
    unknown = {group: defaults.compose({})[group] for group in ("model", "norm") if picks and group in left}
    sketch = dataclasses.replace(request, values=request.values | unknown)
    followed = _of_optimizer(left)
    config = resolve(sketch, defaults.following(_of_model(left.name("model"), left) | followed), pretrained)
    if not _varies(config.values) or (inherits and "data" in left and "data.root" in left):
        return config
    if not picks:
        validate_config(config)

    whole, steps = "timesteps" in left and has_own_length(config), config.timesteps
    if "timesteps" in left and not inherits:  # One step is what an activation needs only of a static input.
        steps = defaults.compose(request.choices | {"neuron": "lif"})["timesteps"]
    dataset = read_dataset(config, None if whole else steps, any_length="timesteps" in left)
    refuse_dim(dataset)
    longest = max(split.inputs.shape[1] for split in dataset.splits)
    if "timesteps" in left and dataset.train.sequence:
        followed["timesteps"] = longest if whole or dataset.train.lengths is None else max(longest, steps)
    if "trainer.epochs" in left and config.has_own_data:
        followed["trainer.epochs"] = _epochs(config, dataset)
    image = (dataset.input_shape if config.image_shape is None else config.image_shape)[1:]
    size = _size_of_maps(config, dataset) if picks or left.name("model") == "unet" else ()
    if picks:
        followed["model"] = "unet" if size else _model(config, dataset, image)
    if size and size != tuple(image) and "model.output_size" in left and not inherits:
        followed["model.output_size"] = list(size)
    followed = _of_model(followed.get("model", left.name("model")), left) | followed
    # A norm for each step needs samples that are alike at that step, and all there.
    unaligned = dataset.train.sequence and (len(dataset.input_shape) == 1 or dataset.train.lengths is not None)
    if unaligned and "norm" in left and request.module is None and followed.get("norm", left.name("norm")) == "bntt":
        followed["norm"] = "bn"
    return resolve(dataclasses.replace(request, dataset=dataset), defaults.following(followed), pretrained)


def usual_values(options: Mapping[str, str]) -> dict[str, Any]:
    """The config of a command that gives only these groups' options, before its data is read."""
    defaults = current_defaults()
    choices = {group: name for group, name in options.items() if name in defaults.options(group)}
    followed = _of_model(choices.get("model"), _Left(Request(defaults.compose(choices), choices=choices), defaults))
    own = {group: {TARGET: name} for group, name in options.items() if group not in choices}
    return defaults.complete(defaults.following(followed).compose(choices) | own)


def _varies(values: Mapping[str, Any]) -> bool:
    """Of a config's data: all but the named sets of images, of which their files say all."""
    reader = PARTS["data"].get(str(as_node("data", values.get("data", {})).get("name")))
    return has_own_data(values) or (reader is not None and "timesteps" in parameters(reader))


def _epochs(config: Config, dataset: Dataset) -> int:
    """In tens, so that a few samples more or less change nothing. All folds get those of the first."""
    data, trainer = config.data, config.trainer
    if min(len(dataset.train), data.train_limit or math.inf) > 2 * UPDATES * data.batch_size / max(1, trainer.epochs):
        return trainer.epochs  # A large dataset is not split twice.
    first = dataclasses.replace(data, fold=None if data.fold is None else 0)
    train = load_splits(
        dataclasses.replace(config, data=first, request=dataclasses.replace(config.request, dataset=dataset))
    )[1]
    updates = math.ceil(max(1, len(train) // data.batch_size) / trainer.accumulate)
    needed = min(MOST_EPOCHS, 10 * math.ceil(UPDATES / updates / 10))
    return trainer.epochs if updates * trainer.epochs >= UPDATES else max(trainer.epochs, needed)


def _size_of_maps(config: Config, dataset: Dataset) -> tuple[int, ...]:
    """If the task takes some targets for maps. Where it refuses them, it will say so when the splits are made."""
    if len(dataset.input_shape) == 3 and (y := dataset.train.y) is not None and (y.ndim > 2 or y.dtype == object):
        few = dataset.train.select(evenly_spaced(len(dataset.train), 64))
        with suppress(InputError):
            train = config.bare_task.read(dataclasses.replace(dataset, train=few, test=few)).train
            return tuple(train.labels.shape[-2:]) if train.maps else ()
    return ()


def _model(config: Config, dataset: Dataset, sides: tuple[int, ...]) -> str:
    if len(sides) == 2 and min(sides) >= SMALLEST_SIDE:
        return "vgg9_bntt" if math.prod(sides) <= LARGEST_SIDE**2 else "vgg11_bntt"
    with torch.device("meta"):
        neuron = build_neuron(config.neuron, Norm(1), config.timesteps, config.surrogate.build(), "reference")
    # The neurons of one sweep are compared in one model.
    kinds = [type(neuron), *(PARTS["neuron"][name] for name in config.request.rivals if name in PARTS["neuron"])]
    return "rsnn" if dataset.train.sequence and all(map(_recurs, kinds)) else "mlp"


def _recurs(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, Neuron) and kind.streams and not issubclass(kind, Activation)


def _of_optimizer(left: _Left) -> dict[str, Any]:
    """An experiment's rate and decay are for its optimiser. What suits AdamW or Muon would ruin a run with SGD."""
    request, keys = left.request, [key for key in ("lr", "weight_decay") if f"optimizer.{key}" in left.experiment]
    if not keys:
        return {}
    node = as_node("optimizer", request.values.get("optimizer", {}))
    tuned = left.defaults.compose({"experiment": request.choices["experiment"]})["optimizer"]["name"]
    names = {tuned, str(node.get(TARGET) or node.get("name")).rpartition(".")[2].lower()}
    if names in ({tuned}, {"adamw", "muon"}):
        return {}
    own = default_arguments(function_of("optimizer", node, request.objects, trust=request.trusts("optimizer")))
    own |= left.defaults.files.get(f"optimizer={request.choices.get('optimizer')}", {})
    return {f"optimizer.{key}": own.get(f"optimizer.{key}", own[key]) for key in keys if key in own}


def _of_model(name: str | None, left: _Left) -> dict[str, Any]:
    """The parts that the model has in Python. A surrogate comes with its neuron, as it does there."""
    if left.request.module is not None:
        return {}
    # An experiment's keys are for the parts that it was tuned with, and a neuron or a rule may bring parts too.
    chosen = (left.defaults.files.get(f"{group}={left.name(group)}", ()) for group in ("neuron", "rule"))
    theirs = set(left.experiment).union(*chosen) - {"neuron.name"}
    groups = {group for group in ("neuron", "norm", "surrogate") if group in left}
    groups -= {key.partition(".")[0] for key in theirs}
    groups -= set() if "neuron" in groups else {"surrogate"}
    brought = left.defaults.models.get(str(name), {})
    followed = {key: value for key, value in brought.items() if key.partition(".")[0] in groups}
    # One step is what an activation needs only if no layer has spiking neurons in its place.
    layers = layer_keys(as_node("neuron", left.request.values.get("neuron", {}))).values()
    files = (left.defaults.files.get(f"neuron={k.get('name')}", ()) for k in layers if k.keys() & {"name", TARGET})
    if "timesteps" in left and "finetune" in left and any("timesteps" not in file for file in files):
        followed["timesteps"] = left.defaults.compose(left.request.choices | {"neuron": "lif"})["timesteps"]
    # A soft reset damps the gradient that the feedback amplifies. If it is detached, long sequences overflow.
    own = left.defaults.declared.get(f"neuron={left.name('neuron')}")
    recurrent = name == "rsnn" or left.name("neuron") == "rlif"
    decided = left.experiment.keys() & {"neuron", "neuron.detach_reset"}
    if recurrent and not decided and (own is None or "neuron.reset" in own):
        followed["neuron.detach_reset"] = False
    # A real number follows its inputs from step to step, which slow neurons and a slow readout would smear.
    tuned = any(key.startswith(("neuron.", "model.readout_", "model.learn_readout")) for key in left.request.sources)
    if name == "rsnn" and left.name("task") == "regression":
        if all(f"model.{key}" in left for key in ("readout_leak", "readout_unit_gain", "learn_readout_leak")):
            followed["model.readout_leak"] = 0.0
        if "neuron" in groups and not tuned:
            followed |= {"neuron": "plif"} | ({"model.dropout": 0.3} if "model.dropout" in left else {})
    return followed
