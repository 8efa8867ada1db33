"""The checkpoint format: a model's spec and its weights, as a dict of tensors and plain values."""

import dataclasses
import io
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from snn.config.objects import storable_spec, with_data
from snn.data.dataset import Preprocess
from snn.data.splits.marks import Learnt
from snn.errors import InputError
from snn.files import atomic_write
from snn.interop.foreign import read_any_dict, refusal_of
from snn.interop.nir_import import imported
from snn.layers.introspection import prune_like
from snn.layers.norms import StatisticsNorm
from snn.limits import LAYER_NESTING, check_nesting
from snn.models.spec import Spec, Targets
from snn.outputs import RUN, write_output
from snn.quantization.weights import round_like
from snn.runs import migrate

BEST, LAST = "best.pt", "last.pt"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    spec: Spec
    state_dict: dict[str, Any] = field(repr=False)
    training: dict[str, Any] | None = field(repr=False)
    """In a run's last checkpoint: the optimiser, the loss scaler and the progress."""
    stored: dict[str, Any] = field(repr=False)
    """The file's dict, before any migration."""


def contents_of(spec: Spec, model: nn.Module) -> dict[str, Any]:
    """What every checkpoint holds: enough to rebuild the model and to feed it."""
    return {
        "format": migrate.FORMAT,
        "config": spec.config,
        "layers": spec.layers,
        "state_dict": {key: tensor.cpu() for key, tensor in model.state_dict().items()},
        "input_shape": list(spec.input_shape),
        "classes": list(spec.classes or ()),
        "preprocess": dataclasses.asdict(spec.preprocess),
        "targets": dataclasses.asdict(spec.targets),
        "sequence": spec.sequence,
        "padded": spec.padded,
        "unknown": list(spec.unknown),
        "setup": spec.setup,
        "learnt": spec.learnt and vars(spec.learnt),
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


def is_nir(source: str | os.PathLike[str]) -> bool:
    return Path(source).suffix.lower() == ".nir" and not Path(source).expanduser().is_dir()


def _as_stored(path: Path, keys: Mapping[str, Any]) -> dict[str, Any]:
    """A NIR graph as ``snn.save`` would store its network, with the ``keys`` that it was read under."""
    reset = keys.get("reset", "hard")
    model = imported(path, keys.get("dt"), reset, prefix="model.")[0]
    spec = storable_spec(model)
    config = spec.config | {"model": spec.config["model"] | {"dt": model.dt, "reset": reset}}
    return contents_of(spec.replace(config=with_data(config, spec.targets, {})), model)


def read_checkpoint(source: str | os.PathLike[str], model: Mapping[str, Any] | None = None) -> Checkpoint:
    """Of any release. Nothing that it names is imported. A NIR graph is read as a config's ``model`` says."""
    path = find_checkpoint(source)
    stored = _as_stored(path, model or {}) if is_nir(path) else read_any_dict(path)
    if not isinstance(version := stored.get("format"), int):
        raise refusal_of(path, stored)
    if version > migrate.FORMAT:
        raise InputError(
            f"{path} has format {version}, from a newer release; this one reads up to {migrate.FORMAT}. Upgrade snn."
        )
    check_nesting(f"The config in {path}", stored.get("config"))
    check_nesting(f"The network in {path}", stored.get("layers"), LAYER_NESTING)
    try:
        contents = migrate.checkpoint(stored)
        spec = Spec(
            input_shape=tuple(contents["input_shape"]),
            outputs=len(contents["classes"]),
            classes=tuple(contents["classes"]),
            preprocess=Preprocess(**contents["preprocess"]),
            targets=Targets(**contents["targets"]),
            unknown=tuple(contents["unknown"]),
            learnt=contents["learnt"] and Learnt(**contents["learnt"]),
            **{key: contents[key] for key in ("config", "layers", "sequence", "padded", "setup")},
        )
        return Checkpoint(path, spec, dict(contents["state_dict"]), contents.get("training"), stored)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        fault = f"it lacks its {error.args[0]}" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is damaged: {fault}. Copy it again, or use another.") from None


def wrap_like(model: nn.Module, state_dict: Mapping[str, Any]) -> None:
    """Prune and quantise ``model`` as a saved ``state_dict`` is, so that their keys agree."""
    prune_like(model, state_dict)
    round_like(model, state_dict)


def prepare_for(model: nn.Module, state_dict: Mapping[str, Any]) -> None:
    """Give a new ``model`` the tensors that training has added: masks, rounding, and statistics by step."""
    wrap_like(model, state_dict)
    for name, norm in model.named_modules():
        saved = state_dict.get(f"{name}.running_mean")
        if isinstance(norm, StatisticsNorm) and norm.pools and isinstance(saved, torch.Tensor):
            norm.keep_rows(len(saved) if saved.dim() == 2 else None)


def load_weights(model: nn.Module, state_dict: Mapping[str, Any], path: Path) -> None:
    wrap_like(model, state_dict)
    try:
        model.load_state_dict(state_dict)
    except RuntimeError as error:
        raise InputError(f"The weights in {path} do not fit the model. {' '.join(str(error).split())}") from None
