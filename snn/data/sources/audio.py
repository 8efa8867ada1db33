"""Sound files as log-mel frames: the user's own in class folders, and the Free Spoken Digit Dataset (Jackson et al.).

Training and prediction both come through here, so that they hear the same.
"""

import hashlib
import math
import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.lib.stride_tricks import sliding_window_view

from snn.data.arrays import from_sequences
from snn.data.dataset import Dataset
from snn.data.download import RemoteFile, damaged, download, read_matching
from snn.data.formats import SOUNDS
from snn.data.ragged import refuse_outlier
from snn.data.readers import found_by_path
from snn.data.sound import read_wave
from snn.data.sources.folder import Samples, entries, find_splits, groups_of
from snn.data.splits import marks
from snn.data.splits.making import SPLITS, check_test_fraction
from snn.errors import InputError, check_choice, check_count, check_positive
from snn.files import patiently, writing
from snn.registry import register

FLOOR = 1e-6  # Added before the logarithm. It lies over the rounding noise of 16 bits, so deeper files sound alike.
_BLOCK = 4096  # frames at a time, since the windows of an hour would take gigabytes

LISTS = {"val": "validation_list.txt", "test": "testing_list.txt"}
NOISE = "_background_noise_"

FOLDER = "free-spoken-digit-dataset"
NAME = re.compile(r"(?P<digit>[0-9])_(?P<speaker>\w+)_(?P<index>[0-9]+)\.wav")
TEST_INDICES = range(5)


@dataclass(frozen=True)
class LogMel:
    """The fields are the keys under ``data``. A frame starts at every hop, so a second gives ``1000 / hop_ms``."""

    sample_rate: int
    mels: int
    window_ms: float
    hop_ms: float
    normalize_peak: bool = False
    truncate: bool = False

    def __post_init__(self) -> None:
        check_count("data.sample_rate", self.sample_rate)
        check_count("data.mels", self.mels)
        for name in ("window_ms", "hop_ms"):
            check_positive(f"data.{name}", milliseconds := getattr(self, name))
            if self._samples(milliseconds) < 1:
                raise InputError(f"data.{name}={milliseconds:g} is less than a sample at data.sample_rate: raise one.")
        if not self._filters.any(0).all():
            raise InputError(
                f"data.mels={self.mels} leaves a band empty, since a window of {self.window_ms:g} ms resolves too few "
                "frequencies: lower data.mels, or raise data.window_ms."
            )

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "LogMel":
        """From a reader's keys."""
        return cls(**{field.name: options[field.name] for field in fields(cls)})

    def read(self, paths: list[Path], timesteps: int | None) -> list[np.ndarray]:
        """float32 ``[T_i, mels]`` for each file. One of over ``timesteps`` frames is refused, unless ``truncate``."""
        recordings, too_long = [], []
        for path in paths:
            wave = read_wave(path, self.sample_rate)
            if timesteps is not None and len(wave) > timesteps * self._samples(self.hop_ms) and not self.truncate:
                too_long.append((len(wave), path))
            recordings.append(self.frames(wave, timesteps))
        if too_long:
            samples, path = max(too_long)
            steps = math.ceil(samples / self._samples(self.hop_ms))
            others = f", the longest of {len(too_long):,} such files" if too_long[1:] else ""
            raise InputError(
                f"{path} lasts {samples / self.sample_rate:.2f} s, or {steps} frames, and is over timesteps={timesteps}"
                f"{others}. Train with timesteps={steps}, a larger data.hop_ms, or data.truncate=true to keep each "
                "recording's start."
            )
        return recordings

    def frames(self, wave: np.ndarray, most: int | None = None) -> np.ndarray:
        """The natural logarithm of each band's power under a Hann window. Silence follows the recording's end."""
        window, hop = self._samples(self.window_ms), self._samples(self.hop_ms)
        if self.normalize_peak and (peak := np.abs(wave).max()):
            wave = wave / peak
        pieces = sliding_window_view(np.pad(wave, (0, window - 1)), window)[::hop][:most]
        hann, blocks = np.hanning(window + 1)[:-1], np.split(pieces, range(_BLOCK, len(pieces), _BLOCK))
        bands = [np.abs(np.fft.rfft(block * hann)) ** 2 @ self._filters for block in blocks]
        return np.log(np.concatenate(bands) + FLOOR).astype(np.float32)

    @cached_property
    def _filters(self) -> np.ndarray:
        """``[frequencies, mels]``: triangles of height 1, evenly spaced on HTK's mel scale up to half the rate."""
        edges = 700 * np.expm1(np.linspace(0, math.log1p(self.sample_rate / 2 / 700), self.mels + 2))
        hertz = np.fft.rfftfreq(self._samples(self.window_ms), 1 / self.sample_rate)
        return np.stack([np.interp(hertz, edges[band : band + 3], (0, 1, 0)) for band in range(self.mels)], 1)

    def _samples(self, milliseconds: float) -> int:
        return round(milliseconds * self.sample_rate / 1000)


@register("data", "audio")
@found_by_path
def load_audio(
    root: Path,
    timesteps: int | None,
    sample_rate: int = 16000,
    mels: int = 40,
    window_ms: float = 25.0,
    hop_ms: float = 10.0,
    normalize_peak: bool = False,
    truncate: bool = False,
    test_fraction: float = 0.2,
    strict: bool = True,
    group: str | None = None,
) -> Dataset:
    log_mel = LogMel(sample_rate, mels, window_ms, hop_ms, normalize_peak, truncate)
    check_test_fraction(test_fraction)
    parts, note = find_splits(root, SOUNDS if strict else SOUNDS.lenient)
    if strict:
        parts, listed = _as_speech_commands(root, parts)
        note = f"{listed} {note}"
    groups = groups_of(parts, root, group)
    return from_sounds(parts, log_mel, timesteps, test_fraction=test_fraction, groups=groups).noted(note)


