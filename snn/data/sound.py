"""Sound files as samples: all that a file holds, or an error that says why not.

libsndfile reads what it can read whole, since runs know their data by a checksum of its samples. FFmpeg reads the rest.
"""

import io
import itertools
import re
from pathlib import Path

import numpy as np

from snn.data.download import require
from snn.errors import InputError
from snn.files import reading

INSTALL = 'pip install -e ".[audio]"'

# FFmpeg also knows playlists, which would have it open other files and addresses.
CONTAINERS = "aac,ac3,aiff,amr,ape,asf,flac,matroska,mov,mp3,nistsphere,ogg,w64,wav,wv"
STATE_THEIR_LENGTH = ("flac", "matroska", "mov", "wv")  # That of the others is a guess from the bit rate.
# How WAV, AIFF, FLAC, Ogg and MP4 files begin. Where several are joined, decoders stop after the first.
STARTS = (rb"RIFF....WAVEfmt ", rb"FORM....AIF[FC]", rb"fLaC[\0\x80]\0\0\x22", rb"OggS\0\x02\0{8}", rb"\0\0\0.ftyp")
XING = re.compile(rb"(?:Xing|Info)\0\0\0[\x01-\x0f]")  # the header in which an MP3 states its length
# libsndfile reads what there is of a file that is cut short, and says so only in its log.
SHORTFALL = re.compile(r"(?:data|SSND|Data Size|riff) *: (\d+) \(should be (\d+)\)")
UNKNOWN_SIZE = 0x7F000000  # A program that writes to a pipe puts at least this in the header.
SLACK = 0.15  # seconds by which encoders' delay and padding can change a length

Piece = tuple[np.ndarray, int]
"""The mean of the channels, and its sample rate."""


def read_wave(path: Path, sample_rate: int) -> np.ndarray:
    """The mean of the file's channels at ``sample_rate``, with full scale as 1."""
    soxr = require("soxr", INSTALL)
    with reading(path):
        content = path.read_bytes()
    pieces = [piece for part in _parts(content) for piece in _decode(path, part)]
    waves = [wave if rate == sample_rate else soxr.resample(wave, rate, sample_rate) for wave, rate in pieces]
    if not any(map(len, waves)):
        raise _spoilt(path, "holds no samples")
    if not np.isfinite(wave := np.concatenate(waves)).all():
        raise _spoilt(path, "holds a NaN or an infinity")
    return wave


def _parts(content: bytes) -> list[bytes]:
    """The files that were joined to make this one, as the links of a chained Ogg are."""
    own = (start for start in STARTS if re.match(start, content, re.DOTALL))
    starts = [found.start() for start in own for found in re.finditer(start, content, re.DOTALL)]
    if content.startswith(b"OggS"):  # Streams that play at once, as a film's do, begin on adjacent pages.
        starts[1:] = [start for last, start in itertools.pairwise(starts) if content.count(b"OggS", last, start) > 1]
    return [content[start:end] for start, end in itertools.pairwise([0, *starts[1:], len(content)])]


def _decode(path: Path, content: bytes) -> list[Piece]:
    soundfile = require("soundfile", INSTALL)
    if content.startswith(b"OggS") and _ends_within_a_page(content):
        raise _spoilt(path, "is cut short")
    try:
        with soundfile.SoundFile(io.BytesIO(content)) as sound:
            pieces = [(sound.read(sound.frames, dtype="float32", always_2d=True).mean(1), sound.samplerate)]
            sizes, mpeg = SHORTFALL.search(sound.extra_info), sound.subtype.startswith("MPEG")
            stated, frame = sound.frames / sound.samplerate, 1152 / sound.samplerate
    except (soundfile.SoundFileError, ValueError, MemoryError):  # A header can claim any length, or none.
        return _by_ffmpeg(path, content)
    if sizes and int(sizes[2]) < int(sizes[1]) < UNKNOWN_SIZE:
        raise _spoilt(path, f"is cut short, at {sizes[2]} of {sizes[1]} bytes")
    if not mpeg:
        return pieces
    # Of an MP3, libsndfile reads only as much as the first frame suggests. If that is all, FFmpeg's is within a frame.
    if _seconds(others := _by_ffmpeg(path, content)) > _seconds(pieces) + frame:
        pieces = others
    return _whole(path, pieces, stated if XING.search(content) else 0)


def _ends_within_a_page(content: bytes) -> bool:
    """Byte 26 of an Ogg page counts its segments, and the next bytes are their sizes."""
    page = content[content.rfind(b"OggS\0") :]
    size = 27 + page[26] + sum(page[27 : 27 + page[26]]) if len(page) > 26 else 27
    return len(page) != size and b"OggS".startswith(page[size:])  # Anything else after a whole page is a tag.


def _by_ffmpeg(path: Path, content: bytes) -> list[Piece]:
    av, options = require("av", INSTALL), {"format_whitelist": CONTAINERS}
    try:
        container = av.open(io.BytesIO(content), container_options=options, metadata_errors="ignore")
    except (av.FFmpegError, OSError, ValueError):
        raise InputError(f"{path} is damaged, or is not WAV, FLAC, MP3 or the like: convert or omit it.") from None
    with container:
        if not container.streams.audio:
            raise InputError(f"{path} has no sound track: leave it out.")
        stream, kind, frames = container.streams.audio[0], container.format.name.split(",")[0], []
        if stream.codec_context is None:
            raise InputError(f"{path} is in an encoding that FFmpeg cannot read: convert it to WAV.")
        try:
            for packet in container.demux(stream):
                try:
                    frames += packet.decode()
                except av.InvalidDataError:
                    if kind not in ("mp3", "aac"):  # In these, tags may lie between the frames.
                        raise
        except av.FFmpegError as error:
            raise _spoilt(path, f"is damaged or cut short ({error.strerror})") from None
        end = (container.duration or 0) / av.time_base if len(container.streams) == 1 else 0
        start = float((stream.start_time or 0) * stream.time_base)
        stated = float(stream.duration * stream.time_base) if stream.duration else end - start
    pieces = []
    for (rate, *_), alike in itertools.groupby(frames, lambda each: (each.rate, each.layout.name, each.format.name)):
        floats = av.AudioResampler("fltp").resample
        pieces.append((np.hstack([each.to_ndarray() for frame in alike for each in floats(frame)]).mean(0), rate))
    return _whole(path, pieces, stated if kind in STATE_THEIR_LENGTH else 0)


def _whole(path: Path, pieces: list[Piece], stated: float) -> list[Piece]:
    if _seconds(pieces) < stated - SLACK:
        raise _spoilt(path, f"is cut short, at {_seconds(pieces):.2f} of {stated:.2f} s")
    return pieces


def _seconds(pieces: list[Piece]) -> float:
    return sum(len(wave) / rate for wave, rate in pieces)


def _spoilt(path: Path, cause: str) -> InputError:
    return InputError(f"{path} {cause}: give a whole copy, or leave it out.")
