"""Events as frames of counts. They are binned once, and then read from a file."""

import hashlib
import logging
import math
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import IO, Any, Literal, get_args
from zipfile import BadZipFile

import numpy as np
import torch
from filelock import FileLock

from snn.data.arrays import as_labels, label_fields
from snn.data.dataset import Dataset, Split, Stream
from snn.data.images import pairs
from snn.data.ragged import refuse_outlier
from snn.data.splits import marks
from snn.data.splits.making import SPLITS, assembled, check_test_fraction
from snn.errors import InputError, check_choice, check_count, check_positive
from snn.files import atomic_write, cache_root, remove_partials

BinBy = Literal["time", "count"]

VERSION = 3  # Raise it when the same files and options would give other frames.
BINNING = ("bin_by", "bin_ms", "downsample", "sensor_size")  # the keys that go with raw events
STEPS = 10  # where nothing says how many
_MOST_BYTES = 1 << 30  # of one recording's frames

log = logging.getLogger(__name__)

Index = dict[str, np.ndarray]
"""For each recording its ``labels`` and ``marks``, and how many frames are ``needed`` to hold all of it."""


@dataclass(frozen=True)
class Binning:
    """``sensor`` is width, height and polarities. No event is counted in more than one cell.

    Frames span equal times from the first event to the last, or hold equal numbers of events.
    With ``bin_ms`` each spans that long, from the first event on, and events after the last frame are left out.
    ``downsample`` adds up squares of that many pixels a side.
    """

    sensor: tuple[int, int, int]
    timesteps: int | None
    bin_by: BinBy = "time"
    downsample: int = 1
    bin_ms: float | None = None

    def __post_init__(self) -> None:
        check_count("timesteps", self.steps)
        check_choice("data.bin_by", self.bin_by, get_args(BinBy))
        check_count("data.downsample", self.downsample)
        if self.bin_ms is not None:
            check_positive("data.bin_ms", self.bin_ms)
            if self.bin_by != "time":
                raise InputError(f"data.bin_ms does not go with data.bin_by={self.bin_by}: leave one of them out.")

    @property
    def steps(self) -> int:
        return STEPS if self.timesteps is None else self.timesteps

    @property
    def shape(self) -> tuple[int, ...]:
        """``[T, polarities, H, W]``, or ``[T, W]`` for a row of channels such as a cochlea's."""
        width, height = (math.ceil(side / self.downsample) for side in self.sensor[:2])
        return (self.steps, width) if self.sensor[1:] == (1, 1) else (self.steps, self.sensor[2], height, width)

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
        cell = [self._frame_of(events["t"]), x // self.downsample]
        if len(self.shape) == 4:
            cell[1:1] = (events["p"] > 0) * 1 if polarities > 1 else np.zeros_like(x), y // self.downsample
        kept = slice(None) if self.bin_ms is None else cell[0] < self.steps
        cells = np.ravel_multi_index(tuple(axis[kept] for axis in cell), self.shape)
        counts = np.bincount(cells, minlength=math.prod(self.shape))
        if counts.max() > np.iinfo(np.int16).max:
            finer = "raise timesteps" if self.bin_ms is None else "lower data.bin_ms"
            raise InputError(f"has over 32,767 events in one cell of a frame: {finer}, or lower data.downsample")
        return counts.astype(np.int16).reshape(self.shape)

    def length(self, events: np.ndarray) -> int:
        """The frames that would hold every event. Only with ``bin_ms`` can it differ from ``timesteps``."""
        if self.bin_ms is None:
            return self.steps
        return int(self._frame_of(events["t"]).max()) + 1 if len(events) else 1

    def _frame_of(self, times: np.ndarray) -> np.ndarray:
        if self.bin_by == "count":
            return times.argsort(kind="stable").argsort() * self.steps // len(times)
        elapsed = (times - times.min()).astype(np.float64)
        if self.bin_ms is not None:  # Rounded, since 1000 * 1.1 is not quite 1100.
            return (elapsed // round(1000 * self.bin_ms, 9)).astype(np.int64)
        # The last event lies on the far edge of the last frame, and belongs to it.
        return np.minimum(elapsed * self.steps // (elapsed.max() or 1), self.steps - 1).astype(np.int64)


@dataclass(frozen=True)
class Recordings:
    """``read(i)`` gives the events and the label of ``names[i]``.

    If they depend only on ``files`` and ``options``, their frames are kept for later runs.
    """

    read: Callable[[int], tuple[np.ndarray, Any]]
    names: Sequence[str]
    files: Sequence[Path] = ()
    options: object = None

    def key(self, binning: Binning) -> object:
        files = [(str(file), (status := file.stat()).st_size, status.st_mtime_ns) for file in self.files]
        return VERSION, astuple(binning), self.options, self.names, files

    def map(self, function: Callable[[np.ndarray], Any]) -> Iterator[tuple[Any, Any]]:
        """What ``function`` makes of each recording's events, and its label."""
        from tqdm import tqdm

        for index, name in enumerate(tqdm(self.names, unit="recording", leave=False, disable=None)):
            try:
                events, label = self.read(index)
                result = function(events)
            except InputError as error:
                raise InputError(f"{name} {error}.") from None
            except Exception as error:  # Other people's decoders fail in many ways.
                raise InputError(f"Cannot read {name} ({error!r}): replace it with a whole copy.") from error
            yield result, label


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


def from_events(
    train: Any,
    test: Any = None,
    *,
    val: Any = None,
    groups: Any = None,
    timesteps: int | None = None,
    bin_by: BinBy = "time",
    bin_ms: float | None = None,
    downsample: int = 1,
    sensor_size: Sequence[int] | None = None,
    classes: Sequence[str] | None = None,
    test_fraction: float = 0.2,
) -> Dataset:
    """Build a dataset of frames for ``snn.fit`` from lists, or PyTorch datasets, of ``(events, label)`` pairs.

    Args:
        train: The training pairs. Events are a structured array, as Tonic's are, or a dict of arrays. They have ``t``
            in microseconds and ``x``, and for a camera ``y`` and the polarity ``p``.
        test: The test pairs. Without them, ``test_fraction`` of each class is held out from ``train``.
        val: The validation pairs. Without them, ``data.val_fraction`` of ``train`` is held out.
        groups: For each sample its subject, scene or the like, as for ``from_arrays``.
        timesteps: The number of frames. The default is 10, or with ``bin_ms`` that of the longest recording.
        bin_by: ``"time"`` for frames of equal duration, or ``"count"`` for frames with equal numbers of events.
        bin_ms: A fixed duration of a frame. Events after ``timesteps`` such frames are left out.
        downsample: The side of the squares of pixels that are added up.
        sensor_size: Width, height and polarities. The default is the dataset's attribute of that name, or else the
            smallest that holds every event.
        classes: The names of the labels 0, 1, 2 and so on.
        test_fraction: The fraction that is held out when there is no ``test``.

    Example:
        ```python
        t = torch.arange(1000) * 50  # 50 ms
        pairs = [({"t": t, "x": torch.randint(8, (1000,)) + 8 * (n % 2)}, n % 2) for n in range(20)]
        data = snn.data.from_events(pairs, bin_ms=10)  # 5 steps of 16 channels
        ```
    """
    sources = {name: source for name, source in zip(SPLITS, (train, val, test), strict=True) if source is not None}
    parts = {name: _recordings(source, name) for name, source in sources.items()}
    sensor = sensor_of(train) if sensor_size is None else sensor_size
    if sensor is None:
        sensor = np.max([extent for each in parts.values() for extent, _ in each.map(_extent)], 0).tolist()
    if np.shape(sensor) != (3,) or min(sensor) < 1 or sensor[2] > 2:
        raise InputError(f"sensor_size={sensor} is not (width, height, polarities), such as (34, 34, 2): give that.")
    width, height, polarities = map(int, sensor)
    binning = Binning((width, height, polarities), timesteps, bin_by, downsample, bin_ms)
    dataset = from_recordings(parts, binning, classes, test_fraction, groups)
    if bin_ms and timesteps != 1 and not any(split.valid_steps()[:, 1:].any() for split in dataset.splits):
        raise InputError(f"Every recording fits in one frame of data.bin_ms={bin_ms:g}: give t in microseconds.")
    steps = f"{dataset.train.inputs.shape[1]:,} frames of {list(dataset.input_shape)}"
    return dataset.noted(f"Events are binned by {bin_by} into {steps}.")


def are_events(sample: Any) -> bool:
    return "t" in sample if isinstance(sample, Mapping) else bool(_fields(sample))


def _fields(events: Any) -> tuple[str, ...]:
    dtype = getattr(events, "dtype", None)
    return tuple(events) if isinstance(events, Mapping) else getattr(dtype, "names", None) or ()


def sensor_of(source: Any) -> Sequence[int] | None:
    """Tonic's datasets have it. A subset, or one of Tonic's caches, keeps the dataset that it wraps."""
    while not hasattr(source, "sensor_size") and hasattr(source, "dataset"):
        source = source.dataset
    return getattr(source, "sensor_size", None)


def _recordings(source: Any, split: str) -> Recordings:
    def read(index: int) -> tuple[np.ndarray, Any]:
        events, label = source[index]
        fields = _fields(events)
        known = [name for name in "txyp" if name in fields]
        # A field under another name, such as "polarity", must not pass for one that the sensor lacks.
        if known[:2] != ["t", "x"] or (len(known) < 4 and len(known) < len(fields)):
            raise InputError(f"has the fields {list(fields)}: give t and x, and for a camera y and p")
        columns = {name: np.asarray(events[name]).ravel() for name in known}
        return np.rec.fromarrays(list(columns.values()), [(name, each.dtype) for name, each in columns.items()]), label

    next(pairs(source))
    recordings = Recordings(read, [f"Recording {index} of the {split} split" for index in range(len(source))])
    first = replace(recordings, names=recordings.names[:8])
    if [mark for mark, _ in first.map(marks.mark)] != [mark for mark, _ in first.map(marks.mark)]:
        raise InputError(
            "The dataset gives other events each time that a recording is read, but they are binned only once. "
            "Remove its random transforms, and augment with data.event_drop, data.time_shift and their like."
        )
    return recordings


def _extent(events: np.ndarray) -> list[int]:
    fields = _fields(events)
    sides = [int(events[axis].max(initial=0)) + 1 if axis in fields else 1 for axis in "xy"]
    # Tonic gives a cochlea's spikes a polarity that is always 1.
    return [*sides, 2 if "p" in fields and ("y" in fields or (events["p"] <= 0).any()) else 1]


def from_recordings(
    parts: Mapping[str, Recordings],
    binning: Binning,
    classes: Sequence[str] | None = None,
    test_fraction: float = 0.2,
    groups: Any = None,
) -> Dataset:
    """``parts`` has the recordings of those ``SPLITS`` that the data has."""
    check_test_fraction(test_fraction)
    if binning.timesteps is None and binning.bin_ms is not None:
        whole = np.concatenate([_lengths(recordings, binning) for recordings in parts.values()])
        names = [name for recordings in parts.values() for name in recordings.names]
        refuse_outlier(whole, names, "give timesteps=T to cut each recording to T frames")
        binning = replace(binning, timesteps=int(whole.max()))
    streams, indices = zip(*(_frames(recordings, binning) for recordings in parts.values()), strict=True)
    labels, found = label_fields({name: own["labels"] for name, own in zip(parts, indices, strict=True)}, classes)
    lengths = [torch.from_numpy(own["needed"]).clamp_max(binning.steps) if binning.bin_ms else None for own in indices]
    splits = {
        name: Split(streams[i], sequence=True, lengths=lengths[i], **labels[name]) for i, name in enumerate(parts)
    }
    whole, known_by = (np.concatenate([own[key] for own in indices]) for key in ("needed", "marks"))
    dataset = assembled(splits, found, test_fraction, groups, known_by[:, None])
    dataset = dataset if splits["train"].y is None else replace(dataset, names=classes)
    if binning.bin_ms is None:
        return dataset
    note = f"The recordings last {whole.min():,} to {whole.max():,} frames of {binning.bin_ms:g} ms."
    if cut := (whole > binning.steps).sum():
        note += f" {cut:,} of {len(whole):,} are cut to timesteps={binning.steps}, and lose their later events."
        note += f" timesteps={whole.max()} would keep all."
        dataset = replace(dataset, uncut_steps=int(whole.max()))
    return dataset.noted(note)


def _lengths(recordings: Recordings, binning: Binning) -> np.ndarray:
    """In frames. They are known before any is binned, so that a stray timestamp cannot fill the disk."""

    def measured() -> np.ndarray:
        return np.array([length for length, _ in recordings.map(binning.length)], np.int64)

    if not recordings.files:
        return measured()
    with cache_entry("lengths", recordings.key(binning)) as path:
        with suppress(OSError, ValueError, EOFError):
            return np.load(path)
        with atomic_write(path) as file:
            np.save(file, measured())
        return np.load(path)


def _frames(recordings: Recordings, binning: Binning) -> tuple[Stream, Index]:
    if not recordings.files:
        with cache_entry("frames", None) as path:
            scratch = tempfile.TemporaryFile(dir=path.parent)  # noqa: SIM115
        with scratch:  # It is gone once its memory map is.
            return _open(scratch, _write(scratch, recordings, binning), binning)
    with cache_entry("frames", recordings.key(binning)) as path:
        # A cache that is missing or damaged is made again.
        with suppress(OSError, ValueError, EOFError, BadZipFile), np.load(path.with_suffix(".npz")) as stored:
            return _open(path.with_suffix(".bin"), dict(stored), binning)
        log.info(f"Binning {len(recordings.names):,} recordings into {binning.steps:,} frames, cached in {path}.bin")
        remove_partials(path.parent, path.stem)
        with atomic_write(path.with_suffix(".bin")) as file:
            index = _write(file, recordings, binning)
            with atomic_write(path.with_suffix(".npz")) as beside:
                np.savez(beside, **index)  # type: ignore[arg-type]
        return _open(path.with_suffix(".bin"), index, binning)


def _open(file: Path | IO[bytes], index: Index, binning: Binning) -> tuple[Stream, Index]:
    bounds = np.cumsum([0, *np.minimum(index["needed"], binning.steps)])
    frames = np.memmap(file, np.int16, "r", shape=(int(bounds[-1]), *binning.shape[1:]))

    def read(row: int) -> torch.Tensor:
        padded = np.zeros(binning.shape, np.int16)
        padded[: bounds[row + 1] - bounds[row]] = frames[bounds[row] : bounds[row + 1]]
        return torch.from_numpy(padded)

    ids = torch.arange(len(bounds) - 1, device="cpu")
    return Stream(read, ids, binning.shape, torch.int16, int(index["checksum"]), ahead=True), index


def _write(file: IO[bytes], recordings: Recordings, binning: Binning) -> Index:
    """Each recording's frames, without its padding."""
    size, free = 2 * math.prod(binning.shape), shutil.disk_usage(cache_root()).free
    if size > _MOST_BYTES or (binning.bin_ms is None and size * len(recordings.names) > free):
        fewer = "lower timesteps" if binning.bin_ms is None else "raise data.bin_ms"
        raise InputError(
            f"Frames of {list(binning.shape)} take {size / 2**20:,.0f} MiB for each of {len(recordings.names):,} "
            f"recordings. One may take {_MOST_BYTES >> 20:,} MiB, and {cache_root()} has room for {free >> 20:,}: "
            f"{fewer}, or raise data.downsample."
        )

    def binned(events: np.ndarray) -> tuple[np.ndarray, int, int]:
        mark = marks.mark(*(events[axis].astype(np.float64) for axis in "tx")) if len(events) else 0
        return binning.frames(events), binning.length(events), mark

    rows, checksum = [], 0
    for (frames, needed, mark), label in recordings.map(binned):
        file.write(frames[:needed].tobytes())
        rows.append((as_labels("A label", label, whole=False).copy(), needed, mark))
        checksum = zlib.crc32(frames.tobytes(), checksum)
    file.flush()
    index = dict(zip(("labels", "needed", "marks"), map(np.array, zip(*rows, strict=True)), strict=True))
    return index | {"checksum": np.array(checksum)}
