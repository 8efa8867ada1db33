"""The data that ``snn.fit`` gets as an object."""

import dataclasses
from typing import Any

from torch.utils.data import DataLoader
from torch.utils.data import Dataset as TorchDataset

from snn.api.composing import Request
from snn.config.objects import Ready, describe_object
from snn.config.options import OBJECT, TARGET
from snn.data.conversion import class_name
from snn.data.dataset import Dataset
from snn.data.images import pairs
from snn.data.readers import as_dataset
from snn.errors import InputError


def add_data(request: Request, data: Any) -> None:
    if chosen := [key for key in request.mentions("data") if key in ("data", f"data.{TARGET}")]:
        raise InputError(f"The data is given twice, as {chosen[0]} in the config and as an object: keep one.")
    if callable(data):
        request.add("data", *describe_object("data", data))
        return
    if "data.root" in request.keys:
        raise InputError("data.root would have no effect, since the data is an object. Leave it out.")
    layout, timesteps = request.keys.pop("data.layout", "auto"), request.keys.get("timesteps")
    try:
        dataset = _with_names(_read(data, timesteps, layout), data)
    except InputError as error:
        raise InputError(str(error).replace(f"data.{TARGET} returned", "data is").replace("Return", "Give")) from None
    if dataset.train.sequence:
        request.keys.setdefault("timesteps", max(split.inputs.shape[1] for split in (dataset.train, dataset.test)))
    request.add("data", {TARGET: f"{OBJECT}.data"}, Ready(dataset))


def _read(data: Any, timesteps: int | None, layout: Any) -> Dataset:
    """A reader names its axes itself, by calling ``from_arrays``. For an object, ``data.layout`` does."""
    if isinstance(data, Dataset) and layout != "auto":
        raise InputError("data.layout would have no effect, since the data is read already. Leave it out.")
    given = data if isinstance(data, tuple | list) else [data]
    splits = [split.dataset if isinstance(split, DataLoader) else split for split in given]
    if layout != "auto" or len(splits) > 2 or not all(map(_holds_sequences, splits)):
        return as_dataset(data, timesteps, layout)
    dataset = as_dataset(data, timesteps, "NTF")
    note = f"Each sample is read as a sequence [T, F]. For grey images, give data.layout=NHW. {dataset.note}"
    return dataclasses.replace(dataset, note=note.strip())


def _with_names(dataset: Dataset, data: Any) -> Dataset:
    """torchvision's datasets give numbers, and keep their names in ``classes``."""
    first = data[0] if isinstance(data, tuple | list) else data
    names = getattr(first.dataset if isinstance(first, DataLoader) else first, "classes", ())
    numbered = isinstance(names, list) and dataset.classes == tuple(map(str, range(len(names))))
    return dataclasses.replace(dataset, classes=tuple(map(class_name, names))) if numbered else dataset


def _holds_sequences(split: object) -> bool:
    """In PyTorch an image has an axis for its channels, unless it is still raw bytes."""
    sample = next(pairs(split))[0] if isinstance(split, TorchDataset) else None
    return getattr(sample, "ndim", 0) == 2 and "uint8" not in str(getattr(sample, "dtype", ""))
