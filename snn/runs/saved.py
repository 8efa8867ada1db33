"""Opening a saved run: for ``snn.load``, for the commands, and as a teacher."""

import logging
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from snn import hardware
from snn.config.build import build_model, build_task, evaluation_size, load_splits
from snn.config.defaults import current_defaults
from snn.config.matching import READING, normalisation, set_spec
from snn.config.modules import GivenModel, SavedLayers, has_architecture
from snn.config.objects import parts_of
from snn.config.options import TARGET, Absent, Objects, as_node, is_absent, targets_in
from snn.config.resolve import IMPORTING, changed, given_state, refuse_idle, resolve
from snn.config.schema import ARCHITECTURE, Config, differences, listed
from snn.data.batches import Batches
from snn.data.dataset import Preprocess, Split
from snn.errors import InputError
from snn.layers.statistics import tensor_shapes
from snn.models import Network
from snn.models.spec import Spec
from snn.registry import NETWORK
from snn.runs import provenance
from snn.runs.checkpoint import (
    BEST,
    LAST,
    Checkpoint,
    find_checkpoint,
    is_nir,
    load_weights,
    prepare_for,
    read_checkpoint,
    wrap_like,
)
from snn.runs.learnt import learnt_by
from snn.runs.migrate import began_in_format_1
from snn.runs.provenance import IGNORE
from snn.runs.transfer import is_in_weights, transfer

_log = logging.getLogger(__name__)

_CHANGEABLE = ("timesteps", "device", "precision", "backend", "data", "neuron", "surrogate", "encoder", IGNORE)
_TO_SAY_IT = "To say it, load the model and save it with snn.save(model, path, preprocess=(mean, std))."


@dataclass(frozen=True)
class SavedRun:
    checkpoint: Checkpoint
    config: Config
    model: Network
    """In eval mode. It is on the CPU until the run is ``placed``."""

    @property
    def path(self) -> Path:
        return self.checkpoint.path

    @property
    def unknown(self) -> tuple[str, ...]:
        """Which of ``classes`` and ``preprocess`` were not given to ``snn.save``."""
        return self.checkpoint.spec.unknown

    @property
    def checkpoints(self) -> list[Path]:
        """No output replaces these, even with ``--force``."""
        return [self.path, self.path.parent / BEST, self.path.parent / LAST]

    @cached_property
    def device(self) -> torch.device:
        return hardware.choose_device(self.config.device)

    @cached_property
    def precision(self) -> str:
        """As in the run itself where that can be, so that the score is the same."""
        setup = {} if "precision" in self.config.request.overrides else self.checkpoint.spec.setup
        return hardware.precision_again(setup, self.config.precision, self.device)

    @property
    def tested_on(self) -> int | None:
        """The fingerprint of the run's own test split, unless other data was asked for. Events are binned by T."""
        other = any(key.partition(".")[0] in ("data", "timesteps") for key in self.config.request.overrides)
        return None if other else self.checkpoint.spec.setup.get("data", [None])[-1]

    def placed(self) -> "SavedRun":
        """Ready for a command: on its device, and with the code that it was trained with."""
        spec = self.checkpoint.spec
        ignored = self.config.ignore_code_changes and IGNORE in self.config.request.overrides
        then = provenance.recorded(spec.setup).latest()
        if not ignored and (edits := provenance.of_code(self.config, (*NETWORK, "data", "task")).changes(then)):
            raise InputError(
                f"{self.path} was trained with {edits[0]}, so its weights may not suit today's. Restore that version, "
                f"or to use them with today's code add {IGNORE}=true."
            )
        if "preprocess" in self.unknown:
            _log.warning(
                "%s does not say how its inputs were normalised. A dataset of images gets its usual mean and deviation "
                "here, an image file is only divided by 255, and other numbers stay as they are. %s",
                self.path,
                _TO_SAY_IT,
            )
        if "backend" not in self.config.request.overrides and spec.config["backend"] == "reference":
            self.model.use_reference()
        self.model.to(self.device)
        return self

    def takes_sequences(self) -> bool | None:
        """Where the model does not say, its data does, if that can be read."""
        if (told := self.model.spec.takes_sequences) is None:
            with suppress(InputError):
                return load_splits(self.config)[0].train.sequence
        return told

    def test_batches(self) -> Batches:
        """The test split of the config's data, with the preprocessing that the model was trained with."""
        return self.batches(self.splits()[1])

    def batches(self, split: Split) -> Batches:
        preprocess: Any = self.model.preprocess
        return Batches(split, preprocess, batch_size=evaluation_size(self.config), device=self.device)

    def splits(self) -> tuple[Split, Split]:
        """The training and the test split, once they are known to fit the model."""
        spec = self.model.spec
        sources = learnt_by(str(self.path), self.checkpoint.spec, self.config, trains=False)
        dataset, train, _, test = load_splits(self.config, spec, sources=sources, trains=False)
        name = self.config.dataset.name
        if not self.model._takes(dataset.input_shape):
            raise InputError(
                f"data={name} has inputs {list(dataset.input_shape)}, but {self.path} takes "
                f"{list(self.model.input_shape)}. Choose data that fits."
            )
        if test.each_step != self.model.targets.each_step:
            wanted = "step" if self.model.targets.each_step else "sample"
            raise InputError(f"{self.path} predicts for each {wanted}, and data={name} has no such targets.")
        if is_nir(self.path) and spec.sequence and not test.sequence and "timesteps" not in self.unknown:
            raise InputError(f"{self.path} takes encoded sequences, but data={name} is static. Evaluate its run.")
        asked = self.config.request.overrides.keys()
        other = asked & {"data", "data.root", "data.dataset", "data.bin_ms"} and "timesteps" not in asked
        if dataset.uncut_steps and other and test.fingerprint() != self.checkpoint.spec.setup.get("data", [None])[-1]:
            raise InputError(
                f"These recordings last up to {dataset.uncut_steps} frames, and the run has {self.config.timesteps}. "
                f"Give timesteps={dataset.uncut_steps} to keep all events, or timesteps={self.config.timesteps} to cut."
            )
        self.model.input_shape = dataset.input_shape  # Only a model for any image size can have had another.
        self.model.classes, self.model.preprocess = dataset.classes, dataset.preprocess
        if "preprocess" in self.unknown:
            if not dataset.preprocess.pixels:
                self.model.preprocess = Preprocess.unchanged(dataset.input_shape)
        elif normalisation(dataset, spec) is None:
            kinds = ["8-bit images", "numbers that are no pixels"][:: 1 if dataset.preprocess.pixels else -1]
            raise InputError(
                f"data={name} has {kinds[0]}, but {self.path} was trained on {kinds[1]}. Give data of that kind, or "
                "say how the model takes it, with snn.save(model, path, preprocess=(mean, std))."
            )
        if self.tested_on is not None and test.fingerprint() != self.tested_on:
            _log.info(
                "The data under data.root=%s has changed, so this is not the run's own test split.",
                self.config.data.root,
            )
        return train, test


