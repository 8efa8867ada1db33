import sys

import numpy as np
import pytest

from snn.data.sources.tonic import load_tonic
from snn.errors import InputError


@pytest.fixture
def tonic(monkeypatch):
    """Tonic, content with a few recordings."""
    tonic = pytest.importorskip("tonic")
    for kind in (tonic.datasets.DVSGesture, tonic.datasets.CIFAR10DVS, tonic.datasets.SHD):
        monkeypatch.setattr(kind, "_check_exists", lambda self: True)
    return tonic


def write_dvs_gesture(root):
    for split in ("Train", "Test"):
        (folder := root / "DVSGesture" / f"ibmGesture{split}" / "user01_led").mkdir(parents=True)
        for label in (4, 2, 10):
            np.save(folder / f"{label}.npy", np.array([[label, 127, 1, 0.5], [0, 1, 0, 9.0]]))


def test_dvs_gesture(tmp_path, tonic):
    write_dvs_gesture(tmp_path)
    dataset = load_tonic(tmp_path / "DVSGesture", 2, "DVSGesture")
    assert (dataset.input_shape, dataset.test.labels.tolist()) == ((2, 128, 128), [10, 2, 4])
    assert dataset.classes[2] == "Left hand wave"
    assert dataset.test.inputs.load()[1].nonzero().tolist() == [[0, 1, 127, 2], [1, 0, 1, 0]]


def write_shd(root):
    import h5py

    (root / "SHD").mkdir()
    for split, labels in (("train", [0, 1]), ("test", [1, 1])):
        with h5py.File(root / "SHD" / f"shd_{split}.h5", "w") as file:
            file["spikes/times"], file["spikes/units"] = [[0.0, 0.4, 0.9]] * 2, [[699, 5, 5], [3, 4, 600]]
            file["labels"], file["extra/keys"], file["extra/speaker"] = labels, [b"zero", b"one"], [0, 0]


def test_shd(tmp_path, tonic):
    write_shd(tmp_path)
    dataset = load_tonic(tmp_path, 3, "SHD")
    assert (dataset.input_shape, dataset.classes, dataset.test.labels.tolist()) == ((700,), ("zero", "one"), [1, 1])
    assert dataset.train.inputs.load()[0].nonzero().tolist() == [[0, 699], [1, 5], [2, 5]]


def write_cifar10_dvs(root, monkeypatch):
    """Empty files, and a stand-in for their decoder."""
    monkeypatch.setitem(sys.modules, "aedat", object())
    recording = np.array([(0, 127, 3, True)], pytest.importorskip("tonic").datasets.CIFAR10DVS.dtype)
    monkeypatch.setattr("tonic.datasets.cifar10dvs.read_aedat4", lambda path: recording.copy())
    for name in ("bird", "ship"):
        (root / "CIFAR10DVS" / name).mkdir(parents=True)
        for number in range(4):
            (root / "CIFAR10DVS" / name / f"{number}.aedat4").touch()


def test_cifar10_dvs_needs_its_decoder_and_gets_a_test_split(tmp_path, tonic, monkeypatch):
    monkeypatch.setitem(sys.modules, "aedat", None)
    with pytest.raises(InputError, match="pip install aedat"):
        load_tonic(tmp_path, 2, "CIFAR10DVS")
    write_cifar10_dvs(tmp_path, monkeypatch)
    dataset = load_tonic(tmp_path, 2, "CIFAR10DVS", downsample=4, test_fraction=0.25)
    assert [dataset.classes[label] for label in dataset.test.labels] == ["bird", "ship"]
    assert dataset.train.inputs.load().nonzero().tolist() == [[row, 0, 1, 0, 31] for row in range(6)]


def test_missing_tonic_says_how_to_install_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tonic.datasets", None)
    with pytest.raises(InputError, match=r'pip install "\.\[events\]"'):
        load_tonic(tmp_path, 3, "SHD")
