"""Events, binned once into frames of counts and then read from a cache; and N-MNIST (Orchard et al., 2015)."""

import hashlib
import logging
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, Literal
from zipfile import BadZipFile

import numpy as np
import torch
from filelock import FileLock

from snn.data import marks
from snn.data.arrays import number_classes
from snn.data.dataset import Dataset, Split, Stream
from snn.data.download import WEB_PAGE
from snn.data.sources.folder import labelled_files, subfolder
from snn.data.splits import assembled, check_test_fraction
from snn.errors import InputError, check_count, check_positive
from snn.files import atomic_write, cache_root, remove_partials
from snn.registry import register

BinBy = Literal["time", "count"]

VERSION = 2  # Raise it when the same files and options would give other frames.

log = logging.getLogger(__name__)

Cached = tuple[Stream, np.ndarray, np.ndarray, np.ndarray]
"""The frames, the labels, how many frames would hold each whole recording, and the marks of its events."""

SENSOR = (34, 34, 2)
OVERFLOW = 240  # A record with this y is no event: it says that the clock has passed another 2 ** 13 microseconds.


@dataclass(frozen=True)
class Binning:
    """``sensor`` is width, height and polarities. No event is counted in more than one cell.

    Frames span equal times from the first event to the last, or hold equal numbers of events.
    With ``bin_ms`` each spans that long, from the first event on, and events after the last frame are left out.
    ``downsample`` adds up squares of that many pixels a side.
    """

    sensor: tuple[int, int, int]
    timesteps: int
    bin_by: BinBy = "time"
    downsample: int = 1
    bin_ms: float | None = None

    def __post_init__(self) -> None:
        check_count("data.downsample", self.downsample)
        if self.bin_ms is not None:
            check_positive("data.bin_ms", self.bin_ms)
            if self.bin_by != "time":
                raise InputError(f"data.bin_ms does not go with data.bin_by={self.bin_by}: leave one of them out.")

    @property
    def shape(self) -> tuple[int, ...]:
        """``[T, polarities, H, W]``, or ``[T, W]`` for a row of channels such as a cochlea's."""
        width, height = (math.ceil(side / self.downsample) for side in self.sensor[:2])
        return (self.timesteps, width) if self.sensor[1:] == (1, 1) else (self.timesteps, self.sensor[2], height, width)

    def frames(self, events: np.ndarray) -> np.ndarray:
        """int16 counts, from a structured array with ``t``, ``x`` and, if the sensor has them, ``y`` and ``p``.

        ``t`` is in microseconds, as all of Tonic's datasets give it.
        """
        if len(events) == 0:
            return np.zeros(self.shape, np.int16)
        events = events.reshape(-1)  # MATLAB's files give a column.
        width, height, polarities = self.sensor
        x = events["x"].astype(np.int64)
        y = events["y"].astype(np.int64) if height > 1 else np.zeros_like(x)
        if len(outside := np.flatnonzero((x < 0) | (x >= width) | (y < 0) | (y >= height))):
            raise InputError(f"has an event at x={x[outside[0]]}, y={y[outside[0]]}, off its {width} x {height} sensor")
        cell = [self._steps(events["t"]), x // self.downsample]
        if len(self.shape) == 4:
            cell[1:1] = (events["p"] > 0) * (polarities - 1), y // self.downsample
        kept = slice(None) if self.bin_ms is None else cell[0] < self.timesteps
        cells = np.ravel_multi_index(tuple(axis[kept] for axis in cell), self.shape)
        counts = np.bincount(cells, minlength=math.prod(self.shape))
        if counts.max() > np.iinfo(np.int16).max:
            finer = "raise timesteps" if self.bin_ms is None else "lower data.bin_ms"
            raise InputError(f"has over 32,767 events in one cell of a frame: {finer}, or lower data.downsample")
        return counts.astype(np.int16).reshape(self.shape)

    def length(self, events: np.ndarray) -> int:
        """The frames that would hold every event. Only with ``bin_ms`` can it differ from ``timesteps``."""
        if self.bin_ms is None:
            return self.timesteps
        return int(self._steps(events["t"]).max()) + 1 if len(events) else 1

    def _steps(self, times: np.ndarray) -> np.ndarray:
        if self.bin_by == "count":
            return times.argsort(kind="stable").argsort() * self.timesteps // len(times)
        elapsed = (times - times.min()).astype(np.float64)
        if self.bin_ms is not None:  # Rounded, since 1000 * 1.1 is not quite 1100.
            return (elapsed // round(1000 * self.bin_ms, 9)).astype(np.int64)
        # The last event lies on the far edge of the last frame, and belongs to it.
        return np.minimum(elapsed * self.timesteps // (elapsed.max() or 1), self.timesteps - 1).astype(np.int64)


@dataclass(frozen=True)
class Recordings:
    """``read(i)`` gives the events and the label of ``names[i]``. They depend only on ``files`` and ``options``."""

    read: Callable[[int], tuple[np.ndarray, Any]]
    names: Sequence[str]
    files: Iterable[Path]
    options: object = None


@contextmanager
def cache_entry(kind: str, key: object) -> Iterator[Path]:
    """A path for ``key``, held by one process at a time. It is not under ``data.root``, which may be read-only."""
    folder, name = cache_root(), f"{kind}-{hashlib.sha256(ascii(key).encode()).hexdigest()[:24]}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f"{name}.lock"):
            yield folder / name
    except OSError as error:
        raise InputError(f"Cannot write the cache in {folder}: {error}. Make room, or set XDG_CACHE_HOME.") from error


def from_recordings(
    splits: Sequence[Recordings], binning: Binning, classes: Sequence[str] | None = None, test_fraction: float = 0.2
) -> Dataset:
    """``splits`` has the training recordings, then the test ones if there are any."""
    check_test_fraction(test_fraction)
    streams, labels, needed, known_by = zip(*(_cached(recordings, binning) for recordings in splits), strict=True)
    numbers, classes = number_classes(dict(zip(("train", "test"), labels, strict=False)), classes)
    lengths = [torch.from_numpy(each).clamp_max(binning.timesteps) if binning.bin_ms else None for each in needed]
    parts = {name: Split(streams[i], numbers[name], True, lengths[i]) for i, name in enumerate(numbers)}
    dataset = assembled(parts, classes, test_fraction, known_by=np.concatenate(known_by)[:, None])
    if binning.bin_ms is None:
        return dataset
    whole = np.concatenate(needed)
    note = f"The recordings last {whole.min():,} to {whole.max():,} frames of {binning.bin_ms:g} ms."
    if cut := (whole > binning.timesteps).sum():
        note += f" {cut:,} of {len(whole):,} are cut to timesteps={binning.timesteps}, and lose their later events."
        note += f" timesteps={whole.max()} would keep all."
    return dataset.noted(note)


def _cached(recordings: Recordings, binning: Binning) -> Cached:
    files = [(str(file), (status := file.stat()).st_size, status.st_mtime_ns) for file in recordings.files]
    with cache_entry("frames", (VERSION, astuple(binning), recordings.options, recordings.names, files)) as path:
        with suppress(OSError, ValueError, EOFError, BadZipFile):  # A cache that is missing or damaged is made again.
            return _open(path)
        _write(path.with_suffix(".npy"), recordings, binning)
        return _open(path)


def _open(path: Path) -> Cached:
    frames = np.load(path.with_suffix(".npy"), mmap_mode="r")
    with np.load(path.with_suffix(".npz")) as index:
        labels, needed, identity = index["labels"], index["needed"], int(index["checksum"])
        known_by = index["marks"]

    def read(row: int) -> torch.Tensor:
        return torch.from_numpy(np.array(frames[row]))

    ids = torch.arange(len(frames), device="cpu")
    return Stream(read, ids, frames.shape[1:], torch.int16, identity, ahead=True), labels, needed, known_by


def _write(path: Path, recordings: Recordings, binning: Binning) -> None:
    from tqdm import tqdm

    shape = (len(recordings.names), *binning.shape)
    log.info(f"Binning {shape[0]:,} recordings into {binning.timesteps} frames each, cached in {path}")
    remove_partials(path.parent, path.stem)
    labels, needed, known_by, checksum = [], [], [], 0
    with atomic_write(path) as file:
        header = {"descr": np.dtype(np.int16).str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for index, name in enumerate(tqdm(recordings.names, unit="recording", leave=False, disable=None)):
            try:
                events, label = recordings.read(index)
                frames = binning.frames(events).tobytes()
            except InputError as error:
                raise InputError(f"{name} {error}.") from None
            except Exception as error:  # Other people's decoders fail in many ways.
                raise InputError(f"Cannot read {name} ({error!r}): replace it with a whole copy.") from error
            file.write(frames)
            labels.append(label)
            needed.append(binning.length(events))
            known_by.append(marks.mark(*(events[axis].astype(np.float64) for axis in "tx")) if len(events) else 0)
            checksum = zlib.crc32(frames, checksum)
        with atomic_write(path.with_suffix(".npz")) as beside:
            numbers = {"needed": np.array(needed, np.int64), "marks": np.array(known_by, np.int64)}
            np.savez(beside, labels=np.asarray(labels), checksum=checksum, **numbers)


@register("data", "nmnist")
def load_nmnist(
    root: Path, timesteps: int, bin_by: BinBy = "time", downsample: int = 1, bin_ms: float | None = None
) -> Dataset:
    binning = Binning(SENSOR, timesteps, bin_by, downsample, bin_ms)
    for folder in (subfolder(root, "n-mnist", "nmnist", "n_mnist") or root, root):
        if (train := subfolder(folder, "train")) and (test := subfolder(folder, "test")):
            return from_recordings([_recordings(train), _recordings(test)], binning, tuple("0123456789"))
    raise InputError(
        f"N-MNIST is missing from data.root={root}. Fetch Train.zip and Test.zip from "
        f"https://data.mendeley.com/datasets/468j46mzdv and extract them to {root / 'N-MNIST'}, so that it has "
        "Train/0/*.bin and Test/0/*.bin. Or let Tonic download it: data=tonic data.dataset=NMNIST."
    )


def parse_events(content: bytes) -> np.ndarray:
    """Five bytes an event: x, y, then a polarity bit and 23 bits of microseconds, big-endian."""
    if WEB_PAGE.match(content):
        raise InputError("is a web page, not data: replace it with a whole copy")
    if len(content) % 5:
        raise InputError(f"is cut short, at {len(content):,} bytes with 5 an event: replace it with a whole copy")
    x, y, high, middle, low = np.frombuffer(content, np.uint8).reshape(-1, 5).astype(np.int64).T
    times = ((high & 0x7F) << 16 | middle << 8 | low) + (np.cumsum(y == OVERFLOW) << 13)
    return np.rec.fromarrays([x, y, high >> 7, times], dtype=[(name, np.int64) for name in "xypt"])[y != OVERFLOW]


def _recordings(folder: Path) -> Recordings:
    files, digits = zip(*labelled_files(folder, (".bin",)), strict=True)
    return Recordings(lambda i: (parse_events(files[i].read_bytes()), digits[i]), [str(file) for file in files], files)
