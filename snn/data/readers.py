"""Calling a dataset's reader. The user's own may return plain arrays or PyTorch datasets in place of a ``Dataset``."""

import itertools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch.nn.utils.rnn import PackedSequence

from snn.data.arrays import KEYS, check_steps, from_arrays
from snn.data.conversion import as_array
from snn.data.dataset import Dataset
from snn.data.samples import from_samples, pairs
from snn.errors import InputError
from snn.registry import Builder


def found_by_path(reader: Builder) -> Builder:
    """Mark a reader for which ``data.root`` says which data it is, and not only where it lies."""
    vars(reader)["found_by_path"] = True
    return reader


def read_from(root: str | Path, reader: Callable[[Path], object], timesteps: int | None = None) -> Dataset:
    """Call a reader, ours or the user's. Sequences of another length than ``timesteps`` are refused."""
    try:
        folder = Path(root).expanduser().absolute()
    except RuntimeError as error:
        raise InputError(f"data.root={root} names a home folder that does not exist: give the full path.") from error
    try:
        return _as_dataset(reader(folder), timesteps)
    except OSError as error:
        raise InputError(f"Cannot read data.root={root}: {error}. Fix that, or give another data.root.") from error


def completed_preprocess(fields: dict[str, Any], data: object) -> dict[str, Any]:
    """A checkpoint's ``Preprocess`` with the fields that release 0.1.0 left out. ``data`` is its config's node."""
    if not isinstance(data, Mapping) or not fields.get("pixels"):
        return fields
    own = data.get("_target_") is not None
    emnist = not own and data.get("name") == "torchvision" and str(data.get("dataset")).lower() == "emnist"
    return {"bits": 16 if own or data.get("name") == "folder" else None, "transposed": emnist} | fields


def _as_dataset(value: object, timesteps: int | None) -> Dataset:
    match value:
        case Dataset():
            if value.train.sequence:
                check_steps(value.train.inputs.shape[1], timesteps)
            return value
        case Mapping() if all(key in value for key in KEYS):
            return from_arrays(*(value[key] for key in KEYS), timesteps=timesteps)
        case ((x_train, y_train), (x_test, y_test)) if hasattr(x_train, "shape") or isinstance(x_train, PackedSequence):
            return from_arrays(x_train, y_train, x_test, y_test, timesteps=timesteps)
        case (train, test) if isinstance(next(pairs(train))[0], Image.Image | str | os.PathLike):
            return from_samples(train, test)
        case (train, test):
            return from_arrays(*_stack(train), *_stack(test), timesteps=timesteps)
    raise InputError(
        f"data._target_ returned a {type(value).__name__}. Return a (train, test) pair of PyTorch datasets or of "
        f"(x, y) arrays, a dict with {', '.join(KEYS)}, or what snn.data.from_arrays or from_samples gives."
    )


def _stack(source: Any) -> tuple[np.ndarray, Any]:
    samples, labels = zip(*pairs(source), strict=True)
    inputs = [as_array("A sample", sample) for sample in samples]
    if len(shapes := {sample.shape for sample in inputs}) > 1:
        raise InputError(f"The samples have several shapes, such as {sorted(shapes)[:2]}: bring them to one.")
    again = (as_array("A sample", sample) for sample, _ in itertools.islice(pairs(source), 32))
    if any(not np.array_equal(a, b, equal_nan=True) for a, b in zip(again, inputs, strict=False)):
        raise InputError(
            "The dataset gives another input each time that a sample is read, but samples are read only once. "
            "Remove its random transforms, and augment with data.crop_padding, data.flip and their like."
        )
    return np.stack(inputs), labels
