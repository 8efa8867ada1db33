import gzip
import hashlib
import socket
import struct

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat
from torchvision import datasets

from snn.data.sources.torchvision import load_torchvision
from snn.errors import InputError

IMAGES = np.random.default_rng(0).integers(256, size=(4, 28, 28), dtype=np.uint8)
LABELS = np.array([9, 0, 3, 1], np.uint8)


def idx_files(train="train", test="t10k"):
    return {
        f"{prefix}-{kind}-idx{a.ndim}-ubyte": bytes([0, 0, 8, a.ndim])
        + struct.pack(f">{a.ndim}I", *a.shape)
        + a.tobytes()
        for prefix, rows in ((train, slice(3)), (test, slice(3, 4)))
        for kind, a in (("images", IMAGES[rows]), ("labels", LABELS[rows]))
    }


def test_torchvision_downloads_once_and_says_what_to_do_when_it_cannot(tmp_path, server, monkeypatch):
    files = {f"{name}.gz": gzip.compress(content) for name, content in idx_files().items()}
    monkeypatch.setattr(datasets.KMNIST, "mirrors", [f"{server.url}/"])
    monkeypatch.setattr(datasets.KMNIST, "resources", [(n, hashlib.md5(c).hexdigest()) for n, c in files.items()])
    with pytest.raises(InputError, match=r"(?s)KMNIST under data\.root=.*train-images"):
        load_torchvision(tmp_path, "KMNIST")
    assert socket.getdefaulttimeout() is None
    server.files = files
    load_torchvision(tmp_path, "KMNIST")
    server.requests.clear()
    dataset = load_torchvision(tmp_path / "KMNIST", "kmnist")
    assert not server.requests
    assert dataset.train.inputs.load()[:, 0].tolist() == IMAGES[:3].tolist()
    assert (dataset.train.labels.tolist(), dataset.test.labels.tolist()) == ([9, 0, 3], [1])
    assert list(dataset.classes) == datasets.KMNIST.classes


def test_torchvision_gets_its_options(tmp_path):
    (tmp_path / "EMNIST" / "raw").mkdir(parents=True)
    for name, content in idx_files("emnist-digits-train", "emnist-digits-test").items():
        (tmp_path / "EMNIST" / "raw" / name).write_bytes(content)
    assert load_torchvision(tmp_path, "EMNIST", {"split": "digits"}).test.labels.tolist() == [1]


def test_a_torchvision_dataset_with_named_splits(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.SVHN, "_check_integrity", lambda self: True)
    for split, labels in (("train", [10, 1, 2]), ("test", [2, 10, 2])):
        savemat(tmp_path / f"{split}_32x32.mat", {"X": np.stack([IMAGES[1:].T] * 3, 2), "y": np.c_[labels]})
    dataset = load_torchvision(tmp_path, "SVHN")
    assert (dataset.train.labels.tolist(), dataset.test.labels.tolist()) == ([0, 1, 2], [2, 0, 2])


def test_a_torchvision_dataset_of_files_with_no_test_split(tmp_path):
    for name, colour in (("Forest", "green"), ("River", "blue")):
        (folder := tmp_path / "eurosat" / "2750" / name).mkdir(parents=True)
        for number in range(5):
            Image.new("RGB", (8, 8), colour).save(folder / f"{number}.png")
    dataset = load_torchvision(tmp_path, "EuroSAT")
    assert (dataset.classes, len(dataset.train)) == (("Forest", "River"), 8)
    assert dataset.test.inputs.load()[:, :, 0, 0].tolist() == [[0, 128, 0], [0, 0, 255]]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("KMNITS", {}, "Did you mean kmnist"),
        ("VOCDetection", {}, "no classification dataset"),
        ("EMNIST", {}, r"\+data\.options\.split="),
        ("EMNIST", {"splt": "digits"}, "Did you mean split"),
        ("KMNIST", {"train": False}, r"data\.options\.train"),
    ],
)
def test_a_wrong_name_or_option_is_refused_before_any_download(tmp_path, refused_hosts, name, options, message):
    with pytest.raises(InputError, match=message):
        load_torchvision(tmp_path, name, options)
    assert not refused_hosts
