import dataclasses
import importlib
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

import snn.data.sources
from snn.data import DATASETS, FOUND_BY_PATH, Batches, from_arrays, read_from
from snn.data.dataset import Preprocess
from snn.errors import InputError
from tests.data.sources import test_cifar

X = np.random.default_rng(0).integers(256, size=(6, 3, 5, 7), dtype=np.uint8)
Y = np.array([0, 1, 2, 0, 1, 2])


def first_batch(dataset):
    saved = Preprocess(**dataclasses.asdict(dataset.preprocess))
    return next(Batches(dataset.train, saved, batch_size=6, device="cpu").evaluate())[1]


PICTURES = [(Image.fromarray(x.transpose(1, 2, 0)), y) for x, y in zip(X, Y, strict=True)]
TENSORS = TensorDataset(torch.from_numpy(X), torch.from_numpy(Y))


@pytest.mark.parametrize(
    "returned",
    [
        from_arrays(X, Y, X, Y),
        {"x_train": X, "y_train": Y, "x_test": X, "y_test": Y},
        ((X, Y), (X, Y)),
        (TENSORS.tensors, TENSORS.tensors),
        (TENSORS, TENSORS),
        (PICTURES, PICTURES),
    ],
)
def test_a_users_reader_may_return_plain_things(returned):
    dataset = read_from(".", lambda root: returned)
    expected = (X - X.mean((0, 2, 3), keepdims=True)) / X.std((0, 2, 3), keepdims=True)
    torch.testing.assert_close(first_batch(dataset), torch.from_numpy(expected).float())
    assert dataset.test.labels.tolist() == Y.tolist()


class Noisy(TensorDataset):
    def __getitem__(self, index):
        return torch.rand(4), index % 2


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (None, "The data is a NoneType"),
        ((X, Y, X), "give each as a pair"),
        ({"x_train": X, "y_train": Y, "x_valid": X, "y_valid": Y}, "any of x_val, y_val"),
        ((Noisy(*TENSORS.tensors), TENSORS), "random transforms"),
        (from_arrays(X[:, 0], Y, X[:, 0], Y, layout="NTF"), "give timesteps=5"),
    ],
)
def test_what_a_users_reader_may_not_return(returned, message):
    with pytest.raises(InputError, match=message):
        read_from(".", lambda root: returned, timesteps=4)


def test_the_built_in_readers_are_registered():
    names = "arrays cifar10 cifar100 fashion_mnist fashion_sample folder mnist nmnist tonic torchvision"
    assert set(names.split()) <= set(DATASETS)
    assert sorted(FOUND_BY_PATH) == ["arrays", "audio", "csv", "folder"]


def test_a_new_source_is_one_file(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "from snn.data.readers import found_by_path\n"
        "from snn.registry import register\n"
        "@register('data', 'mine')\n"
        "@found_by_path\n"
        "def load_mine(root): ...\n"
    )
    monkeypatch.setattr(snn.data.sources, "__path__", [str(tmp_path)])
    with mock.patch.dict(DATASETS), mock.patch.dict(vars(snn.data)):
        importlib.reload(snn.data)
        assert "mine" in snn.data.DATASETS
        assert "mine" in snn.data.FOUND_BY_PATH
    del sys.modules["snn.data.sources.mine"]


def test_images_and_their_datasets_need_no_heavy_library(tmp_path):
    Image.new("RGB", (9, 7)).save(tmp_path / "a.png")
    test_cifar.write(tmp_path, next(iter(test_cifar.LAYOUTS)))
    script = """
import pathlib, sys
from snn.data import DATASETS, Augment, Batches, images
root = pathlib.Path(sys.argv[1])
assert images.read_image(root / "a.png", (3, 4, 4)).shape == (3, 4, 4)
for data in (DATASETS["fashion_sample"](root), DATASETS["cifar10"](root)):
    next(Batches(data.train, data.preprocess, batch_size=2, device="cpu").train(0, 0, Augment(4, True, cutout=8)))
sys.exit(", ".join({"torchvision", "pandas", "scipy", "requests", "urllib3", "llvmlite"} & set(sys.modules)) or 0)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


@pytest.mark.parametrize("kind", ["S", object])
def test_byte_labels_that_are_not_utf_8_stay_distinct(kind):
    labels = np.array([b"zoo", "è".encode("latin1"), "é".encode("latin1")], kind)[Y]
    dataset = from_arrays(X, labels, X, labels)
    assert (dataset.classes, dataset.test.labels.tolist()) == (("zoo", r"\xe8", r"\xe9"), Y.tolist())


class Table:
    """Like pandas's DataFrame, it is indexed by column, and gives objects if its columns differ in type."""

    def __init__(self, **columns):
        self.columns = columns
        self.shape = (len(Y), len(columns))

    def __array__(self, dtype=None, copy=None):
        return np.array([list(column) for column in self.columns.values()], object).T

    def __getitem__(self, name):
        return self.columns[name]

    def __len__(self):
        return len(Y)


@pytest.mark.parametrize(
    "x",
    [
        Table(size=Y / 2, first=Y == 0),
        torch.tensor(np.c_[Y / 2, Y == 0], dtype=torch.bfloat16),
        torch.tensor(np.c_[Y / 2, Y == 0], requires_grad=True),
    ],
)
def test_tables_and_any_real_tensor_are_taken(x):
    dataset = read_from(".", lambda root: ((x, Table(label=Y)), (x, Y)))
    assert (dataset.train.inputs.tolist(), dataset.train.labels.tolist()) == (np.c_[Y / 2, Y == 0].tolist(), list(Y))


PACKED = torch.nn.utils.rnn.pack_sequence([torch.ones(3, 2)] * 6)
COMPLEX = torch.ones(6, 2, dtype=torch.complex64).conj()


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ((COMPLEX, Y), "x_train is complex"),
        (TensorDataset(COMPLEX, torch.from_numpy(Y)), "A sample is complex"),
        ((PACKED, Y), "x_train is a PackedSequence"),
        (PACKED, "A split is a PackedSequence"),
        (Table(size=Y, age=Y, label=Y), "a table with no labels beside it"),
        ((Table(size=Y, town="abcdef"), Y), "x_train holds 'a', which is no number"),
        ((np.ma.masked_equal(X, X.max()), Y), "x_train has masked values"),
        ((torch.eye(6).to_sparse(), Y), "x_train is sparse"),
    ],
)
def test_other_inputs_are_refused_for_what_they_are(split, message):
    with pytest.raises(InputError, match=message):
        read_from(".", lambda root: (split, split))
