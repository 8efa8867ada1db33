"""Calling a dataset's reader. The user's own may return plain arrays or PyTorch datasets in place of a ``Dataset``."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, Subset, WeightedRandomSampler
from torch.utils.data import Dataset as TorchDataset

from snn.data.arrays import Layout, as_array, check_steps, class_name, from_arrays, item_lengths
from snn.data.dataset import Dataset
from snn.data.events import are_events, from_events, sensor_of
from snn.data.images import from_samples, pairs
from snn.data.splits.making import SPLITS, with_groups
from snn.errors import InputError
from snn.registry import Builder

_BY_COUNT = {1: ("train",), 2: ("train", "test"), 3: SPLITS}


class _Arrays(NamedTuple):
    x: Any
    y: Any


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


def as_dataset(
    value: Any, timesteps: int | None, layout: Layout = "auto", group: Any = None, **binning: Any
) -> Dataset:
    """What a reader returns, or ``snn.fit`` is given. ``layout`` is that of any arrays in it.

    ``group`` has each sample's group, or names the table's column or the dataset's attribute that has.
    ``binning`` is for ``from_events``.
    """
    if binning and (isinstance(value, Dataset) or not _holds_events(splits_of(value)["train"])):
        raise InputError(f"data.{min(binning)} would have no effect, since the data holds no raw events. Leave it out.")
    if isinstance(value, Dataset):
        if isinstance(group, str):
            raise InputError(f"data.group={group} names nothing, since the data is read already: give the groups.")
        return check_steps(value if group is None else with_groups(value, group), timesteps)
    parts, groups = (splits_of(value), None) if group is None else _grouped(splits_of(value), group)
    dataset = _from_parts(parts, timesteps, layout, binning)
    return dataset if groups is None else with_groups(dataset, groups)


def _from_parts(parts: Mapping[str, Any], timesteps: int | None, layout: Layout, binning: dict[str, Any]) -> Dataset:
    if all(isinstance(part, _Arrays) for part in parts.values()):
        return _from_pairs(parts, timesteps, layout)
    if any(isinstance(part, _Arrays) for part in parts.values()):
        raise InputError("One split is (x, y) arrays, and another is a dataset: give all in one form.")
    names, sensor = _class_names(parts["train"]), sensor_of(parts["train"])
    parts = {name: _numbered_as(names, part, name) for name, part in parts.items()}
    if isinstance(next(pairs(parts["train"]))[0], Image.Image | str | os.PathLike):
        dataset = from_samples(**parts)
    elif _holds_events(parts["train"]):
        keys: dict[str, Any] = {"timesteps": timesteps, "sensor_size": sensor} | binning
        dataset = from_events(**parts, **keys)
    else:
        samples = {name: _loaded(part) for name, part in parts.items()}
        # Tonic's frames of a row of channels, such as a cochlea's, are [T, 1, W].
        if sensor is not None and layout == "auto" and samples["train"][0][0].shape[1:] == (1, sensor[0]):
            samples, layout = {name: [(x[:, 0], y) for x, y in own] for name, own in samples.items()}, "NTF"
        dataset = _from_pairs({name: zip(*own, strict=True) for name, own in samples.items()}, timesteps, layout)
    if names and {*dataset.classes} <= {*map(str, range(len(names)))}:
        return replace(dataset, classes=tuple(names[int(number)] for number in dataset.classes))
    return dataset


def _grouped(parts: Mapping[str, Any], group: Any) -> tuple[dict[str, Any], np.ndarray]:
    """The splits without the column of groups, and each sample's group."""

    def of(source: Any) -> np.ndarray:
        if isinstance(source, Subset):
            return of(source.dataset)[np.asarray(source.indices)]
        if not isinstance(group, str):
            return np.asarray(group)
        if isinstance(source, _Arrays) and group in getattr(source.x, "columns", ()):
            return np.asarray(source.x[group])
        if np.shape(getattr(source, group, 0)) != (len(source),):
            raise InputError(f"data.group={group} is no column or attribute of the data: give each sample's group.")
        return np.asarray(getattr(source, group))

    wholes = {id(whole := _whole(part)): len(whole) for part in parts.values()}
    if not isinstance(group, str) and list(wholes.values()) != [np.size(group)]:  # They are in the splits' own order.
        return dict(parts), np.asarray(group)
    groups = np.concatenate([of(part) for part in parts.values()])
    tables = {name: part for name, part in parts.items() if isinstance(part, _Arrays) and isinstance(group, str)}
    return {**parts, **{name: _Arrays(x.drop(columns=group), y) for name, (x, y) in tables.items()}}, groups


def _whole(source: Any) -> Any:
    return _whole(source.dataset) if isinstance(source, Subset) else source


def _from_pairs(parts: Mapping[str, Any], timesteps: int | None, layout: Layout) -> Dataset:
    arrays = {f"{key}_{name}": array for name, pair in parts.items() for key, array in zip("xy", pair, strict=True)}
    return from_arrays(**arrays, timesteps=timesteps, layout=layout)


