"""A dataset of event frames, binned once and then read from a cache."""

import hashlib
import logging
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from filelock import FileLock
from tqdm import tqdm

from snn.data.dataset import Dataset, Preprocess, Split
from snn.data.events import Binning
from snn.data.labels import check_test_fraction, encode_labels, hold_out
from snn.data.stream import Stream
from snn.errors import InputError
from snn.files import atomic_write, cache_root, remove_partials

VERSION = 1  # Raise it when the same files and options would give other frames.

log = logging.getLogger(__name__)

Cached = tuple[Stream, np.ndarray, np.ndarray | None]
"""The frames, the labels and, for bins of a fixed duration, how many frames would hold each whole recording."""


@dataclass(frozen=True)
class Recordings:
    """``read(i)`` gives the events and the label of ``names[i]``. They depend only on ``files`` and ``options``."""

    read: Callable[[int], tuple[np.ndarray, Any]]
    names: Sequence[str]
    files: Iterable[Path]
    options: object = None


def cache_folder() -> Path:
    """Not under ``data.root``, which may be read-only."""
    folder = cache_root()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _cannot_cache(folder, error) from error
    return folder


def from_recordings(
    splits: Sequence[Recordings], binning: Binning, classes: Sequence[str] | None = None, test_fraction: float = 0.2
) -> Dataset:
    """``splits`` has the training recordings, then the test ones if there are any."""
    check_test_fraction(test_fraction)
    streams, labels, needed = zip(*(_cached(recordings, binning) for recordings in splits), strict=True)
    train_labels, test_labels, classes = encode_labels(labels[0], labels[-1], classes)
    lengths = [None if each is None else torch.from_numpy(each).clamp_max(binning.timesteps) for each in needed]
    train, test = Split(streams[0], train_labels, True, lengths[0]), Split(streams[-1], test_labels, True, lengths[-1])
    note = ""
    if len(splits) == 1:
        train, test, note = hold_out(train, test_fraction)
    if binning.bin_ms is not None:
        note = f"{_describe_lengths(np.concatenate(needed), binning)} {note}".strip()
    return Dataset(train, test, classes, Preprocess.unchanged(train.input_shape), note)


def _describe_lengths(needed: np.ndarray, binning: Binning) -> str:
    note = f"The recordings last {needed.min():,} to {needed.max():,} frames of {binning.bin_ms:g} ms."
    if cut := (needed > binning.timesteps).sum():
        note += (
            f" {cut:,} of {len(needed):,} are cut to timesteps={binning.timesteps}, and lose their later events. "
            f"timesteps={needed.max()} would keep all."
        )
    return note


def _cached(recordings: Recordings, binning: Binning) -> Cached:
    files = [(str(file), (status := file.stat()).st_size, status.st_mtime_ns) for file in recordings.files]
    # The key holds Binning's repr, so renaming that class or a field would orphan every existing cache.
    key = ascii((VERSION, binning, recordings.options, recordings.names, files)).encode()
    key += b"" if binning.bin_ms is None else ascii(float(binning.bin_ms)).encode()
    path = cache_folder() / f"frames-{hashlib.sha256(key).hexdigest()[:24]}.npy"
    try:
        with FileLock(path.with_suffix(".lock")):  # Of several processes, one bins and the others wait.
            # A cache that is missing or damaged is made again.
            with suppress(OSError, ValueError, EOFError, BadZipFile):
                return _open(path)
            _write(path, recordings, binning)
            return _open(path)
    except OSError as error:
        raise _cannot_cache(path.parent, error) from error


def _open(path: Path) -> Cached:
    frames = np.load(path, mmap_mode="r")
    with np.load(path.with_suffix(".npz")) as index:
        labels, identity = index["labels"], int(index["checksum"])
        needed = index.get("needed")

    def read(row: int) -> torch.Tensor:
        return torch.from_numpy(np.array(frames[row]))

    ids = torch.arange(len(frames), device="cpu")
    return Stream(read, ids, frames.shape[1:], torch.int16, identity, ahead=True), labels, needed


def _write(path: Path, recordings: Recordings, binning: Binning) -> None:
    log.info(
        "Binning %s recordings into %d frames each, cached in %s", f"{len(recordings.names):,}", binning.timesteps, path
    )
    remove_partials(path.parent, path.stem)
    labels, needed, checksum = [], [], 0
    with atomic_write(path) as file:
        header = {
            "descr": np.dtype(np.int16).str,
            "fortran_order": False,
            "shape": (len(recordings.names), *binning.shape),
        }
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
            checksum = zlib.crc32(frames, checksum)
        with atomic_write(path.with_suffix(".npz")) as beside:
            lengths: dict[str, Any] = {} if binning.bin_ms is None else {"needed": np.array(needed, np.int64)}
            np.savez(beside, labels=np.asarray(labels), checksum=checksum, **lengths)


def _cannot_cache(folder: Path, error: OSError) -> InputError:
    return InputError(f"Cannot write the cache in {folder}: {error}. Set XDG_CACHE_HOME to a folder that has room.")