def _as_speech_commands(root: Path, parts: dict[str, Samples]) -> tuple[dict[str, Samples], str]:
    """Lists of files give the splits, and the noise that is there to be mixed in is no class. Also gives a note."""
    parts = {name: [sample for sample in samples if sample[1] != NOISE] for name, samples in parts.items()}
    lists = {name: root / file for name, file in LISTS.items() if (root / file).is_file() and len(parts) == 1}
    by_path = {file.relative_to(root).as_posix(): (file, label) for file, label in parts["train"]}
    for name, file in lists.items():
        lines = file.read_text("utf-8-sig", "replace").replace("\\", "/").splitlines()
        # The lists stay whole where a user keeps only some of the words.
        parts[name] = [by_path.pop(path) for line in lines if (path := line.strip().removeprefix("./")) in by_path]
        if not parts[name]:
            raise InputError(f"{file} names none of the files here: write each line as CLASS/FILE, or move it away.")
    parts["train"] = list(by_path.values())
    note = f"The splits are those of {' and '.join(file.name for file in lists.values())}." if lists else ""
    return {name: parts[name] for name in SPLITS if name in parts}, note


def from_sounds(parts: Mapping[str, Samples], log_mel: LogMel, timesteps: int | None, **splitting: Any) -> Dataset:
    files = [file for samples in parts.values() for file, _ in samples]
    frames = log_mel.read(files, timesteps)
    lengths = [len(recording) for recording in frames]
    if timesteps is None:
        refuse_outlier(lengths, files, "give data.truncate=true timesteps=T to keep T frames of each")
    each = iter(frames)
    x = {name: [next(each) for _ in samples] for name, samples in parts.items()}
    y = {name: [label for _, label in samples] for name, samples in parts.items()}
    dataset = from_sequences(x, y, timesteps, known_by=np.array([[marks.of_file(file)] for file in files]), **splitting)
    heard = f"Recordings are read as {min(lengths)} to {max(lengths)} frames of {log_mel.mels} log-mel bands."
    # A band that the recordings leave empty, as one over half their own rate, would have its rounding noise blown up.
    return replace(dataset.measured(least_std=1.0), note=heard)


def md5_of_recordings(archive: Path) -> str:
    """Of their names and bytes, since GitHub does not promise that an archive's own bytes stay the same."""
    digest = hashlib.md5(usedforsecurity=False)
    with suppress(InputError):  # What is no archive holds none, and so fails the comparison.
        for name, content in sorted(read_matching(archive, NAME.fullmatch).items()):
            digest.update(name.encode() + content)
    return digest.hexdigest()


REMOTE = RemoteFile(
    f"https://github.com/Jakobovski/{FOLDER}/archive/26eb9aaf76e81b692f806f9140c2d2777410d7a1.tar.gz",
    "6a6d1ec584542fd2c3e0f5b8fdade606",
    f"{FOLDER}/{FOLDER}.tar.gz",
    md5_of_recordings,
)


@register("data", "spoken_digits")
def load_spoken_digits(
    root: Path,
    timesteps: int | None,
    test_speaker: str | None = None,
    sample_rate: int = 8000,
    mels: int = 40,
    window_ms: float = 32.0,
    hop_ms: float = 16.0,
    normalize_peak: bool = False,
    truncate: bool = False,
    group: str | None = None,
) -> Dataset:
    log_mel = LogMel(sample_rate, mels, window_ms, hop_ms, normalize_peak, truncate)
    if group is not None:
        check_choice("data.group", group, ["speaker"])
    folders = (root / FOLDER / "recordings", root / "recordings", root)
    folder = next((folder for folder in folders if _recordings(folder)), None) or _fetch(folders[0])
    recordings = _recordings(folder)
    if test_speaker is not None:
        check_choice("data.test_speaker", test_speaker, {name["speaker"] for name in recordings})
    names: dict[str, list[re.Match[str]]] = {"train": [], "test": []}
    for name in recordings:
        tested = int(name["index"]) in TEST_INDICES if test_speaker is None else name["speaker"] == test_speaker
        names["test" if tested else "train"].append(name)
    if empty := [split for split in names if not names[split]]:
        raise damaged(folder, f"has no recordings to {empty[0]} on")
    parts = {split: [(folder / name[0], name["digit"]) for name in own] for split, own in names.items()}
    groups = group and [name[group] for own in names.values() for name in own]
    split = "the official one, indices 0 to 4" if test_speaker is None else f"all that {test_speaker} says"
    return from_sounds(parts, log_mel, timesteps, groups=groups).noted(f"The dataset's test split is {split}.")


def _recordings(folder: Path) -> list[re.Match[str]]:
    return [name for path in entries(folder) if (name := NAME.fullmatch(path.name))]


def _fetch(folder: Path) -> Path:
    """``folder`` appears with all its recordings or not at all."""
    download([REMOTE], folder.parent)
    archive = folder.parent / REMOTE.name
    with FileLock(folder.parent / ".download.lock"):
        if not _recordings(folder):  # Another process may have been first.
            if not (recordings := read_matching(archive, NAME.fullmatch)):
                raise damaged(archive, "holds no recordings")
            with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
                (partial := Path(scratch, folder.name)).mkdir()
                for name, content in recordings.items():
                    with writing(folder / name):
                        (partial / name).write_bytes(content)
                with suppress(FileNotFoundError):  # Windows replaces no folder, not even an empty one.
                    folder.rmdir()
                patiently(Path.rename, partial, folder)
    return folder
