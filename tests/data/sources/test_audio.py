import numpy as np
import pytest

from snn.data.sources.audio import load_audio
from snn.errors import InputError

soundfile = pytest.importorskip("soundfile")


def write(root, count=10):
    """Tones at 8 kHz. Recording ``i`` of a class has ``5 + i`` frames."""
    rng = np.random.default_rng(0)
    for name, hertz in (("high", 2000), ("low", 300)):
        (root / name).mkdir(parents=True)
        for index in range(count):
            t = np.arange(80 * (5 + index)) / 8000
            wave = 0.3 * np.sin(2 * np.pi * hertz * t) + rng.normal(0, 0.01, len(t))
            soundfile.write(root / name / f"{index}.wav", wave * np.hanning(len(t)), 8000)


def test_a_part_of_each_class_is_held_out(tmp_path):
    write(tmp_path)
    (tmp_path / "low" / "memo.txt").write_bytes(b"")
    (tmp_path / "low" / "._0.wav").write_bytes(b"")
    dataset = load_audio(tmp_path, 500)
    assert (dataset.classes, dataset.input_shape, dataset.test.labels.tolist()) == (
        ("high", "low"),
        (40,),
        [0, 0, 1, 1],
    )
    for label in (0, 1):
        lengths = [split.lengths[split.labels == label].tolist() for split in (dataset.train, dataset.test)]
        assert sorted(lengths[0] + lengths[1]) == list(range(5, 15))
    high, low = dataset.test.inputs[[0, 2], 2].argmax(1)
    assert high > low
    assert f"1 file(s), such as {tmp_path / 'low' / 'memo.txt'}" in dataset.note


def test_split_folders_and_bands_that_the_recordings_leave_empty(tmp_path):
    write(tmp_path / "train", 3)
    write(tmp_path / "test", 1)
    dataset = load_audio(tmp_path, 500)
    assert (dataset.train.lengths.tolist(), dataset.test.lengths.tolist()) == ([5, 6, 7] * 2, [5, 5])
    assert dataset.preprocess(dataset.train.inputs[:, :5])[..., -3:].abs().max() < 0.1


def test_a_folder_without_sounds(tmp_path):
    with pytest.raises(InputError, match=r"has no class folders with \.wav"):
        load_audio(tmp_path, 500)
    with pytest.raises(InputError, match="is not a folder"):
        load_audio(tmp_path / "none", 500)
