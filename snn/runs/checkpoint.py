"""The checkpoint format."""

import dataclasses
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from snn.config.building import build_model
from snn.config.options import Objects
from snn.config.parts import NETWORK
from snn.config.schema import Config, parse_config
from snn.data.dataset import Preprocess
from snn.data.readers import completed_preprocess
from snn.errors import InputError
from snn.files import atomic_write
from snn.interop.foreign import read_any_dict, refusal_of
from snn.models import Network
from snn.models.targets import Targets
from snn.outputs import RUN, write_output
from snn.registry import Note

FORMAT = 1
BEST, LAST = "best.pt", "last.pt"
UNKNOWN = "unknown"
"""In a file of ``snn.save``, the key that lists which of ``classes`` and ``preprocess`` are only placeholders."""


@dataclasses.dataclass(frozen=True)
class Origin(Note):
    """What a loaded model keeps of its checkpoint, as ``_origin``, so that it can be saved whole."""

    values: dict[str, Any]
    setup: dict[str, Any]
    placeholders: dict[str, Any]
    objects: Objects | None
    """``None`` if the model is the user's own module, and was not built from ``values``."""


def contents_of(model: Network, values: Mapping[str, Any]) -> dict[str, Any]:
    """What every checkpoint holds: enough to rebuild the model and to feed it."""
    assert isinstance(model.preprocess, Preprocess)
    assert model.classes is not None
    return {
        "format": FORMAT,
        "config": values,
        "state_dict": {key: tensor.cpu() for key, tensor in model.state_dict().items()},
        "input_shape": list(model.input_shape),
        "classes": list(model.classes),
        "preprocess": dataclasses.asdict(model.preprocess),
        "targets": dataclasses.asdict(model.targets),
        "sequence": model.sequence,
        "padded": model.padded,
    }


def write_checkpoint(path: Path, contents: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # Written to a file, torch.save would hide a full disk behind an error of its own.
    torch.save(contents, buffer)
    try:
        if path.name == LAST:  # The run goes on from whatever it holds, so its checksum would only cost time.
            with atomic_write(path) as file:
                file.write(buffer.getbuffer())
        else:
            write_output(path, buffer.getbuffer(), RUN)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. The previous checkpoint is whole. "
            f"Fix that, then continue with run_dir={path.parent}."
        ) from None


def find_checkpoint(source: str | os.PathLike[str]) -> Path:
    """The file itself, or a run folder's best checkpoint, or its last while no epoch has ended."""
    path = Path(source).expanduser()
    for candidate in (path, path / BEST, path / LAST):
        if candidate.is_file():
            return candidate
    problem = f"holds neither {BEST} nor {LAST}" if path.is_dir() else "does not exist"
    raise InputError(f"{path} {problem}: give a run folder or a .pt file.")


def read_checkpoint(path: Path) -> dict[str, Any]:
    contents = read_any_dict(path)
    version = contents.get("format")
    if not isinstance(version, int):
        raise refusal_of(path, contents)
    if version > FORMAT:
        raise InputError(
            f"{path} has format {version}, from a newer release; this one reads up to {FORMAT}. Upgrade snn."
        )
    kinds = {"config": dict, "state_dict": dict, "input_shape": list, "classes": list, "preprocess": dict}
    for key, kind in kinds.items():
        if not isinstance(contents.get(key), kind):
            raise InputError(f"{path} is damaged: it lacks its {key}. Copy it again, or use another.")
    contents["preprocess"] = completed_preprocess(contents["preprocess"], contents["config"].get("data"))
    return contents


def saved_config(path: Path, values: Mapping[str, Any], *, trust: bool, objects: Objects | None = None) -> Config:
    try:
        return parse_config(values, trust=trust, objects=objects)
    except InputError as error:
        raise InputError(f"In {path}: {error}") from None


def empty_model(contents: Mapping[str, Any], config: Config) -> Network:
    """A model for a checkpoint's input and classes, before its weights are loaded."""
    with torch.random.fork_rng(devices=[]):  # The initial weights are thrown away, and so are their draws.
        model = build_model(config, contents["input_shape"], len(contents["classes"]))
    vars(model).pop("_recipe", None)  # The config says more.
    return furnished(model, contents, config)


def trained_model(contents: Mapping[str, Any], config: Config, path: Path) -> Network:
    """The same with the checkpoint's weights, in eval mode."""
    model = empty_model(contents, config)
    load_weights(model, contents["state_dict"], path)
    return model.eval()


def furnished(model: Network, contents: Mapping[str, Any], config: Config | None) -> Network:
    """``model`` with all that a checkpoint says of it, but for the weights. ``config`` is what it was built from."""
    model.classes = tuple(contents["classes"])
    model.preprocess = Preprocess(**contents["preprocess"])
    model.set_targets(Targets(**contents.get("targets", {})))
    model.sequence, model.padded = contents.get("sequence"), contents.get("padded", False)
    placeholders = {name: getattr(model, name) for name in unknown_in(contents)}
    origin = Origin(contents["config"], contents.get("setup", {}), placeholders, None)
    if config is not None:
        origin = dataclasses.replace(origin, values=config.values, objects=config.objects)
    elif (earlier := vars(model).get("_origin")) and earlier.objects is not None:  # A loaded model, trained on.
        values = origin.values | {group: earlier.values[group] for group in NETWORK}
        origin = dataclasses.replace(origin, values=values, objects=earlier.objects)
    vars(model)["_origin"] = origin
    return model


def unknown_in(contents: Mapping[str, Any]) -> list[str]:
    return [name for name in ("classes", "preprocess") if name in contents.get(UNKNOWN, ())]


def load_weights(model: nn.Module, state_dict: Mapping[str, Any], path: Path) -> None:
    try:
        model.load_state_dict(state_dict)
    except RuntimeError as error:
        raise InputError(f"The weights in {path} do not fit the model. {' '.join(str(error).split())}") from None
