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
    streams, labels = zip(*(_cached(recordings, binning) for recordings in splits), strict=True)
    train_labels, test_labels, classes = encode_labels(labels[0], labels[-1], classes)
    train, test, note = Split(streams[0], train_labels, True), Split(streams[-1], test_labels, True), ""
    if len(splits) == 1:
        train, test, note = hold_out(train, test_fraction)
    return Dataset(train, test, classes, Preprocess.unchanged(train.input_shape), note)


def _cached(recordings: Recordings, binning: Binning) -> tuple[Stream, np.ndarray]:
    files = [(str(file), (status := file.stat()).st_size, status.st_mtime_ns) for file in recordings.files]
    # The key holds Binning's repr, so renaming that class or a field would orphan every existing cache.
    key = ascii((VERSION, binning, recordings.options, recordings.names, files)).encode()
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


def _open(path: Path) -> tuple[Stream, np.ndarray]:
    frames = np.load(path, mmap_mode="r")
    with np.load(path.with_suffix(".npz")) as index:
        labels, identity = index["labels"], int(index["checksum"])

    def read(row: int) -> torch.Tensor:
        return torch.from_numpy(np.array(frames[row]))

    ids = torch.arange(len(frames), device="cpu")
    return Stream(read, ids, frames.shape[1:], torch.int16, identity, ahead=True), labels


def _write(path: Path, recordings: Recordings, binning: Binning) -> None:
    log.info(
        "Binning %s recordings into %d frames each, cached in %s", f"{len(recordings.names):,}", binning.timesteps, path
    )
    remove_partials(path.parent, path.stem)
    labels, checksum = [], 0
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
            checksum = zlib.crc32(frames, checksum)
        with atomic_write(path.with_suffix(".npz")) as beside:
            np.savez(beside, labels=np.asarray(labels), checksum=checksum)


def _cannot_cache(folder: Path, error: OSError) -> InputError:
    return InputError(f"Cannot write the cache in {folder}: {error}. Set XDG_CACHE_HOME to a folder that has room.")
