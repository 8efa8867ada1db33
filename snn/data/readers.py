"""Calling a dataset's reader. The user's own may return plain arrays or PyTorch datasets in place of a ``Dataset``."""

import dataclasses
import itertools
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

from snn.data.arrays import KEYS, Layout, check_steps, from_arrays
from snn.data.conversion import as_array, item_lengths
from snn.data.dataset import Dataset
from snn.data.images import from_samples, pairs
from snn.data.splits import choose_test, parted, possible_classes
from snn.errors import InputError
from snn.registry import Builder

_TEST_FRACTION = 0.2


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
            check_steps(value, timesteps)
            return value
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
            return arrays(*_stack(train), *_stack(test))
        case TorchDataset():
            return from_samples(value) if _holds_images(value) else _held_out(*_stack(value), arrays)
    raise InputError(
        f"The data is a {type(value).__name__}. Give a PyTorch dataset, a (train, test) pair of those or "
        f"of (x, y) arrays, a dict with {', '.join(KEYS)}, or what snn.data.from_arrays or from_samples gives."
    )


def _holds_samples(x: object) -> bool:
    return hasattr(x, "shape") or isinstance(x, PackedSequence) or (isinstance(x, list) and bool(item_lengths(x)))


def _holds_images(source: Any) -> bool:
    return isinstance(next(pairs(source))[0], Image.Image | str | os.PathLike)


def _stack(source: Any) -> tuple[list[np.ndarray], list[np.ndarray]]:
    samples, labels = zip(*pairs(source), strict=True)
    inputs = [as_array("A sample", sample) for sample in samples]
    again = (as_array("A sample", sample) for sample, _ in itertools.islice(pairs(source), 32))
    if any(not np.array_equal(a, b, equal_nan=True) for a, b in zip(again, inputs, strict=False)):
        raise InputError(
            "The dataset gives another input each time that a sample is read, but samples are read only once. "
            "Remove its random transforms, and augment with data.crop_padding, data.flip and their like."
        )
    return inputs, [as_array("A label", label) for label in labels]


def _held_out(x: list[np.ndarray], y: list[np.ndarray], arrays: Callable[..., Dataset]) -> Dataset:
    tested = choose_test(possible_classes([np.atleast_1d(label) for label in y]), _TEST_FRACTION)
    (x_train, x_test), (y_train, y_test) = parted(x, tested), parted(y, tested)
    dataset = arrays(x_train, y_train, x_test, y_test)
    note = f"{dataset.note} The data has no test split, so {_TEST_FRACTION:.0%} of it is held out as one."
    return dataclasses.replace(dataset, note=note.strip())
