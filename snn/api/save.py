"""``snn.load`` and ``snn.save``."""

import dataclasses
import io
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from snn.config.modules import probe
from snn.config.objects import describe_object, storable_spec, with_data
from snn.config.options import TARGET, as_node, kind_of
from snn.config.resolve import changed
from snn.config.schema import ARCHITECTURE, LAYERS, layer_keys
from snn.data.dataset import Preprocess
from snn.data.images import MODES
from snn.errors import InputError, check_choice
from snn.layers.introspection import PARALLEL, unwrapped
from snn.models import Network
from snn.models.spec import Targets
from snn.outputs import check_outputs, write_output
from snn.registry import PARTS
from snn.runs.checkpoint import contents_of, read_checkpoint
from snn.runs.saved import open_run, other_settings

_log = logging.getLogger(__name__)

_OTHERWISE = "Keep its weights with torch.save(model.state_dict(), path), or train it with snn.fit(model=...)."


def load(
    source: str | os.PathLike[str],
    *,
    trust: bool = False,
    model: nn.Module | Callable[..., nn.Module] | None = None,
    **parts: Any,
) -> Network:
    """Load a trained model from a run folder or a checkpoint, on the CPU and in eval mode.

    The model has its class names as ``classes``, and its ``preprocess`` turns uint8 images into its input.

    Args:
        source: A run folder, whose best epoch is loaded, or a ``.pt`` file.
        trust: Whether the checkpoint may import the code that it names. One that names a user's own class needs this,
            unless you give the class yourself.
        model: A module that gets the weights, and stays on its device. It is returned if it is a ``Network``, and is
            otherwise the result's ``body``.
        parts: Your own classes or functions that the run was trained with, by config group, such as ``neuron=Mine``.

    Example:
        ```python
        model = snn.load("runs/a")  # a run on Fashion-MNIST
        images = torch.zeros(8, 1, 28, 28, dtype=torch.uint8)
        logits = model(model.preprocess(images))  # [8, 10]
        print(model.classes[logits[0].argmax()])
        ```
    """
    checkpoint, module = read_checkpoint(source), model if isinstance(model, nn.Module) else None
    changes: dict[str, Any] = {}
    objects, neuron = {}, as_node("neuron", checkpoint.spec.config.get("neuron"))
    layers = {f"{LAYERS}.{name}": keys for name, keys in layer_keys(neuron).items()}
    for group, value in (parts | ({} if model is module else {"model": model})).items():
        check_choice("part", group, [*PARTS, *layers])
        saved = layers.get(group) or as_node(group, checkpoint.spec.config.get(group))
        node, function = describe_object(kind_of(group), value)
        if saved.get(TARGET) is None or function is None:
            raise InputError(
                f"{group} stands for a class or function of the user's, but {checkpoint.path} has {group}="
                f"{saved.get(TARGET) or saved.get('name')}, and got {node.get(TARGET) or node['name']}. Leave it out."
            )
        if ARCHITECTURE in saved and group == "model":
            raise InputError(
                f"{checkpoint.path} was trained as a module that was built already: give model= such a module."
            )
        changes |= {f"{group}.{key}": item for key, item in node.items()}
        objects[group] = function
    spec = checkpoint.spec.replace(config=changed(checkpoint.spec.config, changes, {}, trust=False).values)
    other = "" if module is None else other_settings(module, spec)  # Opening the run calls the module.
    loaded = open_run(dataclasses.replace(checkpoint, spec=spec), trust=trust, objects=objects, module=module).model
    if other:
        _log.warning("%s was trained with %s than model has, which keeps its own.", checkpoint.path, other)
    return loaded


