import dataclasses
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from snn.data import DATASETS, FOUND_BY_PATH, Batches, Preprocess, from_arrays, read_from
from snn.errors import InputError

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
        (None, "returned a NoneType"),
        ((X, Y), "give each as a pair"),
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
    assert FOUND_BY_PATH == ("folder", "arrays")


def test_a_new_source_is_one_file(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from snn.data.readers import found_by_path\n"
        "from snn.registry import register\n"
        "@register('data', 'mine')\n"
        "@found_by_path\n"
        "def load_mine(root): ...\n"
    )
    script = (
        "import importlib, sys, snn.data\n"
        "snn.data.sources.__path__.append(sys.argv[1])\n"
        "importlib.reload(snn.data)\n"
        "assert 'mine' in snn.data.DATASETS and 'mine' in snn.data.FOUND_BY_PATH"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
