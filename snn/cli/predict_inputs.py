"""The files that ``snn predict`` is given, read as the run's training data was."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from snn.data.images import read_image
from snn.data.sources.audio import LogMel
from snn.data.sources.csv import Columns, windows
from snn.errors import InputError
from snn.runs.saved import SavedRun


@dataclass(frozen=True)
class Sample:
    """``values`` are not yet preprocessed, and start with the steps if they are a ``sequence``."""

    name: str
    values: Tensor
    sequence: bool
    lines: list[int] | None = None
    """Of a table's rows, one for each step."""


def takes_images(run: SavedRun) -> bool:
    return len(run.model.input_shape) == 3 and getattr(run.model.preprocess, "pixels", True)


def read_samples(run: SavedRun, name: str, spelling: Mapping[str, str]) -> list[Sample]:
    """``spelling`` has those of a table's ``decimal`` and ``encoding`` that differ from the run's."""
    path, data = Path(name).expanduser(), run.config.dataset
    if path.suffix.lower() == ".npy":
        return _from_array(run, path, name)
    if takes_images(run):
        channels, height, width = run.model.input_shape
        bits = getattr(run.model.preprocess, "bits", None)
        return [Sample(name, read_image(path, (channels, height, width), bits), False)]
    if data.name in ("audio", "spoken_digits"):
        log_mel = LogMel.of(data.options)
        [frames] = log_mel.read([path], run.config.timesteps if log_mel.truncate else run.model.max_steps)
        return [Sample(name, torch.from_numpy(frames), True)]
    if data.name == "csv":
        features = {"features": list(getattr(run.model.preprocess, "features", ()))}
        try:
            return _from_table(run, path, name, Columns.of(data.options | features | dict(spelling)))
        except InputError as error:
            message = str(error).replace("data.decimal=", "--decimal=").replace("data.encoding=", "--encoding=")
            raise InputError(message) from None
    raise InputError(
        f"{run.path} was trained on data={data.name}, whose samples are not 8-bit images, sounds or a table's rows, so "
        f"it cannot take {name}. Give a .npy file from numpy.save, with {list(run.model.input_shape)} numbers a step."
    )


def _from_table(run: SavedRun, path: Path, name: str, columns: Columns) -> list[Sample]:
    columns = replace(columns, target=None, split=None)
    table = columns.read(path)
    x = columns.inputs(table, mark := columns.mark(table))
    sequences, lines = columns.sequences(table, mark, range(len(x))), np.array(table.lines)
    if columns.sequence:
        parts = {f"{columns.sequence} {key}": rows for key, rows in sequences.items()}
    else:
        cut = windows(sequences[""], run.config.timesteps)
        parts = {f"lines {lines[rows[0]]} to {lines[rows[-1]]}": rows for rows in cut}
    return [
        Sample(f"{name}, {part}", torch.from_numpy(x[rows]), True, lines[rows].tolist()) for part, rows in parts.items()
    ]


def _from_array(run: SavedRun, path: Path, name: str) -> list[Sample]:
    stored, shape = _load(path), run.model.input_shape
    x = _channels_first(stored, shape, run.config.dataset.options.get("layout") in ("NHWC", "NTHWC"))
    leading, sequence = x.ndim - len(shape), _takes_sequences(run)
    if sequence is None and leading == 1:
        raise InputError(
            f"{name} could hold one sequence or {len(x)} static samples, and {run.path} does not say which it takes: "
            "save a sequence with a first axis of 1, or each static sample in its own file."
        )
    sequence = leading == 2 if sequence is None else sequence
    if leading - sequence not in (0, 1) or x.shape[leading:] != shape:
        one = ", ".join(["T"] * sequence + [str(size) for size in shape])
        raise InputError(f"{name} has the shape {list(stored.shape)}: give [{one}], or [N, {one}] for several.")
    if takes_images(run) and not (x.dtype.kind in "iu" and x.min() >= 0 and x.max() <= 255):
        raise InputError(f"{name} is {x.dtype}, but {run.path} takes pixels: give whole numbers from 0 to 255.")
    values = torch.from_numpy(np.array(x, np.uint8 if takes_images(run) else np.float32, order="C"))
    if leading == sequence:
        return [Sample(name, values, sequence)]
    return [Sample(f"{name}[{index}]", each, sequence) for index, each in enumerate(values)]


def _load(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as file:
            x = np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}): check the path.") from None
    except (ValueError, EOFError, MemoryError) as error:
        raise InputError(
            f"{path} is damaged, is no .npy file, or holds pickled Python objects, which could run code ({error}). "
            "Write numbers with numpy.save, and sequences of unequal length each to its own file."
        ) from None
    if x.dtype.kind not in "biuf" or x.size == 0:
        raise InputError(f"{path} is {x.dtype} {list(x.shape)}: give real numbers, and no empty axis.")
    if not max(-float(x.min()), float(x.max())) <= float(np.finfo(np.float32).max):
        raise InputError(f"{path} holds NaN, or a value that is infinite in float32: fill in or drop those samples.")
    return x


def _channels_first(x: np.ndarray, shape: tuple[int, ...], trained_last: bool) -> np.ndarray:
    """As training does, this takes channels last too, and no axis for a single channel."""
    if len(shape) == 3 and x.shape[-3:] == (*shape[1:], shape[0]) and (trained_last or x.shape[-3:] != shape):
        return np.moveaxis(x, -1, -3)
    if shape[0] == 1 and x.shape[-len(shape) :] != shape and x.shape[-2:] == shape[1:]:
        return x[..., None, :, :]
    return x[:, None] if shape == (1,) and x.ndim == 1 else x


def _takes_sequences(run: SavedRun) -> bool | None:
    """A checkpoint of release 0.1.0 does not say, but its data often does."""
    data = run.config.dataset
    if run.model.sequence is not None:
        return run.model.sequence
    if takes_images(run):
        return False
    if data.name == "arrays" and (data.options["layout"] != "auto" or len(run.model.input_shape) == 1):
        return "T" in data.options["layout"]
    return True if data.name in ("nmnist", "tonic") else None
