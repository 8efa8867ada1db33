import dataclasses
import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest

from snn.data.sources import audio
from snn.data.sources.audio import load_spoken_digits
from snn.errors import InputError

soundfile = pytest.importorskip("soundfile")


def write(root):
    """A recording has as many frames as its index, plus 1 for ann and 11 for bob."""
    (folder := root / "free-spoken-digit-dataset" / "recordings").mkdir(parents=True)
    rng = np.random.default_rng(0)
    for speaker, extra in (("ann", 1), ("bob", 11)):
        for digit in range(3):
            for index in (0, 4, 5, 14):
                wave = rng.uniform(-0.1, 0.1, 128 * (index + extra)) * (1 + digit)
                soundfile.write(folder / f"{digit}_{speaker}_{index}.wav", wave, 8000)
    return folder


@pytest.mark.parametrize("folder", ["", "free-spoken-digit-dataset", "free-spoken-digit-dataset/recordings"])
def test_indices_0_to_4_are_the_test_split(tmp_path, folder):
    write(tmp_path)
    dataset = load_spoken_digits(tmp_path / folder, 30)
    assert (dataset.classes, dataset.test.labels.tolist()) == (("0", "1", "2"), [0] * 4 + [1] * 4 + [2] * 4)
    assert dataset.test.lengths.tolist() == [1, 5, 11, 15] * 3
    assert dataset.train.lengths.tolist() == [15, 6, 25, 16] * 3


def test_a_speaker_is_held_out(tmp_path):
    write(tmp_path)
    dataset = load_spoken_digits(tmp_path, 30, "bob")
    assert (dataset.train.lengths.tolist(), dataset.test.lengths.tolist()) == ([1, 15, 5, 6] * 3, [11, 25, 15, 16] * 3)
    with pytest.raises(InputError, match=r"data\.test_speaker=eve is not an option\. Choose from: ann, bob"):
        load_spoken_digits(tmp_path, 30, "eve")


def test_a_download_is_checked_by_its_recordings_and_unpacked(tmp_path, server, monkeypatch):
    files = sorted(write(tmp_path / "publisher").iterdir())
    md5 = hashlib.md5(b"".join(file.name.encode() + file.read_bytes() for file in files)).hexdigest()
    monkeypatch.setattr(audio, "REMOTE", dataclasses.replace(audio.REMOTE, url=f"{server.url}/a", md5=md5))

    def packed():
        return Path(shutil.make_archive(tmp_path / "a", "gztar", tmp_path / "publisher")).read_bytes()

    (tmp_path / "publisher" / "README.md").write_text("No recording, and so no part of the checksum.")
    right, names = packed(), [file.name for file in files]
    files[0].write_bytes(files[1].read_bytes())
    for server.files["a"] in (packed(), right[:-40], b"<html>"):
        with pytest.raises(InputError, match=f"not {md5}"):
            load_spoken_digits(tmp_path / "data", 30)
    server.files["a"] = right
    assert [len(load_spoken_digits(tmp_path / "data", 30).test) for _ in range(2)] == [12, 12]
    assert len(server.requests) == 4
    assert sorted(file.name for file in (tmp_path / "data").glob("free-spoken-digit-dataset/recordings/*")) == names
