"""Sound files as samples."""

import re
from pathlib import Path

import numpy as np

from snn.data.download import require
from snn.errors import InputError

SUFFIXES = (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".aifc", ".au", ".caf", ".w64", ".sph")
# libsndfile reads what there is of a file that is cut short, and says so only in its log.
SHORTFALL = re.compile(r"(?:data|SSND|Data Size) *: (\d+) \(should be (\d+)\)")
UNKNOWN_SIZE = 0x7F000000  # A program that writes to a pipe puts at least this in the header.
INSTALL = 'pip install ".[audio]"'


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
        raise InputError(f"{path} is damaged, or is not WAV, FLAC or the like ({cause}): convert or omit it.") from None
    if sizes and int(sizes[2]) < int(sizes[1]) < UNKNOWN_SIZE:
        raise InputError(f"{path} is cut short, at {sizes[2]} of {sizes[1]} bytes: give a whole copy, or leave it out.")
    if rate != sample_rate:
        wave = soxr.resample(wave, rate, sample_rate)
    if not len(wave) or not np.isfinite(wave).all():
        held = "a NaN or an infinity" if len(wave) else "no samples"
        raise InputError(f"{path} holds {held}: give a whole copy, or leave it out.")
    return wave