def open_run(
    source: str | os.PathLike[str] | Checkpoint,
    changes: Mapping[str, Any] | None = None,
    *,
    trust: bool = False,
    objects: Objects | None = None,
    module: nn.Module | None = None,
) -> SavedRun:
    """The model of a run folder or a checkpoint, with its weights.

    ``changes`` maps dotted keys to values, or a group to the option or the node that replaces it. ``objects`` stand for
    the parts that the run names by ``_target_``, and a ``module`` gets the weights in place of a new model.
    """
    changes, objects = dict(changes or {}), dict(objects or {})
    if not isinstance(checkpoint := source, Checkpoint):
        keys = [key for key in IMPORTING if f"model.{key}" in changes and is_nir(checkpoint)]
        checkpoint = read_checkpoint(checkpoint, {key: changes.pop(f"model.{key}") for key in keys})
    spec = checkpoint.spec
    # The device and the back end that it was trained on need not exist here.
    values: dict[str, Any] = spec.config | {"device": "auto", "backend": "auto"}
    targets = targets_in(values)
    for key in changes:
        group = key.partition(".")[0]
        moved = key == f"{group}.{TARGET}" and is_absent(targets.get(group))
        if group not in (*_CHANGEABLE, *objects) and not moved:
            hint = ' For another task, save it with config={"task": ...}.' * (key == "task")
            raise InputError(f"{key} cannot change in a trained model. These can: {', '.join(_CHANGEABLE)}.{hint}")
    if module is not None:  # It needs none of the code that the run was built with.
        objects = {g: Absent(g, str(name)) for g, name in targets.items() if name and g != "encoder"} | objects
    elif f"model.{TARGET}" in changes:
        values["model"] = {key: value for key, value in values["model"].items() if key != ARCHITECTURE}
    elif spec.layers is not None:
        refuse_idle(changes, NETWORK, "Leave that out, or change the layers in Python.")
        objects["model"] = SavedLayers(spec.layers, spec.outputs or 0)
    request = changed(values, changes, objects, trust=trust)
    if (data := request.values["data"]).get("name") == "csv" and data.get("features") is None:
        data["features"] = list(spec.preprocess.features) or None  # Columns go by their names.
    for key in READING:  # Other recordings are read as the run's were.
        if key in data and key in values["data"] and f"data.{key}" not in changes:
            data[key] = values["data"][key]
    with torch.random.fork_rng(devices=[]), _naming(checkpoint.path, changes):  # The initial weights' draws are undone.
        config = resolve(request)
        if module is None:
            model = build_model(config, spec.input_shape, spec.outputs or 0)
        else:
            model = _around(module, spec, config)
    if module is not None:
        _load_into(model, module, checkpoint)
    else:
        layers = spec.layers if isinstance(config.model.function, SavedLayers) else None
        as_trained = {key: spec.config[key] for key in ("device", "backend")}
        model.spec = spec.replace(config=config.values | as_trained, layers=layers, objects=model.spec.objects)
        prepare_for(model, checkpoint.state_dict)
        transfer(model, config, checkpoint, given_state(config, changes), trains=False)
    if spec.targets.own_read_out and not config.task.is_absent:
        build_task(config, model)
    return SavedRun(checkpoint, config, model.eval())


