"""Sound files as log-mel frames. Training and prediction both come through here, so that they hear the same."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from snn.data.io.extras import require
from snn.errors import InputError, check_count, check_positive

SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".aifc", ".au", ".caf", ".w64", ".sph")
FLOOR = 1e-6  # Added before the logarithm. It lies over the rounding noise of 16 bits, so deeper files sound alike.
# libsndfile reads what there is of a file that is cut short, and says so only in its log.
SHORTFALL = re.compile(r"(?:data|SSND|Data Size) *: (\d+) \(should be (\d+)\)")
UNKNOWN_SIZE = 0x7F000000  # A program that writes to a pipe puts at least this in the header.
INSTALL = 'pip install ".[audio]"'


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
                raise InputError(
                    f"data.{name}={milliseconds:g} is less than a sample at data.sample_rate={self.sample_rate}: "
                    "give the first in milliseconds, and the second in hertz."
                )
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
            elif not too_long:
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
        power = np.abs(np.fft.rfft(pieces * np.hanning(window + 1)[:-1])) ** 2
        return np.log(power @ self._filters + FLOOR).astype(np.float32)

    @cached_property
    def _filters(self) -> np.ndarray:
        """``[frequencies, mels]``: triangles of height 1, evenly spaced on HTK's mel scale up to half the rate."""
        edges = 700 * np.expm1(np.linspace(0, math.log1p(self.sample_rate / 2 / 700), self.mels + 2))
        hertz = np.fft.rfftfreq(self._samples(self.window_ms), 1 / self.sample_rate)
        return np.stack([np.interp(hertz, edges[band : band + 3], (0, 1, 0)) for band in range(self.mels)], 1)

    def _samples(self, milliseconds: float) -> int:
        return round(milliseconds * self.sample_rate / 1000)


def read_wave(path: Path, sample_rate: int) -> np.ndarray:
    """The mean of the file's channels at ``sample_rate``, with full scale as 1."""
    soundfile, soxr = require("soundfile", INSTALL), require("soxr", INSTALL)
    try:
        with path.open("rb") as file, soundfile.SoundFile(file.fileno(), closefd=False) as sound:
            wave, rate = sound.read(dtype="float32", always_2d=True).mean(1), sound.samplerate
            sizes = SHORTFALL.search(sound.extra_info)
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}): check the path.") from None
    except (soundfile.SoundFileError, ValueError, MemoryError) as error:  # A damaged header can claim any length.
        cause = str(getattr(error, "error_string", error)).rstrip(".")
        raise InputError(
            f"{path} is damaged, or is not WAV, FLAC, Ogg, MP3, AIFF or the like ({cause}): "
            "give a whole copy, convert it, or leave it out."
        ) from None
    if sizes and int(sizes[2]) < int(sizes[1]) < UNKNOWN_SIZE:
        raise InputError(f"{path} is cut short, at {sizes[2]} of {sizes[1]} bytes: give a whole copy, or leave it out.")
    if not np.isfinite(wave).all():
        raise InputError(f"{path} holds a NaN or an infinity: give a whole copy, or leave it out.")
    if rate != sample_rate:
        wave = soxr.resample(wave, rate, sample_rate)
    if not len(wave):
        raise InputError(f"{path} holds no samples: give a whole copy, or leave it out.")
    return wave
