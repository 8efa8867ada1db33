import io

import numpy as np
import pytest

from snn.data.sound import read_wave
from snn.errors import InputError

soundfile, av = pytest.importorskip("soundfile"), pytest.importorskip("av")

RATE = 16000


def tone(hertz, rate=RATE, seconds=1.0):
    return (0.3 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)).astype(np.float32)


def written(wave, kind, subtype=None, rate=RATE):
    soundfile.write(file := io.BytesIO(), wave, rate, subtype, format=kind)
    return file.getvalue()


def encoded(wave, kind, codec, rate=RATE):
    with av.open(file := io.BytesIO(), "w", kind) as container:
        stream = container.add_stream(codec, rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(wave[None], "flt", "mono")
        frame.rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "sound").write_bytes(content)
        return read_wave(tmp_path / "sound", RATE)

    return read


def assert_holds(wave, *pitches):
    """Each for a second, and as loud as it was."""
    assert len(wave) / RATE == pytest.approx(len(pitches), abs=0.15 * len(pitches))
    for part, hertz in zip(np.array_split(wave, len(pitches)), pitches, strict=True):
        middle = part[-12000:-4000]
        assert np.abs(np.fft.rfft(middle, RATE)).argmax() == hertz
        assert middle.std() == pytest.approx(0.3 / 2**0.5, rel=0.1)


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "OGG", "MP3"])
def test_the_samples_by_which_runs_know_their_data_are_libsndfiles(read, kind):
    content = written(np.random.default_rng(0).uniform(-0.5, 0.5, (4000, 2)), kind)
    with soundfile.SoundFile(io.BytesIO(content)) as sound:
        assert np.array_equal(read(content), sound.read(dtype="float32").mean(1))


def test_a_variable_rate_mp3_that_does_not_state_its_length(read):
    loud = np.random.default_rng(0).uniform(-0.9, 0.9, 4000)
    content = written(np.concatenate([loud, tone(440, seconds=1.75)]), "MP3")
    with av.open(io.BytesIO(content)) as container:
        bare = b"".join(map(bytes, container.demux()))
    assert soundfile.info(io.BytesIO(bare)).duration < 1.5
    assert_holds(read(bare)[RATE:], 440)


@pytest.mark.parametrize("kind", ["MP3", "OGG", "FLAC", "WAV", "AIFF"])
@pytest.mark.parametrize("rate", [RATE, 22050])
def test_joined_files_are_read_to_the_end(read, kind, rate):
    stereo = np.stack([tone(1000, rate)] * 2, 1)
    assert_holds(read(written(tone(440), kind) + written(stereo, kind, rate=rate)), 440, 1000)


def test_tags_between_joined_mp3s_and_after_an_ogg(read):
    tag = b"TAG" + bytes(125)
    assert_holds(read(b"".join(encoded(tone(hertz), "mp3", "mp3") + tag for hertz in (440, 1000))), 440, 1000)
    assert_holds(read(written(tone(440), "OGG") + tag), 440)


@pytest.mark.parametrize("subtype", ["GSM610", "G721_32"])
def test_a_telephones_encoding_in_a_wav(read, subtype):
    assert_holds(read(written(tone(440, 8000), "WAV", subtype, 8000)), 440)


def test_a_flac_of_unknown_length(read):
    content = written(tone(440), "FLAC")
    assert content[22:26] == RATE.to_bytes(4, "big")
    assert np.array_equal(read(content[:22] + bytes(4) + content[26:]), read(content))


@pytest.mark.parametrize(("kind", "codec"), [("ipod", "aac"), ("adts", "aac"), ("webm", "libopus"), ("ogg", "flac")])
def test_what_phones_and_browsers_record(read, kind, codec):
    assert_holds(read(encoded(tone(440), kind, codec)), 440)


@pytest.mark.parametrize("kind", ["MP3", "OGG", "FLAC", "W64", "webm"])
def test_a_file_that_is_cut_short_is_refused(read, kind):
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, 2 * RATE).astype(np.float32)
    content = encoded(noise, kind, "libopus") if kind == "webm" else written(noise, kind)
    with pytest.raises(InputError, match="cut short"):
        read(content[: len(content) * 3 // 4])


def test_a_playlist_is_not_followed(read, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.wav").write_bytes(written(tone(440), "WAV"))
    with pytest.raises(InputError, match="is not WAV"):
        read(b"ffconcat version 1.0\nfile other.wav\n")