@contextmanager
def _naming(path: Path, changes: Collection[str]) -> Iterator[None]:
    """A fault is the file's, unless it lies in a key that the user has changed."""
    try:
        yield
    except InputError as error:
        raise (error if error.key in changes else InputError(f"In {path}: {error}")) from None


def _around(module: nn.Module, spec: Spec, config: Config) -> Network:
    if isinstance(module, Network):
        return module
    model = GivenModel(module)(spec.input_shape, spec.outputs or 0, config.timesteps, config.encoder.build())
    return model.to(next(module.parameters(), torch.empty(0)).device)


def _load_into(model: Network, module: nn.Module, checkpoint: Checkpoint) -> None:
    """A checkpoint's weights in the user's ``module``, which is changed only if all of them fit."""
    spec, weights, path = checkpoint.spec, checkpoint.state_dict, checkpoint.path
    target = module if weights.keys() == module.state_dict().keys() else model  # as of a shipped family's run
    wrap_like(target, weights)
    shapes = tensor_shapes(target, weights), tensor_shapes(target, target.state_dict())
    for key in (*shapes[1], *weights):
        there, here = (each.get(key, "absent") for each in shapes)
        if there != here:
            raise InputError(f"{key} is {there} in {path}, but {here} in model. Build it as it was for that run.")
    if not model._takes(spec.input_shape):
        raise InputError(
            f"model takes samples of {list(model.input_shape)}, but those of {path} are {list(spec.input_shape)}."
        )
    parts = _parts(model, spec)
    load_weights(target, weights, path)
    network = {key: node for key, node in parts.config.items() if key in NETWORK}
    model.spec = spec.replace(config=spec.config | network, objects=parts.objects)
    set_spec(module, model.spec)


def _parts(module: nn.Module, spec: Spec) -> Spec:
    """Only a family's model has a config."""
    with suppress(InputError):
        if isinstance(module, Network):
            return parts_of(module)
    return replace(spec, config={})


def other_settings(module: nn.Module, spec: Spec) -> str:
    """In words, how the user's ``module`` is built otherwise than the one that a checkpoint is of."""
    if (trained := spec.config["model"].get(ARCHITECTURE)) is not None:
        return "" if has_architecture(module, trained) else "other layers or settings"
    changes = _other_settings(spec.config, _parts(module, spec).config)
    return f"another {listed(changes)}" if changes else ""


def _other_settings(saved: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Those in which a model differs from a saved config, and that no weight replaces."""
    keys = [key for key in ("model", "neuron", "norm", "encoder", "timesteps") if key in own]
    changes = differences(*({key: values[key] for key in keys} for values in (saved, current_defaults().complete(own))))
    return {key: pair for key, pair in changes.items() if None not in pair and not is_in_weights(key)}


def read_teacher(config: Config, folder: Path, saved: Checkpoint | None) -> Checkpoint:
    """The teacher's checkpoint. A student that is ``saved`` in ``folder`` needs it to go on."""
    cure = f"Put that back, or give another run_dir, with init_from={folder} to keep the student's weights."
    try:
        path = find_checkpoint(str(config.teacher))
    except InputError as error:
        if saved is None:
            raise InputError(f"teacher={error}") from None
        raise InputError(f"teacher={config.teacher} is gone, and run_dir={folder} needs it to go on. {cure}") from None
    teacher = read_checkpoint(path)
    if "preprocess" in teacher.spec.unknown and not began_in_format_1(config.values):  # Those gave it the student's.
        raise InputError(f"teacher={config.teacher} does not say how its inputs were normalised. {_TO_SAY_IT}")
    return teacher


def open_teacher(checkpoint: Checkpoint, student: Config) -> SavedRun:
    """Code that the ``student`` names too is the user's own, and needs no trust."""
    values = checkpoint.spec.config
    if ARCHITECTURE in as_node("model", values.get("model")) and checkpoint.spec.layers is None:
        raise InputError(
            f"teacher={student.teacher} was trained as a module with code of its own, which its checkpoint cannot "
            "build again. Train it with a function or class as model, which the trainer calls."
        )
    targets = targets_in(values)
    shared = {part.group: part.function for part in student.own_parts if part.name == targets[part.group]}
    for group in set(NETWORK) - shared.keys() if checkpoint.spec.layers is None else ():
        if is_absent(targets[group]):
            raise InputError(
                f"teacher={student.teacher} cannot be built from its checkpoint: its {group}, {targets[group]}, was an "
                "object in a Python program. Give this run the same one, or train the teacher with one from a file."
            )
    backend = "reference" if student.backend == "reference" else "auto"
    return open_run(checkpoint, {"backend": backend}, trust=student.request.trust, objects=shared)