def splits_of(value: Any) -> dict[str, Any]:
    """For each of the ``SPLITS`` that the user has given, ``(x, y)`` or an indexed collection of such pairs."""
    if isinstance(value, Mapping):
        given = {name: _Arrays(value.get(f"x_{name}"), value.get(f"y_{name}")) for name in SPLITS}
        parts = {name: value.get(name, pair) for name, pair in given.items() if name in value or f"x_{name}" in value}
        known = {f"{key}{name}" for name in SPLITS for key in ("", "x_", "y_")}
        stray = any(key not in known and any(word in str(key).lower() for word in ("val", "test")) for key in value)
        parts = {} if stray or "train" not in parts else parts
    elif _is_one_dataset(value) or (_is_of_arrays(value) and not all(map(_is_of_arrays, value))):
        parts = {"train": value}
    else:
        parts = dict(zip(_BY_COUNT.get(len(value), ()), value, strict=False)) if isinstance(value, tuple | list) else {}
    if not parts:
        raise InputError(
            f"The data is a {type(value).__name__}. Give a PyTorch dataset or (x, y) arrays; (train, test) or "
            "(train, val, test) of those; a dict with x_train, y_train and any of x_val, y_val, x_test, y_test; or "
            "what snn.data.from_arrays or from_samples gives."
        )
    parts = {name: _Arrays(*part) if _is_of_arrays(part) else part for name, part in parts.items()}
    return {name: _sampled(part) if isinstance(part, DataLoader) else part for name, part in parts.items()}


def _is_one_dataset(value: Any) -> bool:
    """Tonic's have the two methods of a PyTorch dataset, and not its class. So has a list of pairs."""
    indexed = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    if isinstance(value, list) and len(value) > len(SPLITS):
        return all(isinstance(item, tuple) and len(item) == 2 for item in value)
    plain = isinstance(value, tuple | list | str | bytes) or hasattr(value, "shape")
    return isinstance(value, TorchDataset | DataLoader) or (indexed and not plain)


def _is_of_arrays(part: Any) -> bool:
    """Whether it is ``(x, y)``, and not two splits or two samples."""
    if not isinstance(part, tuple | list) or len(part) != 2 or isinstance(part[1], PackedSequence):
        return False
    x, y = ([*getattr(each, "columns", ())] for each in part)
    return _holds_samples(part[0]) and not (len(x) > 1 and {*x} == {*y})


def _sampled(loader: DataLoader[Any]) -> Any:
    """The samples that it can give. Their order, their weights and a process's share are the trainer's to choose."""
    dataset: Any = loader.dataset
    batches = loader.batch_sampler
    sampler = loader.sampler if batches is None else getattr(batches, "sampler", None)
    if isinstance(dataset, torch.utils.data.IterableDataset) or isinstance(sampler, DistributedSampler):
        return dataset
    if isinstance(sampler, RandomSampler):
        rows = set(range(len(sampler.data_source)))
    elif isinstance(sampler, WeightedRandomSampler):
        rows = set(sampler.weights.nonzero().flatten().tolist())
    else:
        with torch.random.fork_rng(devices=[]):
            rows, again = (
                {int(row) for item in (batches if sampler is None else sampler) or () for row in np.ravel(item)}
                for _ in range(2)
            )
        if rows != again:
            raise InputError(
                f"A DataLoader's {type(sampler or batches).__name__} gives other samples in each epoch, so its "
                "split is not known. Give that split as torch.utils.data.Subset(dataset, indices)."
            )
    return dataset if len(rows) == len(dataset) else Subset(dataset, sorted(rows))


def _class_names(source: Any) -> tuple[str, ...]:
    """torchvision's datasets give numbers, and keep their names in ``classes``."""
    source = _whole(source)
    names = getattr(source, "classes", None)
    renumbered = getattr(source, "target_transform", None) is not None
    return tuple(map(class_name, names)) if isinstance(names, list) and not renumbered else ()


def _numbered_as(names: tuple[str, ...], source: Any, split: str) -> Any:
    """``source`` with the training split's number for each class, where both have names."""
    own = _class_names(source)
    if not (names and own) or own == names:
        return source
    if unknown := [name for name in own if name not in names]:
        raise InputError(
            f"The {split} split has the class {unknown[0]!r}, which the training split lacks: add it, or remove it."
        )
    return _Renumbered(source, [names.index(name) for name in own])


class _Renumbered(TorchDataset[Any]):
    def __init__(self, source: Any, numbers: list[int]) -> None:
        self._source, self._numbers = source, numbers

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        x, label = self._source[index]
        return x, label if isinstance(label, str) else self._numbers[int(label)]


def _holds_samples(x: Any) -> bool:
    """Whether it is an array or a list of sequences. A list of ``(input, label)`` is a split."""
    if isinstance(x, list) and item_lengths(x):
        first = x[0]
        paired = isinstance(first, tuple | list) and len(first) == 2 and not isinstance(first[0], Real)
        return not (paired and (isinstance(first, tuple) or np.isscalar(first[1])))
    return (hasattr(x, "shape") and not isinstance(x, TorchDataset)) or isinstance(x, PackedSequence)


def _holds_events(source: Any) -> bool:
    return not isinstance(source, _Arrays) and are_events(next(pairs(source))[0])


def _loaded(source: Any) -> list[tuple[np.ndarray, np.ndarray]]:
    # Copied, since a dataset may give every sample in one buffer.
    samples = [(as_array("A sample", x).copy(), as_array("A label", y).copy()) for x, y in pairs(source)]
    again = zip(samples[:32], pairs(source), strict=False)
    if any(not np.array_equal(x, as_array("A sample", other), equal_nan=True) for (x, _), (other, _) in again):
        raise InputError(
            "The dataset gives another input each time that a sample is read, but samples are read only once. "
            "Remove its random transforms, and augment with data.crop_padding, data.flip and their like."
        )
    return samples
