"""Calling a dataset's reader. The user's own may return plain arrays or PyTorch datasets in place of a ``Dataset``."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader
from torch.utils.data import Dataset as TorchDataset

from snn.data.arrays import KEYS, Layout, as_array, check_steps, from_arrays, item_lengths
from snn.data.dataset import Dataset
from snn.data.images import from_samples, pairs
from snn.data.splits import hold_out_items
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
        return as_dataset(reader(folder), timesteps)
    except OSError as error:
        raise InputError(f"Cannot read data.root={root}: {error}. Fix that, or give another data.root.") from error


def as_dataset(value: Any, timesteps: int | None, layout: Layout = "auto") -> Dataset:
    """What a reader returns, or ``snn.fit`` is given. ``layout`` is that of any arrays in it."""
    arrays = partial(from_arrays, timesteps=timesteps, layout=layout)
    match value:
        case Dataset():
            return check_steps(value, timesteps)
        case Mapping() if all(key in value for key in KEYS):
            return arrays(*(value[key] for key in KEYS))
        case DataLoader():
            return as_dataset(value.dataset, timesteps, layout)
        case (DataLoader() as train, DataLoader() as test):
            return as_dataset((train.dataset, test.dataset), timesteps, layout)
        case ((x_train, y_train), (x_test, y_test)) if _holds_samples(x_train):
            return arrays(x_train, y_train, x_test, y_test)
        case (train, test) if _holds_images(train):
            return from_samples(train, test)
        case (train, test):
            return arrays(*zip(*_loaded(train), strict=True), *zip(*_loaded(test), strict=True))
        case TorchDataset() if _holds_images(value):
            return from_samples(value)
        case TorchDataset():
            samples = _loaded(value)
            train, test, note = hold_out_items(samples, [label for _, label in samples], 0.2)
            return arrays(*zip(*train, strict=True), *zip(*test, strict=True)).noted(note)
    raise InputError(
        f"The data is a {type(value).__name__}. Give a PyTorch dataset, a (train, test) pair of those or "
        f"of (x, y) arrays, a dict with {', '.join(KEYS)}, or what snn.data.from_arrays or from_samples gives."
    )


def _holds_samples(x: object) -> bool:
    return hasattr(x, "shape") or isinstance(x, PackedSequence) or (isinstance(x, list) and bool(item_lengths(x)))


def _holds_images(source: Any) -> bool:
    return isinstance(next(pairs(source))[0], Image.Image | str | os.PathLike)


def _loaded(source: Any) -> list[tuple[np.ndarray, np.ndarray]]:
    samples = [(as_array("A sample", x), as_array("A label", y)) for x, y in pairs(source)]
    again = zip(samples[:32], pairs(source), strict=False)
    if any(not np.array_equal(x, as_array("A sample", other), equal_nan=True) for (x, _), (other, _) in again):
        raise InputError(
            "The dataset gives another input each time that a sample is read, but samples are read only once. "
            "Remove its random transforms, and augment with data.crop_padding, data.flip and their like."
        )
    return samples
