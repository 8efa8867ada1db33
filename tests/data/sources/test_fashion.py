import gzip
import hashlib
import struct

import numpy as np
import pytest
import torch
from torchvision.datasets import MNIST, FashionMNIST

from snn.data import DATASETS, read_from
from snn.data.sources import mnist
from snn.errors import InputError

IMAGES = np.random.default_rng(0).integers(256, size=(7, 28, 28), dtype=np.uint8)
LABELS = np.array([9, 0, 3, 3, 7, 1, 5], np.uint8)


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


FILES = {
    "train-images-idx3-ubyte": idx(IMAGES[:5]),
    "train-labels-idx1-ubyte": idx(LABELS[:5]),
    "t10k-images-idx3-ubyte": idx(IMAGES[5:]),
    "t10k-labels-idx1-ubyte": idx(LABELS[5:]),
}


def write(folder, suffix=""):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in FILES.items():
        (folder / f"{name}{suffix}").write_bytes(gzip.compress(content) if suffix else content)


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize(
    ("folder", "root"),
    [
        ("FashionMNIST/raw", ""),
        ("FashionMNIST/raw", "FashionMNIST"),
        ("FashionMNIST/raw", "FashionMNIST/raw"),
        ("fashion-mnist", ""),
        ("", ""),
    ],
)
def test_it_loads_from_every_root_with_no_write_or_download(tmp_path, refused_hosts, folder, root, suffix):
    write(tmp_path / "mes données" / folder, suffix)
    before = set(tmp_path.rglob("*"))
    dataset = read_from(tmp_path / "mes données" / root, DATASETS["fashion_mnist"])
    assert np.array_equal(dataset.train.inputs, IMAGES[:5, None])
    assert np.array_equal(dataset.test.inputs, IMAGES[5:, None])
    assert dataset.train.labels.tolist() + dataset.test.labels.tolist() == LABELS.tolist()
    assert set(tmp_path.rglob("*")) == before
    assert refused_hosts == []


def test_only_the_missing_files_are_downloaded(tmp_path, server, monkeypatch):
    server.files = {f"{name}.gz": gzip.compress(content) for name, content in FILES.items()}
    monkeypatch.setattr(mnist, "FASHION_URL", server.url)
    monkeypatch.setattr(
        mnist, "FASHION_MD5", {name: hashlib.md5(server.files[f"{name}.gz"]).hexdigest() for name in FILES}
    )
    read_from(tmp_path, DATASETS["fashion_mnist"])
    (tmp_path / "FashionMNIST/raw/t10k-labels-idx1-ubyte.gz").unlink()
    assert read_from(tmp_path, DATASETS["fashion_mnist"]).test.labels.tolist() == [1, 5]
    assert server.requests == [*server.files, "t10k-labels-idx1-ubyte.gz"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("train-images-idx3-ubyte", idx(IMAGES[:5])[:-784], "cut short"),
        ("train-images-idx3-ubyte", gzip.compress(idx(IMAGES[:5]), mtime=0)[:-20], "cut short"),
        ("train-images-idx3-ubyte", b"", "cut short"),
        ("train-images-idx3-ubyte", idx(IMAGES[:5]) + b"\0", "too long"),
        ("train-images-idx3-ubyte", idx(IMAGES[:5, :20]), "20 x 28"),
        ("train-images-idx3-ubyte", idx(IMAGES[:4]), "5 labels for 4 images"),
        ("t10k-images-idx3-ubyte", b"<html><body>Not found</body></html>", "web page"),
        ("t10k-labels-idx1-ubyte", idx(IMAGES[5:]), "not an IDX file"),
        ("t10k-labels-idx1-ubyte", idx(np.array([3, 10], np.uint8)), "label 10"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_named(tmp_path, name, content, cause):
    write(tmp_path, ".gz")
    (tmp_path / f"{name}.gz").write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.gz.*{cause}"):
        read_from(tmp_path, DATASETS["fashion_mnist"])


def test_the_sample_is_balanced_and_reads_as_torchvision_reads_it(tmp_path):
    sample = read_from(tmp_path / "absent", DATASETS["fashion_sample"])
    assert list(tmp_path.iterdir()) == []
    assert sample.train.labels.bincount().tolist() == [300] * 10
    assert sample.test.labels.bincount().tolist() == [100] * 10
    assert "3,000" in sample.note

    raw = tmp_path / "FashionMNIST" / "raw"
    raw.mkdir(parents=True)
    for path in mnist.SAMPLE.glob("*.gz"):
        (raw / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    for split, train in ((sample.train, True), (sample.test, False)):
        expected = FashionMNIST(tmp_path, train=train)
        torch.testing.assert_close(split.inputs, expected.data[:, None])
        torch.testing.assert_close(split.labels, expected.targets)
    assert list(sample.classes) == FashionMNIST.classes
    std, mean = torch.std_mean(sample.preprocess(sample.train.inputs))
    assert (mean.item(), std.item()) == pytest.approx((0, 1), abs=0.02)


def test_mnist_has_torchvisions_addresses_and_reads_what_it_reads(tmp_path):
    assert f"{mnist.MNIST_URL}/" in MNIST.mirrors
    assert {f"{name}.gz": md5 for name, md5 in mnist.MNIST_MD5.items()} == dict(MNIST.resources)
    write(tmp_path / "MNIST" / "raw")
    dataset, expected = read_from(tmp_path, DATASETS["mnist"]), MNIST(tmp_path)
    assert torch.equal(dataset.train.inputs[:, 0], expected.data)
    assert torch.equal(dataset.train.labels, expected.targets)


@pytest.mark.parametrize("prefix", ["train", "t10k"])
def test_mnist_and_fashion_mnist_are_not_taken_for_each_other(tmp_path, refused_hosts, prefix):
    name = f"{prefix}-labels-idx1-ubyte.gz"
    (tmp_path / name).write_bytes((mnist.SAMPLE / name).read_bytes())
    with pytest.raises(InputError, match="belongs to FashionMNIST, not to MNIST: give data=fashion_mnist"):
        read_from(tmp_path, DATASETS["mnist"])
    digits = {"train": "50419213143536172869", "t10k": "72104149590690159734"}[prefix]
    (tmp_path / name).write_bytes(idx(np.array(list(digits), np.uint8)))
    with pytest.raises(InputError, match="belongs to MNIST, not to FashionMNIST: give data=mnist"):
        read_from(tmp_path, DATASETS["fashion_mnist"])
    assert refused_hosts == []
