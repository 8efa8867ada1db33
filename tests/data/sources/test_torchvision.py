import gzip
import hashlib
import socket
import struct

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat
from torchvision import datasets

from snn.data.sources.libraries import load_torchvision
from snn.errors import InputError
from tests.data.sources.test_fashion import idx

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
        ("SVHN", {"split": "test"}, "would train on the test split"),
        ("KMNIST", {"train": False}, r"data\.options\.train"),
    ],
)
def test_a_wrong_name_or_option_is_refused_before_any_download(tmp_path, refused_hosts, name, options, message):
    with pytest.raises(InputError, match=message):
        load_torchvision(tmp_path, name, options)
    assert not refused_hosts


def write_emnist_letters(root, images, labels):
    (root / "EMNIST" / "raw").mkdir(parents=True)
    for split in ("train", "test"):
        (root / f"EMNIST/raw/emnist-letters-{split}-images-idx3-ubyte").write_bytes(idx(images.transpose(0, 2, 1)))
        (root / f"EMNIST/raw/emnist-letters-{split}-labels-idx1-ubyte").write_bytes(idx(labels))


def test_emnist_is_upright_and_has_26_letters(tmp_path):
    write_emnist_letters(tmp_path, IMAGES, np.array([1, 26, 2, 3], np.uint8))
    dataset = load_torchvision(tmp_path, "EMNIST", {"split": "letters"})
    assert "".join(dataset.classes) == "abcdefghijklmnopqrstuvwxyz"
    for split in (dataset.train, dataset.test):
        assert (split.inputs.load()[:, 0].tolist(), split.labels.tolist()) == (IMAGES.tolist(), [0, 25, 1, 2])


@pytest.mark.parametrize("what", ["test10k", "test", "train"])
def test_qmnist_never_trains_on_its_test_images(tmp_path, what):
    (raw := tmp_path / "QMNIST" / "raw").mkdir(parents=True)
    for split, rows in (("train", slice(2)), ("test", slice(2, 4))):
        (raw / f"qmnist-{split}-images-idx3-ubyte").write_bytes(idx(IMAGES[rows]))
        (raw / f"qmnist-{split}-labels-idx2-int").write_bytes(idx(LABELS[rows, None]))
    dataset = load_torchvision(tmp_path, "QMNIST", {"what": what})
    assert dataset.train.inputs.load()[:, 0].tolist() == IMAGES[:2].tolist()
    assert dataset.test.inputs.load()[:, 0].tolist() == IMAGES[2:].tolist()


def test_lfw_never_trains_on_its_test_images(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.LFWPeople, "_check_integrity", lambda self: True)
    for number in range(4):
        name = "AB"[number // 2]
        (folder := tmp_path / "lfw-py" / "lfw_funneled" / name).mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 60 * number).save(folder / f"{name}_{number % 2 + 1:04d}.jpg")
    lists = {"lfw-names": "A\t2\nB\t2\n", "people": "1\n2\nA\t2\nB\t2\n", "peopleDevTest": "1\nB\t2\n"}
    for name, text in lists.items():
        (tmp_path / "lfw-py" / f"{name}.txt").write_text(text)
    dataset = load_torchvision(tmp_path, "LFWPeople")
    shades = [shade for split in (dataset.train, dataset.test) for shade in split.inputs.load()[:, 0, 0, 0].tolist()]
    assert (sorted(shades), dataset.test.labels.tolist()) == ([0, 60, 120, 180], [0, 1])
