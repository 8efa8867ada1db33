"""``snn.save``: a checkpoint of a model that was trained in any loop."""

import copy
import io
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from snn.config.given_model import model_node
from snn.config.network_nodes import network_nodes, rebuilding_nodes
from snn.config.options import OBJECT, TARGET
from snn.config.schema import parse_config, with_defaults
from snn.data.dataset import Preprocess
from snn.data.images import MODES
from snn.errors import InputError
from snn.layers.introspection import PARALLEL, unwrapped
from snn.models import Network
from snn.models.targets import Targets
from snn.outputs import check_outputs, write_output
from snn.runs.checkpoint import UNKNOWN, Origin, contents_of

_NO_DATA = {TARGET: f"{OBJECT}.data"}
_OTHERWISE = "Keep its weights with torch.save(model.state_dict(), path), or train it with snn.fit(model=...)."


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

    The checkpoint's config is derived from the model, and is checked by building the model again. A model from
    ``snn.fit`` or ``snn.load`` already knows its preprocessing, classes and data.

    Args:
        model: A model of one of the families in ``snn.models``, or one from ``snn.fit`` or ``snn.load``.
        path: The ``.pt`` file to write.
        preprocess: The ``(mean, std)`` by which its inputs were normalised, each a number or one for each channel.
            For images they apply to pixels from 0 to 1. Without them, every command warns that it has to guess.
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
        raise InputError(f"model is a {type(model).__name__}, which no config can build again. {_OTHERWISE}")
    origin: Origin | None = vars(model).get("_origin")
    values = _settings(model, origin, config or {})
    try:
        values, outputs = _with_network(values, model, origin)
    except InputError as error:
        raise InputError(f"No config builds this model again: {str(error).rstrip('.')}. {_OTHERWISE}") from None

    own: dict[str, Any] = {"classes": model.classes, "preprocess": model.preprocess}
    own = {name: value for name, value in own.items() if not origin or value is not origin.placeholders.get(name)}
    classes = own.get("classes") if classes is None else classes
    given = own.get("preprocess") if preprocess is None else preprocess
    saved = copy.copy(model)
    saved.classes = _classes(range(outputs) if classes is None else classes, outputs)
    saved.preprocess = _preprocess((0, 1) if given is None else given, model.input_shape)
    saved.targets = _targets(model.targets, values["task"], outputs)
    contents = contents_of(saved, values)
    contents[UNKNOWN] = [name for name, value in (("classes", classes), ("preprocess", given)) if value is None]
    if origin:  # The fingerprints are of the run's own data.
        contents["setup"] = {key: value for key, value in origin.setup.items() if not (config and key == "data")}
    buffer = io.BytesIO()
    torch.save(contents, buffer)
    write_output(file, buffer.getvalue(), "model", force=force)


def _settings(model: Network, origin: Origin | None, config: Mapping[str, Any]) -> dict[str, Any]:
    """All of the config that does not follow from the layers."""
    if origin and not config:
        return with_defaults(origin.values)
    from snn.api.composing import read_request  # ``import snn`` loads no Hydra.

    request, groups = read_request(config), ("data",) if origin else ("data", "task")
    if others := [key for key in request.overrides if key.partition(".")[0] not in groups]:
        raise InputError(f"config takes keys of {' and '.join(groups)} here, and not {others[0]}: the model has that.")
    request.choices.setdefault("task", model.targets.task)
    composed = request.compose()
    values: dict[str, Any] = (
        with_defaults(origin.values) if origin else composed | {"precision": "fp32", "data": _NO_DATA}
    )
    keys = {name: value for name, value in composed["data"].items() if f"data.{name}" in request.keys}
    chosen = "data" in request.choices or TARGET in keys
    values["data"] = composed["data"] if chosen else values["data"] | keys
    if chosen or not origin:  # Their keys are checked now, and not by the first command.
        checked = parse_config(composed | {"data": values["data"]}, trust=True, objects=request.objects).values
        values |= {group: checked[group] for group in groups}
    return with_defaults(values)


def _with_network(values: dict[str, Any], model: Network, origin: Origin | None) -> tuple[dict[str, Any], int]:
    """``values`` with the model's own groups, once these have built it again, and the number of its outputs."""
    try:
        nodes, objects, outputs = network_nodes(model)
        return values | rebuilding_nodes(model, nodes, objects, outputs), outputs
    except InputError:
        if origin is None or origin.objects is not None:
            raise
    own = model.body if type(model) is Network and "body" in model._layer_names else model
    return values | {"model": model_node(own)}, len(model.classes or ())  # type: ignore[arg-type]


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


def _targets(own: Targets, task: Mapping[str, Any], outputs: int) -> Targets:
    """A model that was trained by hand gives its targets in their own units."""
    if TARGET in task or task["name"] == own.task:
        return own
    if task["name"] == "regression":
        return Targets(bool(task["per_step"]), (0.0,) * outputs, (1.0,) * outputs)
    return Targets(each_step=task["name"] == "per_step")
