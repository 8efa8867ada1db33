import sys

import numpy as np
import pytest
import torch

from snn.data.sources.audio import LogMel
from snn.errors import InputError

soundfile = pytest.importorskip("soundfile")
pytest.importorskip("av")

LOG_MEL = LogMel(16000, 40, 25, 10)


def chord(rate, seconds=0.3):
    t = np.arange(round(rate * seconds)) / rate
    return sum(0.2 * np.sin(2 * np.pi * hertz * t) for hertz in (300, 1100, 2500)) * np.hanning(len(t))


@pytest.mark.parametrize(("rate", "mels", "window", "hop"), [(16000, 40, 400, 160), (8000, 23, 256, 300)])
def test_frames_are_torchaudios(rate, mels, window, hop):
    transforms = pytest.importorskip("torchaudio.transforms")
    wave = np.random.default_rng(0).uniform(-1, 1, 3001).astype(np.float32)
    spectrogram = transforms.Spectrogram(window, hop_length=hop, center=False)
    power = spectrogram(torch.from_numpy(np.pad(wave, (0, window - 1))))
    expected = transforms.MelScale(mels, rate, n_stft=window // 2 + 1)(power)
    frames = LogMel(rate, mels, 1000 * window / rate, 1000 * hop / rate).frames(wave)
    assert len(frames) == -(-3001 // hop)
    np.testing.assert_allclose(frames, (expected.T + 1e-6).log(), atol=1e-3)


@pytest.mark.parametrize(
    ("name", "rate", "subtype", "channels", "tolerance"),
    [
        ("a.wav", 8000, "PCM_16", 1, 0.01),
        ("a.WAV", 44100, "PCM_24", 2, 0.01),
        ("a.wav", 16000, "PCM_U8", 1, 0.1),
        ("a.wav", 48000, "FLOAT", 6, 0.01),
        ("é.flac", 22050, "PCM_16", 2, 0.01),
        ("a.aiff", 11025, "PCM_32", 1, 0.01),
        ("a.ogg", 44100, "VORBIS", 1, 0.3),
        ("a.mp3", 44100, "MPEG_LAYER_III", 1, 0.3),
    ],
)
def test_a_sound_is_heard_alike_in_any_format(tmp_path, name, rate, subtype, channels, tolerance):
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else np.ones(1)
    soundfile.write(tmp_path / name, chord(rate)[:, None] * gains, rate, subtype)
    [frames], expected = LOG_MEL.read([tmp_path / name], 31), LOG_MEL.frames(chord(16000))
    loud = expected > 2
    assert loud.sum() > 100
    np.testing.assert_allclose(frames[:30][loud], expected[loud], atol=tolerance)


def test_silence_a_single_sample_and_the_peak(tmp_path):
    levelled = LogMel(16000, 40, 25, 10, normalize_peak=True)
    np.testing.assert_allclose(levelled.frames(np.zeros(320)), np.full((2, 40), np.log(1e-6)), rtol=1e-6)
    assert LOG_MEL.frames(np.ones(1)).shape == (1, 40)
    np.testing.assert_allclose(levelled.frames(chord(16000) / 100), levelled.frames(chord(16000)), atol=1e-4)


def test_a_long_recording_is_refused_or_cut(tmp_path):
    paths = [tmp_path / f"{samples}.wav" for samples in (1600, 1601, 4000)]
    for path in paths:
        soundfile.write(path, chord(16000)[: int(path.stem)], 16000)
    with pytest.raises(InputError, match=r"4000\.wav lasts 0\.25 s.*longest of 2 .*timesteps=25.*data\.truncate=true"):
        LOG_MEL.read(paths, 10)
    for cut, whole in zip(
        LogMel(16000, 40, 25, 10, truncate=True).read(paths, 10), LOG_MEL.read(paths, 25), strict=True
    ):
        np.testing.assert_allclose(cut, whole[:10], rtol=1e-6)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda path: path.write_bytes(b""), "is damaged, or is not WAV"),
        (lambda path: path.write_text("<html>Log in</html>"), "is damaged, or is not WAV"),
        (lambda path: path.write_bytes(path.read_bytes()[:1044]), "is cut short, at 1000 of 9600 bytes"),
        (lambda path: soundfile.write(path, np.zeros(0), 8000), "holds no samples"),
        (lambda path: soundfile.write(path, [0, np.nan], 8000, "FLOAT"), "holds a NaN"),
        (lambda path: path.unlink(), r"\(No such file"),
    ],
)
def test_a_bad_file_is_named(tmp_path, spoil, cause):
    soundfile.write(path := tmp_path / "a.wav", chord(16000), 16000)
    spoil(path)
    with pytest.raises(InputError, match=rf"a\.wav {cause}"):
        LOG_MEL.read([path], 100)


def test_a_file_that_was_written_to_a_pipe_is_whole(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", chord(16000), 16000)
    path.write_bytes(path.read_bytes()[:40] + b"\xff" * 4 + path.read_bytes()[44:])
    assert len(LOG_MEL.read([path], 100)[0]) == 30


@pytest.mark.parametrize(
    ("keys", "cause"), [((16, 40, 25, 10), "less than a sample"), ((8000, 128, 10, 10), "leaves a band empty")]
)
def test_keys_that_cannot_work(keys, cause):
    with pytest.raises(InputError, match=cause):
        LogMel(*keys)


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "soxr", None)
    with pytest.raises(InputError, match=r'pip install -e "\.\[audio\]"'):
        LOG_MEL.read([tmp_path / "a.wav"], 100)
