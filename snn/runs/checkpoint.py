"""The checkpoint format, and ``snn.load``."""

import dataclasses
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from snn.config.building import build_model
from snn.config.schema import Config, parse_config
from snn.data import Preprocess
from snn.data.readers import completed_preprocess
from snn.errors import InputError
from snn.files import atomic_write
from snn.interop.foreign import read_any_dict, refusal_of
from snn.models import Network

FORMAT = 1
BEST, LAST = "best.pt", "last.pt"


def describe(model: Network, config: Config) -> dict[str, Any]:
    """What every checkpoint holds: enough to rebuild the model and to feed it."""
    assert isinstance(model.preprocess, Preprocess)
    assert model.classes is not None
    return {
        "format": FORMAT,
        "config": config.values,
        "state_dict": {key: tensor.cpu() for key, tensor in model.state_dict().items()},
        "input_shape": list(model.input_shape),
        "classes": list(model.classes),
        "preprocess": dataclasses.asdict(model.preprocess),
    }


def write_checkpoint(path: Path, contents: dict[str, Any]) -> None:
    buffer = io.BytesIO()  # Written to a file, torch.save would hide a full disk behind an error of its own.
    torch.save(contents, buffer)
    try:
        with atomic_write(path) as file:
            file.write(buffer.getbuffer())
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


def saved_config(path: Path, values: Mapping[str, Any], *, trust: bool) -> Config:
    try:
        return parse_config(values, trust=trust)
    except InputError as error:
        raise InputError(f"In {path}: {error}") from None


def empty_model(contents: Mapping[str, Any], config: Config) -> Network:
    """A model for a checkpoint's input and classes, before its weights are loaded."""
    with torch.random.fork_rng(devices=[]):  # The initial weights are thrown away, and so are their draws.
        model = build_model(config, contents["input_shape"], len(contents["classes"]))
    model.classes = tuple(contents["classes"])
    model.preprocess = Preprocess(**contents["preprocess"])
    return model


def load_weights(model: Network, state_dict: Mapping[str, Any], path: Path) -> None:
    try:
        model.load_state_dict(state_dict)
    except RuntimeError as error:
        raise InputError(f"The weights in {path} do not fit the model. {' '.join(str(error).split())}") from None


def load(source: str | os.PathLike[str], *, trust: bool = False) -> Network:
    """The model of a run folder (its best epoch) or of a ``.pt`` file, on the CPU and in eval mode.

    It gives its class names as ``classes``, and ``preprocess`` turns uint8 images into its input. A checkpoint that
    names a user's own class imports that code, and so needs ``trust=True``.
    """
    path = find_checkpoint(source)
    contents = read_checkpoint(path)
    # The back end that it was trained on need not exist here.
    model = empty_model(contents, saved_config(path, contents["config"] | {"backend": "auto"}, trust=trust))
    load_weights(model, contents["state_dict"], path)
    return model.eval()