def save(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    preprocess: Preprocess | tuple[Any, Any] | None = None,
    classes: Sequence[str] | None = None,
    config: Mapping[str, Any] | None = None,
    force: bool = False,
) -> None:
    """Save a model as a checkpoint that ``snn.load`` and every command take, whichever loop trained it.

    The checkpoint records how the model was built, and that is checked by building it again. A model from ``snn.fit``
    or ``snn.load`` already knows its preprocessing, classes and data.

    Args:
        model: A model of one of the families in ``snn.models``, a ``Network`` of the layers of ``snn`` and PyTorch, or
            one from ``snn.fit``, ``snn.load`` or ``snn.convert``.
        path: The ``.pt`` file to write.
        preprocess: The ``(mean, std)`` by which its inputs were normalised, each a number or one for each channel.
            For images they apply to pixels from 0 to 1, and ``(0, 1)`` stands for none. They are required, unless
            the model knows them.
        classes: The names of the model's outputs.
        config: The keys of its data and its task, as for ``snn.fit``. ``snn eval`` then uses that data.
        force: Whether to replace any file, and not only one that ``snn.save`` wrote.

    Example:
        ```python
        model = snn.models.mlp(in_channels=1, image_size=28, num_classes=2, hidden=[16])
        snn.save(model, "mine.pt", preprocess=(0.5, 0.25), classes=["cat", "dog"])
        assert snn.load("mine.pt").classes == ("cat", "dog")
        ```
    """
    if isinstance(path, nn.Module):
        raise InputError("The model comes first: write snn.save(model, path).")
    file = Path(path).expanduser()
    check_outputs([(file, "model")], "Give another path", force=force, flag="force=True")
    model = unwrapped(model, *PARALLEL)
    if not isinstance(model, Network):
        raise InputError(
            f"model is a {type(model).__name__}, which does not say what it takes. Put its layers in an "
            f"snn.models.Network. Or: {_OTHERWISE}"
        )
    try:
        spec = storable_spec(model)
    except InputError as error:
        raise InputError(f"No checkpoint builds this model again: {str(error).rstrip('.')}. {_OTHERWISE}") from None
    outputs, values = spec.outputs or 0, with_data(spec.config, spec.targets, {} if config is None else config)
    if classes is None and "classes" not in spec.unknown:
        classes = spec.classes
    if preprocess is None and "preprocess" not in spec.unknown:
        preprocess = spec.preprocess
    if preprocess is None:
        raise InputError(
            "The model does not know how its inputs were normalised, and every command needs that. Give "
            "preprocess=(mean, std), for images of pixels from 0 to 1, or preprocess=(0, 1) if they were not."
        )
    spec = spec.replace(
        config=values,
        classes=_classes(range(outputs) if classes is None else classes, outputs),
        preprocess=_preprocess(preprocess, model.input_shape),
        targets=_targets(model, spec.targets, values["task"], outputs),
        unknown=("classes",) if classes is None else (),
        # The fingerprints are of the run's own data.
        setup={key: value for key, value in spec.setup.items() if not (config and key == "data")},
    )
    buffer = io.BytesIO()
    torch.save(contents_of(spec, model), buffer)
    write_output(file, buffer.getvalue(), "model", force=force)


def _classes(names: Iterable[object], outputs: int) -> tuple[str, ...]:
    classes = tuple(map(str, names))
    if isinstance(names, str) or len(classes) != outputs or len(set(classes)) != outputs:
        raise InputError(f"The model has {outputs} outputs: give classes as a list of {outputs} different names.")
    return classes


def _preprocess(given: Any, shape: Sequence[int]) -> Preprocess:
    if isinstance(given, Preprocess) and (len(given.mean), given.axes) == (shape[0], len(shape) - 1):
        return given
    try:
        mean, std = (np.broadcast_to(np.asarray(each, float).ravel(), shape[:1]) for each in given)
        sound = bool(np.isfinite([mean, std]).all() and (std > 0).all())
    except (TypeError, ValueError):
        sound = False
    if not sound:
        raise InputError(
            f"Give preprocess=(mean, std), each as one number or {shape[0]}, and the deviations above 0. "
            "For inputs that were not normalised, that is (0, 1)."
        )
    pixels = len(shape) == 3 and shape[0] in MODES  # Frames of events have two channels.
    return Preprocess(tuple(mean.tolist()), tuple(std.tolist()), pixels, len(shape) - 1)


def _targets(model: Network, own: Targets, task: Mapping[str, Any], outputs: int) -> Targets:
    """A model that was trained by hand gives its targets in their own units."""
    if TARGET in task or task["name"] == own.task:
        return own
    name, size = task["name"], tuple(probe(model, [model.timesteps, 2, *model.input_shape]).shape[3:])
    each_step = name == "per_step" or bool(task.get("per_step"))
    if name == "regression":
        return Targets(each_step, (0.0,) * outputs, (1.0,) * outputs, size)
    kind: Any = name if name in ("multilabel", "segmentation") else ""
    return Targets(each_step, size=size if name == "segmentation" else (), kind=kind)
